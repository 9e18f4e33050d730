"""`on_stall=abort`: ends this job's ranks on this node, so that its launcher or scheduler can restart it."""

import os
from collections.abc import Iterable
from contextlib import suppress

import psutil


def abort(rank_pids: Iterable[int]) -> None:
    """Kills the ranks and their children. SIGKILL also ends a suspended process, and cannot become a clean exit."""
    doomed: list[psutil.Process] = []
    for pid in rank_pids:
        with suppress(psutil.Error):
            rank = psutil.Process(pid)
            doomed += [rank, *rank.children(recursive=True)]
    for process in sorted(doomed, key=lambda process: process.pid == os.getpid()):  # under serve=rank, we go last
        with suppress(psutil.Error):
            process.kill()
