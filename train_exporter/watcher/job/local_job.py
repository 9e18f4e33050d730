"""This node's part of one job: gathers its boards, processes and GPUs into snapshots."""

import signal
import socket
import time
from dataclasses import replace

from train_exporter.diagnosis.where import training_thread
from train_exporter.launch.identity import Launch
from train_exporter.model.snapshot import Exit, Process, Rank, Snapshot
from train_exporter.model.vocabulary import CHECKPOINT
from train_exporter.settings import Settings
from train_exporter.sources.gpu.choice import GpuChoice
from train_exporter.sources.gpu.monitor import GpuMonitor
from train_exporter.sources.process.node import NodeReader
from train_exporter.sources.process.processes import ProcessReader
from train_exporter.system import procfs
from train_exporter.system.health import Health
from train_exporter.tracking.limits import FLOOR_SECONDS, learned_limit
from train_exporter.watcher.job.evidence import Evidence
from train_exporter.watcher.job.gaps import GapFinder
from train_exporter.watcher.job.member import Member
from train_exporter.watcher.job.roster import Roster
from train_exporter.watcher.job.states import state_of
from train_exporter.watcher.job.stray_signals import ended_of_own_error, unsignalled, was_signalled_alone

_CHECKPOINT_BYTES_PER_SECOND = 16384  # counts as progress, being well above what logging a retry writes
_THOROUGH_SECONDS = 2.0  # how often the node and the loader workers are read while all is well


