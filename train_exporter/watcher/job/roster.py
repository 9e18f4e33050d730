"""Which of the attached processes are the job's ranks, and under which numbers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from train_exporter.board import layout
from train_exporter.watcher.job.member import Member


def number_ranks(members: Sequence[Member]) -> list[Member]:
    """Sets each one's `number`, and returns the ranks in order. `members` is in order of arrival."""
    by_pid = {member.pid: member for member in members}
    children: dict[int, list[Member]] = {}
    for member in members:
        for pid in member.ancestors:
            if pid in by_pid:
                children.setdefault(pid, []).append(member)
    candidates = [m for m in members if not _is_launcher(m, children.get(m.pid, ())) and not _is_helper(m, by_pid)]
    ranks: dict[int, Member] = {}

    def claim(member: Member, number: int | None) -> bool:
        holder = ranks.get(number) if number is not None else None
        if number is None or (holder is not None and (holder.ended_at is None or member.ended_at is not None)):
            return False
        ranks[number], member.number = member, number
        return True

    joined = [member for member in candidates if member.identity.get("joined")]
    for member in joined:
        claim(member, member.identity["rank"])
    for member in candidates:
        if member not in joined and not claim(member, member.number) and not claim(member, member.identity.get("rank")):
            # The place of a process that has finished is free again, or a pool of short tasks would use up numbers.
            free = (n for n in count() if n not in ranks or (ranks[n].ended_at is not None and not ranks[n].status))
            claim(member, next(free))
    return [ranks[number] for number in sorted(ranks)]


def _is_launcher(member: Member, children: Sequence[Member]) -> bool:
    """It has started ranks, and done nothing of its own since."""
    if member.identity.get("joined"):
        return False
    training = [child for child in children if _trains(child) or not _trains(member)]
    return any(member.board.slots[layout.STEP_AT] <= child.board.slots[layout.STARTED_AT] + 1 for child in training)


def _trains(member: Member) -> bool:
    return bool(member.identity.get("joined") or member.board.slots[layout.STEPS])


def _is_helper(member: Member, by_pid: dict[int, Member]) -> bool:
    """A rank's own child that saves checkpoints or evaluates, perhaps in a process group of such helpers."""
    for parent in filter(None, map(by_pid.get, member.ancestors)):
        if parent.identity.get("joined"):
            return not member.identity.get("joined") or member.identity["rank"] == parent.identity["rank"]
        if _trains(parent) and not _trains(member):
            return True
    return False
