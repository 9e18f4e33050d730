"""Reads the state of ranks and their DataLoader workers from /proc, without their help and without blocking.

A reading costs three small files. What changes slowly (memory, cores, whether it is working) is refreshed less often.
"""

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

_STATES = {"R": "running", "D": "disk-sleep", "T": "stopped", "t": "tracing-stop"}  # the names are psutil's


@dataclass(slots=True)
class _Tracked:
    started: int | None  # the start time from /proc, or None once the process has ended
    asked_at: float = 0.0
    handle: psutil.Process | None = None
    slow_facts_at: float = float("-inf")
    memory_bytes: int | None = None
    cores: tuple[int, ...] = ()
    threads_searched: int = 1  # how many threads it had when we last looked for the CUDA driver's
    uses_cuda: bool = False
    task: str = ""  # the folder in /proc of the thread that trains
    history: deque[Counters] = field(default_factory=deque)
    working: bool = False

    def add(self, counters: Counters, window_seconds: float) -> None:
        """Judges anew whether the process is working, from the growth of its counters over the window."""
        self.history.append(counters)
        while len(self.history) > 2 and counters.seconds - self.history[0].seconds > window_seconds:
            self.history.popleft()
        if len(self.history) > 1:
            self.working = is_working(counters.since(self.history[0]), self.uses_cuda)


class ProcessReader:
    """Only one thread may use a reader. It judges `Process.working` over about the last `window_seconds`."""

    def __init__(self, window_seconds: float = 5.0, clock: Callable[[], float] = time.monotonic) -> None:
        self._window_seconds = window_seconds
        self._clock = clock
        self._known: dict[int, _Tracked] = {}
        self._swept_at = clock()

    def read(self, pid: int, thread: int | None = None) -> Process:
        """Reads one process. `thread` is the native id of the thread that trains, by default the main one.

        Once a process has ended, its pid reads as ended for as long as it is asked about, even if the pid is reused.
        """
        now = self._clock()
        if now - self._swept_at >= FORGET_AFTER_SECONDS / 4:
            self._swept_at = now
            self._known = {key: old for key, old in self._known.items() if now - old.asked_at < FORGET_AFTER_SECONDS}
        stat = procfs.stat(f"/proc/{pid}")
        known = self._known.get(pid)
        if known is None:
            known = self._known[pid] = _Tracked(stat.started if stat else None)
        known.asked_at = now
        if stat is None or stat.dead or stat.started != known.started:
            known.started = None
            return Process(pid)

        if not thread or (thread != pid and not procfs.read(f"/proc/{pid}/task/{thread}/comm")):
            thread = pid
        task = f"/proc/{pid}/task/{thread}"
        schedule = procfs.read(f"{task}/schedstat").split()
        if len(schedule) != 3 or schedule[2] == "0":
            schedule = []  # this kernel keeps no scheduler statistics
        io = procfs.read(f"/proc/{pid}/io").split()[1::2]
        if now - known.slow_facts_at >= SLOW_FACTS_SECONDS:
            known.slow_facts_at = now
            _refresh_slow_facts(pid, known, stat.threads)
        if task != known.task:
            known.task = task
            known.history.clear()
        if not known.history or now - known.history[-1].seconds >= self._window_seconds / 3:
            known.add(self._count(known, now, stat, schedule, io), self._window_seconds)
        return Process(
            pid,
            state=_STATES.get(stat.state, "sleeping"),
            cpu_seconds=stat.user_seconds + stat.system_seconds,
            run_queue_seconds=int(schedule[1]) / 1e9 if schedule else None,
            memory_bytes=known.memory_bytes,
            cores=known.cores,
            read_bytes=int(io[0]) if io else None,
            written_bytes=int(io[1]) if io else None,
            working=known.working,
        )

    def _count(self, known: _Tracked, now: float, whole: procfs.Stat, schedule: list[str], io: list[str]) -> Counters:
        own = procfs.stat(known.task) or whole
        read, written, reads, writes, from_storage = map(int, io[:5]) if len(io) >= 5 else (0,) * 5
        status = procfs.read(f"{known.task}/status") if known.uses_cuda else ""
        sleeps = status.partition("\nvoluntary_ctxt_switches:")[2]
        return Counters(
            now,
            cpu_seconds=int(schedule[0]) / 1e9 if schedule else own.user_seconds + own.system_seconds,
            run_queue_seconds=int(schedule[1]) / 1e9 if schedule else 0.0,
            time_slices=int(schedule[2]) if schedule else 0,
            user_seconds=own.user_seconds,
            system_seconds=own.system_seconds,
            faults=own.faults,
            sleeps=int(sleeps.split()[0]) if sleeps else 0,
            others_user_seconds=whole.user_seconds - own.user_seconds,
            others_system_seconds=whole.system_seconds - own.system_seconds,
            others_faults=whole.faults - own.faults,
            children_user_seconds=whole.reaped_user_seconds + self._descendants_user_seconds(known.task),
            moved_bytes=read + written + from_storage,  # reads from storage include memory-mapped files
            io_calls=reads + writes,
        )

    def _descendants_user_seconds(self, task: str) -> float:
        """The user time of a thread's descendants, except DataLoader workers and others that are read separately."""
        seconds, tasks, left = 0.0, [task], MOST_DESCENDANTS
        while tasks and left:
            children = [int(child) for child in procfs.read(f"{tasks.pop()}/children").split()]
            for child in [child for child in reversed(children) if child not in self._known][:left]:
                left -= 1
                if stat := procfs.stat(f"/proc/{child}"):
                    seconds += stat.user_seconds + stat.reaped_user_seconds
                    tasks.append(f"/proc/{child}/task/{child}")
        return seconds


def _refresh_slow_facts(pid: int, known: _Tracked, threads: int) -> None:
    with suppress(psutil.Error):
        known.handle = known.handle or psutil.Process(pid)
        known.memory_bytes = known.handle.memory_info().rss
        known.cores = tuple(known.handle.cpu_affinity() or ())
    if not known.uses_cuda and threads != known.threads_searched:
        known.threads_searched = threads
        # The driver names its threads cuda-EvtHandlr and cuda0000... Finding its library in `maps` instead could hang.
        names = (procfs.read(f"/proc/{pid}/task/{thread}/comm") for thread in procfs.thread_ids(pid) if thread != pid)
        if any(name.startswith(("cuda-Evt", "cuda0")) for name in names):
            known.uses_cuda = True
            known.history.clear()