class LocalJob:
    """Not thread-safe: the session holds one lock around it."""

    def __init__(self, name: str, launch: Launch, settings: Settings, health: Health) -> None:
        self.name, self.host, self._attempt = name, socket.gethostname(), launch.attempt
        self._launch, self._settings, self._health = launch, settings, health
        self.roster, self.evidence, self.gpus = Roster(), Evidence(health), GpuMonitor(health)
        self.gpus.start()
        self._cancelled_at: float | None = None
        self._node_reader = NodeReader(self.host)
        # Work from before a stall began must be out of the window by the time of its verdict.
        self._process_reader = ProcessReader(window_seconds=min(settings.stall_after or FLOOR_SECONDS, 12.5) / 2.5)
        self._node = self._node_reader.read()
        self._oom_kills = self._node.oom_kills or 0
        self._processes: dict[int, Process] = {}
        self._refreshed_at = self._thorough_at = time.monotonic()
        self._gaps = GapFinder()
        self._paused = False
        self._unreadable_backends: set[str] = set()

    def is_restart(self, attempt: int, since: float) -> bool:
        """Whether a process that became a rank at `since` belongs to a new attempt.

        That all known ranks have ended is not enough: a very short job's ranks are dead when they first reach us.
        """
        ranks = self.roster.ranks.values()
        over = all(not member.live and member.board.last_alive_at < since for member in ranks)
        return attempt > self._attempt or bool(ranks and over)

    def restart(self, attempt: int) -> None:
        self._attempt, self._cancelled_at = max(attempt, self._attempt), None
        self.roster.forget_ranks()

    def cancel(self, at: float) -> None:
        self._cancelled_at = at

    def ended(self, member: Member, status: int | None, now: float) -> None:
        if member.live:
            member.spared = unsignalled([peer for peer in self.roster.ranks.values() if peer is not member], status)
        killed = status in (None, -signal.SIGKILL) and not member.board.returned_at
        member.note_end(now, status, killed and (self._node_reader.oom_kills() or 0) > self._oom_kills)

    def refresh(self, now: float) -> None:
        """Runs once a tick, and does all that takes system calls or follows the job over time."""
        elapsed, self._refreshed_at = now - self._refreshed_at, now
        self.roster.update()
        live = [member for member in self.roster.ranks.values() if member.live]
        for member in live:
            member.decoder.device.observe(now)
        thorough = now - self._thorough_at >= _THOROUGH_SECONDS or self.evidence.suspicious
        if thorough:
            self._thorough_at = now
            with self._health.guard("node"):
                if self._node.oom_kills is not None:  # stays one reading behind, so that a kill just now still counts
                    self._oom_kills = self._node.oom_kills
                self._node = self._node_reader.read()
        with self._health.guard("processes"):
            self._read_processes(live, now, elapsed, thorough)
        sees_all = all(len(self.roster.ranks) >= (member.board.identity.world_size or 1) for member in live)
        was_paused, self._paused = self._paused, sees_all and self._suspended_with_launcher(live)
        if elapsed > 5 or (was_paused and not self._paused):  # a long tick means that the watcher was suspended too
            self._gaps.forget_pauses()
            for member in live:
                member.note_progress(now)
        self._gaps.observe(live, sees_all, self._usual_limit(now), now)

    def _suspended_with_launcher(self, live: list[Member]) -> bool:
        """Ctrl-Z stops the launcher along with its ranks. That is a deliberate pause, and must not count as a stall."""
        if not live or any(self._process(member.pid).state != "stopped" for member in live):
            return False
        stats = (procfs.stat(f"/proc/{pid}") for pid in live[0].ancestors)
        return any(stat and stat.state == "T" for stat in stats)

    def _read_processes(self, live: list[Member], now: float, elapsed: float, thorough: bool) -> None:
        before, self._processes = self._processes, {}
        found = {}  # kept only if all could be read, or the workers that were not reached would pass for gone
        for member in live:
            process = self._process_reader.read(member.pid, int(member.board.training_thread))
            found[member.pid] = process
            moved = _io_bytes(process) - _io_bytes(before.get(member.pid, process))
            if member.board.phase == CHECKPOINT and moved > _CHECKPOINT_BYTES_PER_SECOND * elapsed:
                member.note_progress(now)
            for pid in member.board.worker_pids:
                known = None if thorough else before.get(pid)
                found[pid] = known or self._process_reader.read(pid)
        self._processes = found

    def _process(self, pid: int, unread_state: str = "gone") -> Process:
        return self.evidence.attach(self._processes.get(pid) or Process(pid, unread_state))

    def _usual_limit(self, now: float) -> float:
        steps = max((int(member.board.steps) for member in self.roster.ranks.values()), default=0)
        return self._settings.stall_after or learned_limit(self._gaps.gaps, now, steps, self._settings.grace)

    def snapshot(self, now: float) -> Snapshot:
        usual_limit, members = self._usual_limit(now), self.roster.ranks
        ranks = tuple(self._rank(number, member, now, usual_limit) for number, member in members.items())
        claimed = [member.board.identity.world_size or 1 for member in members.values()]
        world_size = max([*claimed, len(ranks), max(members, default=0) + 1])
        up, errors = dict(self._health.up), dict(self._health.errors)
        return Snapshot(
            self.name,
            time.time(),
            world_size,
            self._attempt,
            ranks,
            (replace(self._node, collector_up=up, collector_errors=errors, link_faults=self.evidence.link_faults),),
            absent_ranks=self._absent(ranks, world_size),
            page_after_seconds=self._settings.page_after,
            grace_seconds=self._settings.grace,
        )

    def remember(self, snapshot: Snapshot, now: float) -> None:
        """Adds a snapshot that has just been taken to the ranks' histories."""
        usual_limit = self._usual_limit(now)
        for member, rank in zip(self.roster.ranks.values(), snapshot.ranks, strict=True):
            if rank.live:
                member.history.add(
                    now, rank, self._node, member.board.slow_batches, member.board.untimed_steps, usual_limit
                )
                for backend in {group.backend for group in rank.groups if not group.readable}:
                    self._report_unreadable(backend, rank.torch_version)

    def _report_unreadable(self, backend: str, torch_version: str) -> None:
        if backend not in self._unreadable_backends:
            self._unreadable_backends.add(backend)
            problem = f"the collectives of backend {backend} cannot be followed on torch {torch_version}"
            self._health.failed("collectives", f"{problem}, so a stall in one may get no culprit")

    def with_detail(self, snapshot: Snapshot, now: float) -> Snapshot:
        """Adds the ranks' last ops and timelines, which only incident files and people need."""
        ranks = list(snapshot.ranks)
        for index, rank in enumerate(ranks):
            if member := self.roster.ranks.get(rank.rank):
                last_ops, timeline = member.decoder.last_ops(now), member.history.timeline(now)
                ranks[index] = replace(rank, last_ops=last_ops, timeline=timeline)
        return replace(snapshot, ranks=tuple(ranks))

    def _rank(self, number: int, member: Member, now: float, usual_limit: float) -> Rank:
        board, members = member.board, list(self.roster.ranks.values())
        rank = member.decoder.rank(now, member.progress_at, member.ended_at, member.status)
        alone, cancelled_at = was_signalled_alone(member, members), member.unless_outlived(self._cancelled_at)
        state = state_of(member, rank, members, cancelled_at, alone, now)
        ended = None
        if member.ended_at is not None:
            of_signal = alone and state == "failed" and not ended_of_own_error(member, rank.failure)
            ended = Exit(now - member.ended_at, member.status, member.oom_killed, of_signal)
        gets_grace = (state != "running" and rank.failure is None) or board.compiling or self._paused
        limit = board.declared_limit or (max(self._settings.grace, usual_limit) if gets_grace else usual_limit)
        local_rank = rank.local_rank
        if local_rank is None and self._settings.serve == "node" and board.identity.joined:
            local_rank = members.index(member)
        hints = board.gpu_hints
        gpu = self.gpus.for_rank(GpuChoice(*hints, local_rank)) if hints else None
        workers = tuple(map(self._process, board.worker_pids)) if member.live else ()
        rank = replace(
            rank,
            rank=number,
            host=self.host,
            state=state,
            local_rank=local_rank,
            limit_seconds=limit,
            told_to_stop=bool(cancelled_at or member.signalled_at or board.interrupted),
            device_stuck=member.live and member.decoder.device.is_stuck(min(rank.progress_age_seconds, limit), now),
            exit=ended,
            process=self._process(member.pid, "running") if member.live else Process(member.pid),
            workers=workers if any(worker.state != "gone" for worker in workers) else (),
            loader_cpu_seconds=member.history.loader_cpu_seconds if member.live else None,
            gpu=member.judge_gpu(gpu, rank.steps),
            recent_intervals=member.history.recent_intervals,
            timed_ratio=member.history.timed_ratio,
            usual_compute_seconds=member.history.usual_compute_seconds,
        )
        prefetcher = int(board.prefetching_thread)
        thread = training_thread(rank) if prefetcher and not rank.pending else None
        if thread is not None and thread.blocked_on == "lock":  # it waits for the thread that reads its loader
            return replace(rank, phase="input", training_thread=prefetcher)
        return rank

    def _absent(self, ranks: tuple[Rank, ...], world_size: int) -> tuple[int, ...]:
        """During a rendezvous, the ranks that are known to belong on this node and have not attached."""
        addresses = [rank.rendezvous.address for rank in ranks if rank.rendezvous]
        if self._settings.serve == "rank" or not addresses:
            return ()
        identity, expected = self.roster.ranks[ranks[0].rank].board.identity, range(0)
        if identity.local_size == world_size:
            expected = range(world_size)
        elif identity.local_size and identity.local_rank is not None:
            if self._launch.key.startswith("process"):  # a launcher on this node numbers its ranks in a row
                first = ranks[0].rank - identity.local_rank
                expected = range(max(first, 0), min(first + identity.local_size, world_size))
        elif all(address.startswith(("127.", "localhost")) for address in addresses):
            expected = range(world_size)
        return tuple(number for number in expected if number not in self.roster.ranks)


def _io_bytes(process: Process) -> int:
    return (process.read_bytes or 0) + (process.written_bytes or 0)
