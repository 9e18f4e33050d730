"""Reads the state of ranks and their DataLoader workers from /proc, without their help and without blocking.

A reading costs three small files. What changes slowly (memory, cores, whether it is working) is refreshed less often.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from train_exporter.model.snapshot import EndedChild, Process
from train_exporter.sources.process.activity import Counters, is_transferring, is_working
from train_exporter.sources.process.family import Family
from train_exporter.sources.stacks.kernel_waits import wait_by_channel
from train_exporter.system import procfs, tcp

FORGET_AFTER_SECONDS = 60.0
SLOW_FACTS_SECONDS = 4.0

_STATES = {"R": "running", "D": "disk-sleep", "T": "stopped", "t": "tracing-stop"}  # the names are psutil's


@dataclass(slots=True)
class _Tracked:
    started: int | None  # the start time from /proc, or None once the process has ended
    family: Family
    asked_at: float = 0.0
    handle: psutil.Process | None = None
    slow_facts_at: float = float("-inf")
    memory_bytes: int | None = None
    cores: tuple[int, ...] = ()
    threads_searched: int = 1  # how many threads it had when we last looked for the CUDA driver's
    uses_cuda: bool = False
    task: str = ""  # the folder in /proc of the thread that trains
    history: deque[Counters] = field(default_factory=deque)
    closely: bool = False
    working: bool = False
    transferring: bool = False

    def add(self, counters: Counters, window_seconds: float) -> None:
        """Judges anew whether the process is working, from the growth of its counters over the window."""
        self.history.append(counters)
        while len(self.history) > 2 and counters.seconds - self.history[0].seconds > window_seconds:
            self.history.popleft()
        if len(self.history) > 1:
            self.working = is_working(counters.since(self.history[0]), self.uses_cuda)
        self.transferring = (
            self.closely
            and len(self.history) > 1
            and is_transferring(counters.since(self.history[-2]), wait_by_channel(self.task))
        )


class ProcessReader:
    """Only one thread may use a reader. It judges `Process.working` over about the last `window_seconds`."""

    def __init__(self, window_seconds: float = 5.0, clock: Callable[[], float] = time.monotonic) -> None:
        self._window_seconds = window_seconds
        self._clock = clock
        self._known: dict[int, _Tracked] = {}
        self._swept_at = clock()
        self._tcp: tuple[float, dict[str, tcp.Connection]] = float("-inf"), {}

    def read(self, pid: int, thread: int | None = None, closely: bool = False, is_rank: bool = True) -> Process:
        """Reads one process. `thread` is the native id of the thread that trains, by default the main one.

        `closely` adds its sockets and the children of all its threads, which cost too much to read all the time.
        Only a rank has the heartbeat by which a spin on its GPU is told from work.
        Once a process has ended, its pid reads as ended for as long as it is asked about, even if the pid is reused.
        """
        now = self._clock()
        if now - self._swept_at >= FORGET_AFTER_SECONDS / 4:
            self._swept_at = now
            self._known = {key: old for key, old in self._known.items() if now - old.asked_at < FORGET_AFTER_SECONDS}
        stat = procfs.stat(f"/proc/{pid}")
        known = self._known.get(pid)
        if known is None:
            known = self._known[pid] = _Tracked(stat.started if stat else None, Family(pid))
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
        io = _io(f"/proc/{pid}")
        if now - known.slow_facts_at >= SLOW_FACTS_SECONDS:
            known.slow_facts_at = now
            _refresh_slow_facts(pid, known, stat.threads if is_rank else known.threads_searched)
        if (task, closely) != (known.task, known.closely):
            known.task, known.closely = task, closely
            known.history.clear()
        if not known.history or now - known.history[-1].seconds >= self._window_seconds / 3:
            known.family.read(() if closely else [thread], self._known, now)
            known.family.count_sockets(self._connections(now) if closely else None)
            known.add(_count(known, now, stat, schedule, io), self._window_seconds)
        return Process(
            pid,
            state=_STATES.get(stat.state, "sleeping"),
            cpu_seconds=stat.user_seconds + stat.system_seconds,
            run_queue_seconds=int(schedule[1]) / 1e9 if schedule else None,
            memory_bytes=known.memory_bytes,
            cores=known.cores,
            read_bytes=io[0] if io else None,
            written_bytes=io[1] if io else None,
            working=known.working,
            transferring=known.transferring,
        )

    def relatives(self, pid: int) -> tuple[tuple[Process, ...], tuple[EndedChild, ...]]:
        """The living descendants of a process that is being read closely, and its children that have ended."""
        if (known := self._known.get(pid)) is None or not known.closely:
            return (), ()
        living = (
            Process(child, _STATES.get(stat.state, "sleeping"), name=stat.name)
            for child, stat in known.family.descendants.items()
            if not stat.dead
        )
        return tuple(living), known.family.ended(self._clock())

    def _connections(self, now: float) -> dict[str, tcp.Connection]:
        """One reading serves all processes of a tick."""
        if now - self._tcp[0] > 0.1:
            self._tcp = now, tcp.connections()
        return self._tcp[1]


def _io(folder: str) -> list[int]:
    """The bytes read and written, the calls that did so, and the bytes fetched from storage, mapped files included."""
    return [int(number) for number in procfs.read(f"{folder}/io").split()[1:10:2]]


def _count(known: _Tracked, now: float, whole: procfs.Stat, schedule: list[str], io: list[int]) -> Counters:
    own, own_io = procfs.stat(known.task) or whole, _io(known.task) or [0] * 5
    descendants = known.family.descendants
    all_io = filter(None, ([-count for count in own_io], io, *(_io(f"/proc/{pid}") for pid in descendants)))
    read, written, reads, writes, from_storage = map(sum, zip(*all_io, strict=True))
    status = procfs.read(f"{known.task}/status") if known.uses_cuda else ""
    sleeps = status.partition("\nvoluntary_ctxt_switches:")[2]
    living_seconds = sum(stat.user_seconds + stat.reaped_user_seconds for stat in descendants.values())
    return Counters(
        now,
        cpu_seconds=int(schedule[0]) / 1e9 if schedule else own.user_seconds + own.system_seconds,
        run_queue_seconds=int(schedule[1]) / 1e9 if schedule else 0.0,
        time_slices=int(schedule[2]) if schedule else 0,
        user_seconds=own.user_seconds,
        system_seconds=own.system_seconds,
        faults=own.faults,
        sleeps=int(sleeps.split()[0]) if sleeps else 0,
        moved_bytes=own_io[0] + own_io[1] + own_io[4],
        io_calls=own_io[2] + own_io[3],
        others_user_seconds=whole.user_seconds - own.user_seconds,
        others_system_seconds=whole.system_seconds - own.system_seconds,
        others_faults=whole.faults - own.faults,
        children_user_seconds=whole.reaped_user_seconds + living_seconds,
        helpers_read_bytes=read,
        helpers_reads=reads,
        helpers_written_bytes=written + from_storage,
        helpers_writes=writes,
        socket_bytes=known.family.socket_bytes,
    )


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
