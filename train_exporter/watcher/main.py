"""The watcher as a process of its own."""

from __future__ import annotations

import os
import signal
import socket
import time

from train_exporter.watcher.loop import Watcher


def main(listener_fd: int) -> None:
    listener = socket.socket(fileno=listener_fd)
    listener.set_inheritable(False)
    listener.listen(1024)  # makes SO_PEERCRED name us, and not the rank that bound the socket
    watcher = Watcher(listener)

    def cancelled(*_: object) -> None:
        # Slurm signals every process of a job. We stay to serve how the ranks ended, unless none is left.
        if watcher.session is not None:
            watcher.session.job.cancelled_at = time.monotonic()
            if watcher.session.endpoint.scrapers.last_due(time.monotonic()) is None and not watcher.has_ranks:
                watcher.done = True

    signal.signal(signal.SIGTERM, cancelled)
    for warning in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):  # schedulers send these to all
        signal.signal(warning, signal.SIG_IGN)
    signal.pthread_sigmask(
        signal.SIG_SETMASK, ()
    )  # a rank's housekeeping thread, which may have started us, blocks all
    try:
        watcher.run()
    finally:
        watcher.close(flush_seconds=5.0)
        os._exit(0)  # a thread may be stuck in NVML
