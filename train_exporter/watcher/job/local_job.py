"""This node's part of one job: gathers its boards, processes and GPUs into snapshots."""

from __future__ import annotations

import socket
import time
from dataclasses import replace

from train_exporter.board import layout
from train_exporter.diagnosis.where import training_thread
from train_exporter.launch.identity import Launch
from train_exporter.model.snapshot import Exit, Process, Rank, Snapshot
from train_exporter.settings import Settings
from train_exporter.sources.gpu.monitor import GpuChoice, GpuMonitor
from train_exporter.sources.process.node import NodeReader
from train_exporter.sources.process.processes import ProcessReader
from train_exporter.system import procfs
from train_exporter.system.health import Health
from train_exporter.tracking.goodput import Goodput
from train_exporter.tracking.limits import FLOOR_SECONDS, learned_limit
from train_exporter.watcher.job.evidence import Evidence
from train_exporter.watcher.job.gaps import GapFinder
from train_exporter.watcher.job.member import Member
from train_exporter.watcher.job.roster import number_ranks
from train_exporter.watcher.job.states import state_of

_CHECKPOINT_BYTES_PER_SECOND = 16384  # well above what logging a retry writes
_SLOW_FACTS_SECONDS = 2.0
_MOST_ENDED_HELPERS = 16


