"""Takes the stacks of one process, with what its threads wait on. These calls block for seconds at worst."""

import time

from train_exporter.diagnosis.where import main_thread
from train_exporter.model.snapshot import Process, Rank, Thread
from train_exporter.sources.stacks import dumps
from train_exporter.sources.stacks.blockers import annotate
from train_exporter.sources.stacks.targets import with_target
from train_exporter.system import procfs
from train_exporter.watcher.job.member import Member

Stacks = dict[int, tuple[tuple[Thread, ...], str | None]]  # by pid: the threads, and why any are missing

_MOST_CHILDREN = 4
_ON_A_CHILD = ("child", "pipe", "lock", "socket", "poll", "file_lock")  # the waits that a child could end


def take_stacks(found: Stacks, pid: int) -> None:
    threads, missing = dumps.dump(pid)
    _keep(found, pid, _with_targets(pid, threads), missing)


def take_ranks_stacks(found: Stacks, rank: Rank, member: Member | None) -> None:
    """Those of the children that it may wait for come first, so that a verdict that has the rank's has them too."""
    assert rank.process is not None
    pid = rank.process.pid
    threads, missing = dumps.dump(pid)
    if member is not None and not (threads and threads[0].frames) and (own := _own_stacks(member)):
        threads, missing = annotate(pid, own), f"{missing}; the rank took its own, but its loader workers cannot"
    threads = _with_targets(pid, threads, rank.training_thread)
    thread = main_thread(Process(pid, threads=threads), rank.training_thread)
    if thread is not None and thread.blocked_on in _ON_A_CHILD and not rank.pending:
        named = [thread.other_end, *procfs.descendants(thread.other_end)] if thread.other_end else []
        for child in sorted(rank.children, key=lambda child: child.pid not in named)[:_MOST_CHILDREN]:
            if procfs.runs_python(child.pid):
                take_stacks(found, child.pid)
            else:
                bare = annotate(child.pid, [Thread(child.name, native_id=child.pid)])
                _keep(found, child.pid, _with_targets(child.pid, bare), None)
    _keep(found, pid, threads, missing)


def _with_targets(pid: int, threads: tuple[Thread, ...], native_id: int | None = None) -> tuple[Thread, ...]:
    chosen = main_thread(Process(pid, threads=threads), native_id)
    return tuple(with_target(pid, thread) if thread is chosen else thread for thread in threads)


def _keep(found: Stacks, pid: int, threads: tuple[Thread, ...], missing: str | None) -> None:
    if threads or pid not in found:
        found[pid] = threads, missing or (None if threads else "py-spy found no threads")


def _own_stacks(member: Member) -> tuple[Thread, ...]:
    """Where py-spy fails, the rank's housekeeping thread takes the stacks. It cannot while the GIL is held."""
    asked_at = time.monotonic()
    if member.ask("stacks"):
        while time.monotonic() < asked_at + 1.5:
            if threads := member.board.own_stacks(taken_after=asked_at - 0.2):
                return threads
            time.sleep(0.05)
    return ()
