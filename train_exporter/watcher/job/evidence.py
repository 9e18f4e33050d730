"""Takes stacks and profiles on threads of their own, so that a py-spy that hangs holds up nothing."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from train_exporter.diagnosis.status import looks_stuck
from train_exporter.diagnosis.where import awaited_worker
from train_exporter.model.snapshot import Hotspot, Process, Rank, Thread
from train_exporter.model.verdict import Verdict
from train_exporter.sources.gpu.infiniband import link_faults
from train_exporter.sources.stacks import dumps
from train_exporter.sources.stacks.blockers import annotate
from train_exporter.system.health import Health
from train_exporter.system.threads import UnlistedThread
from train_exporter.watcher.job.member import Member

_WARY_SECONDS = 2.0  # this long before a stall limit runs out, the watcher begins to look more often
_EARLY_SECONDS = 0.5  # this long before, it takes stacks, so that they are there for the verdict
_PING_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0
_REFRESH_SECONDS = 30.0

_Stacks = dict[int, tuple[tuple[Thread, ...], str | None]]  # by pid: the threads, and why any are missing


class Evidence:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._stacks: _Stacks = {}
        self._profiles: dict[int, tuple[Hotspot, ...]] = {}
        self._batch: list[UnlistedThread] = []
        self.suspicious = False
        self.link_faults: tuple[str, ...] | None = None
        self._pinged_at = 0.0
        self._suspected_at: float | None = None
        self._profiles_at: float | None = None
        self._stuck: dict[int, float] = {}  # by pid, the last progress of each rank that was stuck at the last dump
        self._stacks_due, self._refresh_seconds = 0.0, _PATIENCE_SECONDS

    def attach(self, process: Process) -> Process:
        threads, missing = self._stacks.get(process.pid, ((), None))
        profile = self._profiles.get(process.pid, ())
        if process.state == "gone" or not (threads or missing or profile):
            return process
        return replace(process, threads=threads, stacks_missing=missing, profile=profile)

    def ready(self, ranks: Sequence[Rank], verdict: Verdict, now: float) -> bool:
        """Whether the verdict has seen the ranks' stacks, or waited long enough for them."""
        if verdict.kind == "slow":
            profiled = any(rank.process and rank.process.profile for rank in ranks) and not self._busy()
            return profiled or now - (self._suspected_at or now) > 3 * _PATIENCE_SECONDS
        processes = [process for rank in ranks for process in _key_processes(rank)]
        dumped = all(process.threads or process.stacks_missing for process in processes)
        return dumped or now - (self._suspected_at or now) > _PATIENCE_SECONDS

    def gather(self, members: Iterable[Member], ranks: Sequence[Rank], verdict: Verdict, now: float) -> None:
        live = [(member, rank) for member, rank in zip(members, ranks, strict=True) if rank.live and rank.process]
        stuck = {member.pid: member.progress_at for member, rank in live if looks_stuck(rank, _EARLY_SECONDS)}
        self.suspicious = verdict.is_incident or any(looks_stuck(rank, _WARY_SECONDS) for _, rank in live)
        if self.suspicious and now - self._pinged_at > _PING_SECONDS:
            self._pinged_at = now
            for member, rank in live:
                if looks_stuck(rank, _WARY_SECONDS) and not rank.pending:
                    _ping_device(member)
        self._suspected_at = (self._suspected_at or now) if stuck or verdict.is_incident else None
        if verdict.kind == "slow":
            self._gather_profiles([rank for _, rank in live], verdict, now)
        elif self._profiles_at is not None and now - self._profiles_at > 2 * _REFRESH_SECONDS:
            self._profiles, self._profiles_at = {}, None
        fresh = stuck.items() - self._stuck.items()  # these may have been anywhere when stacks were last taken
        if not stuck and verdict.kind in ("healthy", "slow"):
            self._stacks, self._stuck, self._stacks_due, self.link_faults = {}, {}, 0.0, None
        elif not self._busy() and (fresh or now >= self._stacks_due):
            self._refresh_seconds = _PATIENCE_SECONDS if fresh else min(2 * self._refresh_seconds, _REFRESH_SECONDS)
            self._stuck, self._stacks_due = stuck, now + self._refresh_seconds
            owners = {member.pid: member for member, _ in live}
            first = [process.pid for _, rank in live for process in _key_processes(rank)]
            rest = [worker.pid for _, rank in live for worker in rank.workers if worker.state != "gone"]
            tasks = [partial(_take_stacks, self._stacks, pid, owners.get(pid)) for pid in dict.fromkeys(first + rest)]
            self._run([self._read_links, *tasks], parallel=4)

    def _read_links(self) -> None:
        self.link_faults = link_faults()

    def _gather_profiles(self, ranks: Sequence[Rank], verdict: Verdict, now: float) -> None:
        # A profile is repeated soon only while no culprit's line has been found.
        searching = now - (self._suspected_at or now) < _REFRESH_SECONDS and not any(s.where for s in verdict.suspects)
        period = 2 * _PATIENCE_SECONDS if searching else 10 * _REFRESH_SECONDS
        if self._busy() or (self._profiles_at is not None and now - self._profiles_at < period):
            return
        culprits = [rank for rank in ranks if rank.rank in verdict.culprits][:2]
        peers = [rank for rank in ranks if rank.rank not in verdict.culprits][:1]
        targets = [(rank.process.pid, rank.training_thread) for rank in culprits + peers if rank.process]
        targets += [(worker.pid, None) for rank in culprits for worker in rank.workers[:2]]
        self._profiles_at, found = now, self._profiles

        def take(pid: int, thread: int | None) -> None:
            found[pid] = dumps.profile(pid, thread=thread) or found.get(pid, ())

        self._run([partial(take, *target) for target in targets], len(targets))

    def _busy(self) -> bool:
        return any(thread.is_alive() for thread in self._batch)

    def _run(self, tasks: Sequence[Callable[[], None]], parallel: int) -> None:
        remaining = iter(tasks)

        def work() -> None:
            for task in remaining:
                with self._health.guard("stacks"):
                    task()

        self._batch = [UnlistedThread(work) for _ in range(parallel)]


def _key_processes(rank: Rank) -> list[Process]:
    awaited = awaited_worker(rank)
    processes = [rank.process, awaited[1] if awaited else None]
    return [process for process in processes if process and process.state != "gone"] if rank.live else []


def _ping_device(member: Member) -> None:
    """A GPU with no mark in its queue could be idle or stuck, so the rank's housekeeping thread is asked to add one."""
    # A rank with no heartbeat reads no messages, and pings would pile up in front of a request for its stacks.
    listens = time.monotonic() - member.board.last_alive_at < _PING_SECONDS
    if listens and member.board.last_mark and not member.decoder.device.queued():
        member.ask("ping_device")


def _take_stacks(found: _Stacks, pid: int, rank: Member | None) -> None:
    threads, missing = dumps.dump(pid)
    if rank is not None and not (threads and threads[0].frames) and (own := _own_stacks(rank)):
        threads, missing = annotate(pid, own), f"{missing}; the rank took its own, but its loader workers cannot"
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
