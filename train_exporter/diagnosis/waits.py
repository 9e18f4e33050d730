"""Whether one rank waits for its peers, and in which op."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from train_exporter.diagnosis.where import training_thread
from train_exporter.snapshot import Group, PendingOp, Rank

P2P = ("send", "recv")
_ELSEWHERE = ("lock", "pipe", "socket", "disk", "file_lock", "child", "terminal")
_LINKS_ON_A_BOARD = 64

GroupKey = tuple[str, tuple[tuple[int, int, int], ...]]


@dataclass(frozen=True, slots=True)
class Wait:
    op: str
    group: Group
    position: int
    age_seconds: float
    timeout_seconds: float | None
    bytes: int = 0
    transfers: tuple[tuple[str, int | None], ...] = ()  # for send/recv: each op of the batch, with its peer
    address: str | None = None  # set for a rendezvous
    # It is inside the call, or nothing suggests that it is elsewhere. If not, the wait gives way in a cycle.
    firm: bool = True


class Positions:
    """How far the members of each group have come, as far as the snapshot shows."""

    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self.ranks = ranks
        self.views: dict[GroupKey, dict[int, Group]] = {}
        self.completed: dict[GroupKey, int] = {}  # by anyone
        self.entered: dict[GroupKey, int] = {}  # by everyone
        for rank in ranks.values():
            for group in rank.groups:
                key = group.name, group.members
                self.views.setdefault(key, {})[rank.rank] = group
                if group.readable and group.completed > self.completed.get(key, 0):
                    self.completed[key] = group.completed
                if group.entered <= self.entered.get(key, group.entered):
                    self.entered[key] = group.entered

    def counterparts(self, rank: Rank, group: str, op: str, peer: int | None) -> int | None:
        """How many of the opposite op the peer has entered with this rank."""
        if peer is None or (other := self.ranks.get(peer)) is None:
            return None
        for link in other.links:
            if link.peer == rank.rank and link.group == group:
                return link.sent if op == "recv" else link.received
        return 0 if len(other.links) < _LINKS_ON_A_BOARD else None


def blocked_elsewhere(rank: Rank) -> bool:
    thread = training_thread(rank)
    return rank.phase == "input" or (thread is not None and thread.blocked_on in _ELSEWHERE)


def wait_of(rank: Rank, positions: Positions) -> Wait | None:
    if not rank.live or rank.suspended or rank.failure is not None:
        return None
    if (joining := rank.rendezvous) is not None:
        return Wait(
            joining.call,
            Group(""),
            joining.number,
            joining.age_seconds,
            joining.timeout_seconds,
            address=joining.address,
        )
    if rank.returned and not any(group.runs_ahead for group in rank.groups):
        return None
    groups = {group.name: group for group in rank.groups}
    ops = _ops_of_frozen(rank, groups, positions) if rank.frozen else [op for op in rank.pending if op.group in groups]
    ops = ops or _unmatched_receives(rank, groups, positions)
    if not ops:
        return None
    inside = next((op for op in ops if op.blocking), None)
    elsewhere = inside is None and blocked_elsewhere(rank)
    if elsewhere:  # a receive may well be posted long before it is needed
        ops = [op for op in ops if op.op not in P2P]
    elif inside is not None and not groups[inside.group].runs_ahead:  # on the host, calls wait for nothing else
        ops = [inside] if inside.op in P2P else [op for op in ops if op.group == inside.group and op.op not in P2P]
    elif rank.in_backward and not groups[ops[0].group].runs_ahead:
        ops = [op for op in ops if op.op not in P2P] or ops
    if not ops:
        return None
    op, group = ops[0], groups[ops[0].group]
    batch = [
        other for other in ops if other.op in P2P and (other.group, other.age_seconds) == (op.group, op.age_seconds)
    ]
    return Wait(
        op.op,
        group,
        op.position,
        op.age_seconds,
        op.timeout_seconds or group.timeout_seconds,
        op.bytes,
        tuple((other.op, other.peer) for other in batch) if op.op in P2P else (),
        firm=inside is not None or (not elsewhere and _looks_like_waiting(rank, group)),
    )


def _looks_like_waiting(rank: Rank, group: Group) -> bool:
    blocked_on = thread.blocked_on if (thread := training_thread(rank)) else None
    if rank.in_backward or blocked_on == "futex":
        return True
    return group.runs_ahead and blocked_on != "sleep" and not (rank.process and rank.process.working)


def _ops_of_frozen(rank: Rank, groups: Mapping[str, Group], positions: Positions) -> list[PendingOp]:
    """A frozen rank records no completions, so its peers' records say which of its ops are really open."""
    ops = []
    for op in rank.pending:
        if op.op in P2P and op.group in groups and (op.blocking or groups[op.group].runs_ahead):
            matched = positions.counterparts(rank, op.group, op.op, op.peer)
            if matched is None or matched < op.position:
                ops.append(op)
    recorded = {(op.group, op.position): op for op in rank.pending if op.op not in P2P}
    for name, group in groups.items():
        key = name, group.members
        position = max(positions.completed.get(key, 0), group.completed) + 1
        known = recorded.get((name, position))
        could_wait = (group.runs_ahead and group.readable) or rank.in_backward or (known and known.blocking)
        if position <= group.entered and could_wait:
            ops.append(known or PendingOp("unknown", name, position, rank.heartbeat_age_seconds))

    def all_have_entered(op: PendingOp) -> bool:
        return op.op not in P2P and positions.entered[op.group, groups[op.group].members] >= op.position

    return sorted(ops, key=lambda op: (all_have_entered(op), -op.age_seconds))


def _unmatched_receives(rank: Rank, groups: Mapping[str, Group], positions: Positions) -> list[PendingOp]:
    """NCCL's status hides an open receive once a later op has completed. The sender's count does not."""
    ops = []
    for link in rank.links:
        if link.group in groups and groups[link.group].runs_ahead:
            sent = positions.counterparts(rank, link.group, "recv", link.peer)
            if sent is not None and link.received > sent:
                ops.append(PendingOp("recv", link.group, sent + 1, rank.progress_age_seconds, link.peer))
    return ops


def may_wait_unseen(rank: Rank, positions: Positions) -> bool:
    """For a rank with no known wait: it may have one all the same, so it must not be blamed."""
    if rank.suspended or rank.failure is not None or rank.left_group or blocked_elsewhere(rank):
        return False
    for group in rank.groups:
        if group.runs_ahead:
            peers = [link.peer for link in rank.links if link.group == group.name]
            if not group.readable and (group.entered or peers):
                return True
            out_of_order = len(peers) > 1 or (group.entered > 0 and len(peers) > 0)
            if out_of_order and any(peer not in positions.ranks for peer in peers):
                return True
    return False
