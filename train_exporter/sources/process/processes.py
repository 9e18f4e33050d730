"""Facts of ranks and their loader workers, from /proc and psutil, read without their help and without blocking.

A reading costs three small files. What moves slowly (memory, cores, whether it is working) is refreshed less often.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from train_exporter.model.snapshot import Process
from train_exporter.sources.process.activity import Counters, is_working
from train_exporter.system import procfs

FORGET_AFTER_SECONDS = 60.0
SLOW_FACTS_SECONDS = 4.0
MOST_DESCENDANTS = 32

_STATES = {
    "R": psutil.STATUS_RUNNING,
    "D": psutil.STATUS_DISK_SLEEP,
    "T": psutil.STATUS_STOPPED,
    "t": psutil.STATUS_TRACING_STOP,
}


@dataclass(slots=True)
class _Known:
    started: int | None  # None once it has been seen gone
    asked_at: float = 0.0
    handle: psutil.Process | None = None
    slow_facts_at: float = float("-inf")
    memory_bytes: int | None = None
    cores: tuple[int, ...] = ()
    threads_searched: int = 1  # how many it had when we last looked for CUDA's
    uses_cuda: bool = False
    thread: int = 0
    history: deque[Counters] = field(default_factory=deque)
    working: bool = False


class ProcessReader:
    """For use from one thread. `working` is judged over about the last `window_seconds`."""

    def __init__(self, window_seconds: float = 5.0, clock: Callable[[], float] = time.monotonic) -> None:
        self._window_seconds = window_seconds
        self._clock = clock
        self._known: dict[int, _Known] = {}
        self._swept_at = clock()

    def read(self, pid: int, thread: int | None = None) -> Process:
        """`thread` is the native id of the working thread, by default the main one.

        A pid that was seen gone stays gone for as long as it is asked about, whoever has the number by then.
        """
        now = self._clock()
        self._forget(now)
        stat = procfs.stat(f"/proc/{pid}")
        known = self._known.get(pid)
        if known is None:
            known = self._known[pid] = _Known(stat.started if stat else None)
        known.asked_at = now
        if stat is None or stat.dead or stat.started != known.started:
            known.started = None
            return Process(pid)

        if not thread or (thread != pid and not procfs.read(f"/proc/{pid}/task/{thread}/comm")):
            thread = pid
        schedule = procfs.read(f"/proc/{pid}/task/{thread}/schedstat").split()
        if len(schedule) != 3 or schedule[2] == "0":
            schedule = []  # this kernel keeps no scheduler statistics
        io = procfs.read(f"/proc/{pid}/io").split()[1::2]
        if now - known.slow_facts_at >= SLOW_FACTS_SECONDS:
            known.slow_facts_at = now
            _refresh_slow_facts(pid, known, stat.threads)
        if thread != known.thread:
            known.thread = thread
            known.history.clear()
        if not known.history or now - known.history[-1].seconds >= self._window_seconds / 3:
            self._judge(known, self._count(pid, known, now, stat, schedule, io))
        return Process(
            pid,
            state=_STATES.get(stat.state, psutil.STATUS_SLEEPING),
            cpu_seconds=stat.user_seconds + stat.system_seconds,
            run_queue_seconds=int(schedule[1]) / 1e9 if schedule else None,
            memory_bytes=known.memory_bytes,
            cores=known.cores,
            read_bytes=int(io[0]) if io else None,
            written_bytes=int(io[1]) if io else None,
            working=known.working,
        )

    def _forget(self, now: float) -> None:
        if now - self._swept_at >= FORGET_AFTER_SECONDS / 4:
            self._swept_at = now
            self._known = {pid: k for pid, k in self._known.items() if now - k.asked_at < FORGET_AFTER_SECONDS}

    def _judge(self, known: _Known, counters: Counters) -> None:
        history = known.history
        history.append(counters)
        while len(history) > 2 and counters.seconds - history[0].seconds > self._window_seconds:
            history.popleft()
        if len(history) > 1:
            known.working = is_working(counters.since(history[0]), known.uses_cuda)

    def _count(
        self, pid: int, known: _Known, now: float, whole: procfs.Stat, schedule: list[str], io: list[str]
    ) -> Counters:
        task = f"/proc/{pid}/task/{known.thread}"
        own = procfs.stat(task) or whole
        read, written, reads, writes, from_storage = map(int, io[:5]) if len(io) >= 5 else (0,) * 5
        sleeps = procfs.read(f"{task}/status").partition("\nvoluntary_ctxt_switches:")[2] if known.uses_cuda else ""
        return Counters(
            now,
            cpu_seconds=int(schedule[0]) / 1e9 if schedule else own.user_seconds + own.system_seconds,
            run_queue_seconds=int(schedule[1]) / 1e9 if schedule else 0.0,
            turns=int(schedule[2]) if schedule else 0,
            user_seconds=own.user_seconds,
            system_seconds=own.system_seconds,
            faults=own.faults,
            sleeps=int(sleeps.split()[0]) if sleeps else 0,
            others_user_seconds=whole.user_seconds - own.user_seconds,
            others_system_seconds=whole.system_seconds - own.system_seconds,
            others_faults=whole.faults - own.faults,
            children_user_seconds=whole.reaped_user_seconds + self._descendants_user_seconds(task),
            moved_bytes=read + written + from_storage,  # the last sees memory-mapped files too
            io_calls=reads + writes,
        )

    def _descendants_user_seconds(self, task: str) -> float:
        """Leaves out those that we are asked about: a loader worker is judged by itself."""
        seconds, tasks, left = 0.0, [task], MOST_DESCENDANTS
        while tasks and left:
            children = [int(child) for child in procfs.read(f"{tasks.pop()}/children").split()]
            for child in [child for child in reversed(children) if child not in self._known][:left]:
                left -= 1
                if stat := procfs.stat(f"/proc/{child}"):
                    seconds += stat.user_seconds + stat.reaped_user_seconds
                    tasks.append(f"/proc/{child}/task/{child}")
        return seconds


def _refresh_slow_facts(pid: int, known: _Known, threads: int) -> None:
    with suppress(psutil.Error):
        known.handle = known.handle or psutil.Process(pid)
        known.memory_bytes = known.handle.memory_info().rss
        known.cores = tuple(known.handle.cpu_affinity() or ())
    if not known.uses_cuda and threads != known.threads_searched:
        known.threads_searched = threads
        # The driver names its threads cuda-EvtHandlr and cuda0000...; looking for its library would mean `maps`.
        names = (procfs.read(f"/proc/{pid}/task/{thread}/comm") for thread in procfs.thread_ids(pid) if thread != pid)
        if any(name.startswith(("cuda-Evt", "cuda0")) for name in names):
            known.uses_cuda = True
            known.history.clear()
