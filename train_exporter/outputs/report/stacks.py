"""Merges identical stacks across ranks and loader workers, the culprits' first."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from train_exporter.diagnosis.where import worker_own_frames
from train_exporter.model.snapshot import Blocker, Frame, Process, Rank, Snapshot, Thread
from train_exporter.model.verdict import Verdict
from train_exporter.model.wording import BLOCKERS, name_ranks, rank_ranges

_OURS = "/train_exporter/"


@dataclass(slots=True)
class MergedStack:
    frames: tuple[Frame, ...]
    blocked_on: Blocker | None
    holds_gil: bool
    in_worker: bool
    main: bool  # the training thread, or a worker's main thread
    name: str
    ranks: set[int] = field(default_factory=set)
    workers: set[int] = field(default_factory=set)
    threads: int = 0
    of_culprit: bool = False
    awaited: bool = False  # a culprit waits for this worker

    @property
    def title(self) -> str:
        """For example, "ranks 0, 2-7, training thread: blocked on a lock"."""
        who = name_ranks(sorted(self.ranks))
        if self.in_worker and self.main and self.threads != len(self.workers) * len(self.ranks):
            who = f"{self.threads} workers of {who}"
        elif self.in_worker:
            who = f"worker{'s' * (len(self.workers) > 1)} {rank_ranges(self.workers)} of {who}"
        if not self.main:
            who += f", thread {self.name}"
        elif not self.in_worker:
            who += ", training thread"
        states = [BLOCKERS.get(self.blocked_on, self.blocked_on)] if self.blocked_on else []
        states += ["holds the GIL"] * self.holds_gil
        return f"{who}: {', '.join(states)}" if states else who


def merged_stacks(snapshot: Snapshot, verdict: Verdict) -> list[MergedStack]:
    culprits = set(verdict.culprits)
    merged: dict[object, MergedStack] = {}
    for rank in snapshot.ranks:
        for worker, thread, main in _threads(rank):
            frames = thread.frames if worker is None else thread.frames[: len(worker_own_frames(thread.frames)) + 1]
            key = (frames, thread.blocked_on, thread.holds_gil, worker is not None, main)
            if (stack := merged.get(key)) is None:
                stack = merged[key] = MergedStack(*key, name=thread.name)
            stack.ranks.add(rank.rank)
            stack.threads += 1
            if worker is not None:
                stack.workers.add(worker)
            if rank.rank in culprits:
                stack.of_culprit = True
                stack.awaited |= main and worker is not None and worker == rank.awaited_worker
    return sorted(merged.values(), key=_interest)


def _interest(stack: MergedStack) -> tuple[object, ...]:
    central = stack.awaited or (stack.main and not stack.in_worker) or stack.holds_gil
    return not central, not stack.of_culprit, not stack.awaited, not stack.main, len(stack.ranks), min(stack.ranks)


def _threads(rank: Rank) -> Iterator[tuple[int | None, Thread, bool]]:
    """Each thread with a stack, with the id of its loader worker, if any, and whether it is the main one."""
    processes: list[tuple[int | None, Process]] = [(None, rank.process)] if rank.process else []
    for worker, process in [*processes, *enumerate(rank.workers)]:
        main_id = (rank.training_thread if worker is None else None) or process.pid
        known = any(thread.native_id == main_id for thread in process.threads)
        for thread in process.threads:
            if thread.frames:
                yield worker, thread, thread.native_id == main_id if known else thread.name == "MainThread"


def missing_stacks(snapshot: Snapshot) -> list[str]:
    """One line for each reason that some ranks' stacks could not be taken."""
    reasons: dict[str, list[int]] = {}
    for rank in snapshot.ranks:
        for reason in filter(None, {process.stacks_missing for process in (rank.process, *rank.workers) if process}):
            reasons.setdefault(reason, []).append(rank.rank)
    return [f"Missing for {name_ranks(ranks)}: {reason}" for reason, ranks in reasons.items()]


def is_library(frame: Frame) -> bool:
    """Whether a report dims or folds the frame. The diagnosis has a stricter rule of its own."""
    return frame.file.startswith("<") or any(part in frame.file for part in ("-packages/", "/lib/python3", _OURS))


def short_path(frame: Frame) -> str:
    """The path of a library's file from its package down, and that of the user's own file in full."""
    if "-packages/" in frame.file:
        return frame.file.rpartition("-packages/")[2]
    if _OURS in frame.file:
        return frame.file[frame.file.rindex(_OURS) + 1 :]
    if "/lib/python3" in frame.file:
        return frame.file.rpartition("/lib/python3")[2].partition("/")[2]
    return frame.file
