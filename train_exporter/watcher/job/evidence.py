"""Decides when stacks and profiles are taken: on threads of their own, so that a py-spy that hangs holds up nothing."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from train_exporter.diagnosis.status import looks_stuck
from train_exporter.diagnosis.where import awaited_worker
from train_exporter.model.causes import STILL_STEPPING
from train_exporter.model.snapshot import Hotspot, Process, Rank
from train_exporter.model.verdict import Verdict
from train_exporter.sources.gpu.infiniband import link_faults
from train_exporter.sources.stacks import dumps
from train_exporter.system.health import Health
from train_exporter.system.threads import UnlistedThread
from train_exporter.watcher.job.member import Member
from train_exporter.watcher.job.stack_taking import Stacks, take_ranks_stacks, take_stacks

_WARY_SECONDS = 2.0  # this long before a stall limit runs out, the watcher begins to look more often
_EARLY_SECONDS = 0.5  # this long before, it takes stacks, so that they are there for the verdict
_PING_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0
_REFRESH_SECONDS = 30.0


class Evidence:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._stacks: Stacks = {}
        self._profiles: dict[int, tuple[Hotspot, ...]] = {}
        self._batch: list[UnlistedThread] = []
        self.suspicious = False
        self.link_faults: tuple[str, ...] | None = None
        self._pinged_at = 0.0
        self._suspected_at: float | None = None
        self._profiles_at: float | None = None
        self._stuck: dict[int, float] = {}  # by pid, the time of the last dump, for each rank that was stuck then
        self._of_all = False  # that dump was of all processes, and not only of the ranks that wait for no peer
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
        if verdict.kind in STILL_STEPPING:
            return True
        processes = [process for rank in ranks for process in _key_processes(rank)]
        dumped = all(process.threads or process.stacks_missing for process in processes)
        return dumped or now - (self._suspected_at or now) > _PATIENCE_SECONDS

    def is_of_pause(self, pid: int, pause_seconds: float, now: float) -> bool:
        """Whether the stacks of a rank that has been quiet for this long were taken in that time."""
        return self._stuck.get(pid, 0.0) > now - pause_seconds

    def gather(
        self, members: Mapping[int, Member], ranks: Sequence[Rank], verdict: Verdict, usual_limit: float, now: float
    ) -> None:
        live = {rank.process.pid: rank for rank in ranks if rank.live and rank.process}
        stuck = {pid: rank for pid, rank in live.items() if _needs_stacks(rank, usual_limit)}
        wary = [rank for rank in live.values() if looks_stuck(rank, _WARY_SECONDS)]
        # A rank that is long overdue in a healthy job waits for a busy peer, which may take hours.
        alarmed = verdict.is_incident and verdict.kind not in STILL_STEPPING
        self.suspicious = alarmed or any(rank.overdue_seconds < _PATIENCE_SECONDS for rank in wary)
        if now - self._pinged_at > _PING_SECONDS:
            self._pinged_at = now
            for rank in wary:
                if rank.attached and not rank.pending:
                    _ask_for_signs_of_progress(members[rank.rank], rank)
        # These may have been anywhere when stacks were last taken.
        fresh = {pid for pid, rank in stuck.items() if not self.is_of_pause(pid, rank.progress_age_seconds, now)}
        if fresh and not (alarmed or self._busy()):
            self._suspected_at = None
        self._suspected_at = (self._suspected_at or now) if stuck or verdict.is_incident else None
        if verdict.kind == "slow":
            self._gather_profiles(list(live.values()), verdict, now)
        elif self._profiles_at is not None and now - self._profiles_at > 2 * _REFRESH_SECONDS:
            self._profiles, self._profiles_at = {}, None
        if not (stuck or alarmed):
            self._stacks, self._stuck, self._stacks_due, self.link_faults = {}, {}, 0.0, None
        elif not self._busy() and (fresh or now >= self._stacks_due or (alarmed and not self._of_all)):
            self._of_all = alarmed or any(looks_stuck(stuck[pid], _EARLY_SECONDS) for pid in fresh)
            anew = bool(fresh) or now < self._stacks_due
            self._refresh_seconds = _PATIENCE_SECONDS if anew else min(2 * self._refresh_seconds, _REFRESH_SECONDS)
            self._stuck, self._stacks_due = dict.fromkeys(stuck, now), now + self._refresh_seconds
            if not alarmed:
                self._stacks = {pid: stacks for pid, stacks in self._stacks.items() if pid not in fresh}
            self._dump(members, list(live.values()) if self._of_all else [r for r in stuck.values() if not r.pending])

    def _dump(self, members: Mapping[int, Member], ranks: Sequence[Rank]) -> None:
        first = [process.pid for rank in ranks for process in _key_processes(rank)]
        rest = [worker.pid for rank in ranks for worker in rank.workers if self._of_all and worker.state != "gone"]
        tasks = {pid: partial(take_stacks, self._stacks, pid) for pid in first + rest}
        for rank in ranks:
            if rank.process is not None and rank.process.pid in tasks:
                tasks[rank.process.pid] = partial(take_ranks_stacks, self._stacks, rank, members.get(rank.rank))
        self._run([self._read_links, *tasks.values()], parallel=4)

    def _read_links(self) -> None:
        self.link_faults = link_faults()

    def _gather_profiles(self, ranks: Sequence[Rank], verdict: Verdict, now: float) -> None:
        # A profile is repeated soon only while it has shown nothing.
        has_shown = any(s.where for s in verdict.suspects) if verdict.suspects else any(self._profiles.values())
        searching = now - (self._suspected_at or now) < _REFRESH_SECONDS and not has_shown
        period = 2 * _PATIENCE_SECONDS if searching else 10 * _REFRESH_SECONDS
        if self._busy() or (self._profiles_at is not None and now - self._profiles_at < period):
            return
        culprits = [rank for rank in ranks if rank.rank in verdict.culprits][:2]
        peers = [rank for rank in ranks if rank.rank not in verdict.culprits][:1]
        targets = [(rank.process.pid, rank.training_thread) for rank in culprits + peers if rank.process]
        targets += [(worker.pid, None) for rank in culprits or peers for worker in rank.workers[:2]]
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


def _needs_stacks(rank: Rank, usual_limit: float) -> bool:
    """A rank that is starting has a longer limit, unless its stack shows that it waits at a prompt."""
    may_prompt = rank.state == "starting" and rank.phase != "compile" and not (rank.pending or rank.rendezvous)
    is_quiet = rank.progress_age_seconds > usual_limit - _EARLY_SECONDS
    return looks_stuck(rank, _EARLY_SECONDS) or (may_prompt and is_quiet)


def _key_processes(rank: Rank) -> list[Process]:
    awaited = awaited_worker(rank)
    processes = [rank.process, awaited[1] if awaited else None]
    return [process for process in processes if process and process.state != "gone"] if rank.live else []


def _ask_for_signs_of_progress(member: Member, rank: Rank) -> None:
    # A rank with no heartbeat reads no messages, and these would pile up in front of a request for its stacks.
    if time.monotonic() - member.board.last_alive_at > _PING_SECONDS:
        return
    if member.board.last_mark and not member.decoder.device.queued():
        member.ask("ping_device")  # a GPU with no mark in its queue could be idle or stuck
    if rank.overdue_seconds < 0:
        member.ask("find_forward")