class LocalJob:
    """Not thread-safe: the watcher holds one lock around it."""

    def __init__(self, name: str, launch: Launch, settings: Settings, health: Health) -> None:
        self.name, self.attempt, self._launch, self._settings, self._health = (
            name,
            launch.attempt,
            launch,
            settings,
            health,
        )
        self.host = socket.gethostname()
        self.members: list[Member] = []
        self.ranks: list[Member] = []
        self.cancelled_at: float | None = None
        self.evidence = Evidence(health)
        self.goodput = Goodput()
        self.otlp_dropped: dict[str, int] = {}
        self.gpus = GpuMonitor(health)
        self.gpus.start()
        self._node_reader = NodeReader(self.host)
        # Work from before a stall began must be out of the window by the time of its verdict.
        self._process_reader = ProcessReader(window_seconds=min(settings.stall_after or FLOOR_SECONDS, 12.5) / 2.5)
        self._node = self._node_reader.read()
        self._oom_kills = self._node.oom_kills or 0
        self._processes: dict[int, Process] = {}
        self._refreshed_at = self._slow_facts_at = time.monotonic()
        self._gaps = GapFinder()
        self._paused = False
        self._unreadable: set[str] = set()  # backends

    def is_restart(self, attempt: int, since: float) -> bool:
        """`since` is when the newcomer became a rank. A job that ends before we are up brings us its ranks dead."""
        over = all(rank.ended_at is not None and rank.last_alive_at < since for rank in self.ranks)
        return attempt > self.attempt or bool(self.ranks and over)

    def restart(self, attempt: int) -> None:
        self.attempt, self.cancelled_at = max(attempt, self.attempt), None
        self.members, self.ranks = [m for m in self.members if m.ended_at is None and m not in self.ranks], []

    def add(self, member: Member) -> None:
        self.members = [other for other in self.members if other.pid != member.pid] + [member]
        self.ranks = number_ranks(self.members)

    def ended(self, member: Member, status: int | None, now: float) -> None:
        if member.ended_at is None:
            member.ended_at, member.status = now, status
            kills = self._node_reader.oom_kills() or 0
            member.oom_killed = (
                kills > self._oom_kills and status in (None, -9) and not member.board.slots[layout.RETURNED_AT]
            )

    def refresh(self, now: float) -> None:
        """Once a tick: all that takes system calls, or that follows the job over time."""
        elapsed, self._refreshed_at = now - self._refreshed_at, now
        self.ranks = number_ranks(self.members)
        helpers = [m for m in self.members if m.ended_at is not None and m not in self.ranks][:-_MOST_ENDED_HELPERS]
        self.members = [member for member in self.members if member not in helpers]
        live = [member for member in self.ranks if member.ended_at is None]
        for member in live:
            member.device.observe(now)
        thorough = now - self._slow_facts_at >= _SLOW_FACTS_SECONDS or self.evidence.suspicious
        if thorough:
            self._slow_facts_at = now
            with self._health.guard("node"):
                if self._node.oom_kills is not None:  # one reading late, so that a kill just before it still counts
                    self._oom_kills = self._node.oom_kills
                self._node = self._node_reader.read()
        with self._health.guard("processes"):
            self._read_processes(live, now, elapsed, thorough)
        sees_all = all(len(self.ranks) >= (member.identity.get("world_size") or 1) for member in live)
        was_paused, self._paused = self._paused, sees_all and self._suspended_with_launcher(live)
        if elapsed > 5 or (was_paused and not self._paused):  # a long tick means that we were suspended too
            self._gaps.forget_pauses()
            for member in live:
                member.progress_floor = now
        self._gaps.observe(live, sees_all, self._usual_limit(now), now)

    def _suspended_with_launcher(self, live: list[Member]) -> bool:
        """As by Ctrl-Z. That is meant, unlike the suspension of ranks alone."""
        if not live or any((self._processes.get(m.pid) or Process(m.pid)).state != "stopped" for m in live):
            return False
        return any((stat := procfs.stat(f"/proc/{pid}")) and stat.state == "T" for pid in live[0].ancestors)

    def _read_processes(self, live: list[Member], now: float, elapsed: float, thorough: bool) -> None:
        before, self._processes = self._processes, {}
        for member in live:
            thread = int(member.board.slots[layout.TRAINING_THREAD])
            self._processes[member.pid] = process = self._process_reader.read(member.pid, thread)
            in_checkpoint = member.phase_names()[int(member.board.slots[layout.PHASE]) :][:1] == ["checkpoint"]
            if in_checkpoint and _moved(before.get(member.pid), process) > _CHECKPOINT_BYTES_PER_SECOND * elapsed:
                member.progress_floor = now
            for pid in member.worker_pids:
                known = None if thorough else before.get(pid)
                self._processes[pid] = known or self._process_reader.read(pid)

    def _usual_limit(self, now: float) -> float:
        steps = max((int(member.board.slots[layout.STEPS]) for member in self.ranks), default=0)
        return self._settings.stall_after or learned_limit(self._gaps.gaps, now, steps, self._settings.grace)

    def snapshot(self, now: float, detailed: bool = False, record: bool = False) -> Snapshot:
        """`record` adds this moment to the ranks' histories."""
        usual_limit = self._usual_limit(now)
        ranks = tuple(self._rank(member, now, usual_limit, record) for member in self.ranks)
        sizes = [member.identity.get("world_size") or 1 for member in self.ranks]
        world_size = max([*sizes, len(ranks), ranks[-1].rank + 1] if ranks else [1])
        node = replace(self._node, collector_up=dict(self._health.up), collector_errors=dict(self._health.errors))
        node = replace(node, goodput_seconds=self.goodput.seconds, otlp_dropped=dict(self.otlp_dropped))
        node = replace(node, link_faults=self.evidence.link_faults)
        snapshot = Snapshot(
            self.name,
            time.time(),
            world_size,
            self.attempt,
            ranks,
            (node,),
            absent_ranks=self._absent(ranks, world_size),
            page_after_seconds=self._settings.page_after,
            grace_seconds=self._settings.grace,
        )
        return self.with_detail(snapshot, now) if detailed else snapshot

    def with_detail(self, snapshot: Snapshot, now: float) -> Snapshot:
        members = {member.number: member for member in self.ranks}
        ranks = (
            replace(rank, last_ops=member.last_ops(now), timeline=member.history.timeline(now))
            if (member := members.get(rank.rank))
            else rank
            for rank in snapshot.ranks
        )
        return replace(snapshot, ranks=tuple(ranks))

    def _rank(self, member: Member, now: float, usual_limit: float, record: bool) -> Rank:
        rank, slots, live = member.read(now, self.host), member.board.slots, member.ended_at is None
        state = state_of(member, rank, self.ranks, self.cancelled_at, now)
        patient = (state != "running" and rank.failure is None) or slots[layout.COMPILING] or self._paused
        hints = member.board.read(layout.DEVICE)
        local_rank = rank.local_rank
        if local_rank is None and self._settings.serve == "node" and member.identity.get("joined"):
            local_rank = self.ranks.index(member)
        gpu = hints and self.gpus.for_rank(GpuChoice(hints["uuid"], hints["visible"], hints["order"], local_rank))
        limit = slots[layout.DECLARED_LIMIT] or (max(self._settings.grace, usual_limit) if patient else usual_limit)
        workers = (self._processes.get(pid) or Process(pid) for pid in member.worker_pids if live)
        rank = replace(
            rank,
            state=state,
            local_rank=local_rank,
            limit_seconds=limit,
            told_to_stop=bool(self.cancelled_at or slots[layout.SIGNALLED_AT] or member.interrupted),
            device_stuck=live and member.device.is_stuck(min(rank.progress_age_seconds, limit), now),
            exit=None if member.ended_at is None else Exit(now - member.ended_at, member.status, member.oom_killed),
            process=self.evidence.attach(self._processes.get(member.pid) or Process(member.pid, "running"))
            if live
            else Process(member.pid),
            workers=_unless_all_gone(tuple(map(self.evidence.attach, workers))),
            gpu=member.judge_gpu(gpu, rank.steps),
            recent_intervals=member.history.recent_intervals,
            timed_ratio=member.history.timed_ratio,
            usual_compute_seconds=member.history.usual_compute_seconds,
        )
        if (prefetcher := int(slots[layout.PREFETCHING_THREAD])) and not rank.pending:
            thread = training_thread(rank)
            if thread is not None and thread.blocked_on == "lock":  # it waits for the thread that reads its loader
                rank = replace(rank, phase="input", training_thread=prefetcher)
        if record and live:
            member.history.add(
                now, rank, self._node, slots[layout.SLOW_BATCHES], slots[layout.UNTIMED_STEPS], usual_limit
            )
            self._report_unreadable(rank)
        return rank

    def _report_unreadable(self, rank: Rank) -> None:
        for backend in {group.backend for group in rank.groups if not group.readable} - self._unreadable:
            self._unreadable.add(backend)
            problem = f"the collectives of backend {backend} cannot be followed on torch {rank.torch_version}"
            self._health.failed("collectives", f"{problem}, so a stall in one may get no culprit")

    def _absent(self, ranks: tuple[Rank, ...], world_size: int) -> tuple[int, ...]:
        if self._settings.serve == "rank" or not any(rank.rendezvous for rank in ranks):
            return ()
        identity, expected = self.ranks[0].identity, range(0)
        if identity.get("local_size") == world_size:
            expected = range(world_size)
        elif identity.get("local_size") and identity.get("local_rank") is not None:
            if self._launch.key.startswith("process"):  # a launcher of this node numbers its ranks in a row
                first = ranks[0].rank - identity["local_rank"]
                expected = range(max(first, 0), min(first + identity["local_size"], world_size))
        elif all(rank.rendezvous.address.startswith(("127.", "localhost")) for rank in ranks if rank.rendezvous):
            expected = range(world_size)
        return tuple(sorted(set(expected) - {rank.rank for rank in ranks}))


def _moved(before: Process | None, after: Process) -> int:
    if before is None:
        return 0
    return sum(
        (new or 0) - (old or 0)
        for old, new in ((before.read_bytes, after.read_bytes), (before.written_bytes, after.written_bytes))
    )


def _unless_all_gone(workers: tuple[Process, ...]) -> tuple[Process, ...]:
    return workers if any(worker.state != "gone" for worker in workers) else ()
