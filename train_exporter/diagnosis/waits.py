"""Does this rank wait for its peers, and in which op?

On gloo, a rank waits in the call that it is inside. On NCCL the CPU runs ahead, so the rank waits in the oldest open op
that its GPU has reached, wherever its CPU is. Where the record may be stale or incomplete, this module says so.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from train_exporter.diagnosis.positions import P2P, PeerState, Positions
from train_exporter.diagnosis.where import training_thread
from train_exporter.model.snapshot import Frame, Group, PendingOp, Rank

_ELSEWHERE = ("lock", "pipe", "socket", "disk", "file_lock", "child", "terminal")


class Wait(NamedTuple):
    op: str
    group: Group
    position: int
    age_seconds: float
    timeout_seconds: float | None
    bytes: int = 0
    transfers: Sequence[PendingOp] = ()  # for send/recv: each op of the batch
    address: str | None = None  # set for a rendezvous
    # The rank is inside the call, or seems to be nowhere else. In a cycle, a rank whose wait is uncertain is suspect.
    certain: bool = True
    frames: Sequence[Frame] = ()  # where it was issued, if the thread may have gone on since


def blocked_elsewhere(rank: Rank) -> bool:
    """The training thread waits for something that cannot be a collective."""
    thread = training_thread(rank)
    return rank.phase == "input" or (thread is not None and thread.blocked_on in _ELSEWHERE)


def wait_of(rank: Rank, positions: Positions) -> Wait | None:
    if not rank.live or rank.suspended or rank.failure is not None:
        return None
    if (joining := rank.rendezvous) is not None:
        times = joining.age_seconds, joining.timeout_seconds
        return Wait(joining.call, Group(""), joining.number, *times, address=joining.address)
    if rank.returned and not any(group.runs_ahead for group in rank.groups):
        return None
    groups = {group.name: group for group in rank.groups}
    ops = _ops_of_frozen(rank, groups, positions) if rank.frozen else [op for op in rank.pending if op.group in groups]
    ops = _startable(ops, groups, rank.device_stuck)
    inside = next((op for op in ops if op.blocking), None)
    elsewhere = inside is None and bool(ops) and blocked_elsewhere(rank)
    if inside is None:
        # A receive may be posted long before it is needed. On the CPU, only wait() is ever held up by one.
        ops = [op for op in ops if op.op not in P2P or (groups[op.group].runs_ahead and not elsewhere)]
    elif not groups[inside.group].runs_ahead:  # A call on the CPU waits for no other group.
        ops = [inside] if inside.op in P2P else [op for op in ops if op.group == inside.group and op.op not in P2P]
    elif _sets_up_communicator(inside, groups[inside.group], positions):  # Other ops may only seem open.
        ops = [inside]
    if not ops:
        return None
    op, group = ops[0], groups[ops[0].group]
    batch: Sequence[PendingOp] = ()
    if op.op in P2P:
        batch = [o for o in ops if o.age_seconds == op.age_seconds and o.group == op.group and o.op in P2P]
    certain = inside is not None or (not elsewhere and _looks_like_waiting(rank, group))
    timeout = op.timeout_seconds or group.timeout_seconds
    return Wait(op.op, group, op.position, op.age_seconds, timeout, op.bytes, batch, None, certain, op.frames)


def _startable(ops: Sequence[PendingOp], groups: Mapping[str, Group], device_stuck: bool) -> list[PendingOp]:
    """An op that the GPU has not reached waits for that GPU, and for no peer."""
    startable = [op for op in ops if not op.queued]
    if device_stuck and len(startable) < len(ops):  # Peers need that GPU, wherever the CPU has gone on to wait.
        return [op for op in startable if groups[op.group].runs_ahead]
    return startable


def kernel_never_ends(rank: Rank, positions: Positions) -> bool:
    """Whether the GPU of a rank with no known wait has stopped, and not in any op that we could have missed."""
    if not rank.device_stuck or rank.suspended or rank.failure is not None or rank.probe_errors.get("collectives"):
        return False
    reached_are_over = all(
        group.entered - group.queued <= positions.completed[group.name, group.members]
        for group in rank.groups
        if group.runs_ahead
    )
    return reached_are_over and not _hides_ops(rank, positions)


def _sets_up_communicator(op: PendingOp, group: Group, positions: Positions) -> bool:
    """A group's first op on NCCL blocks until all members come, and the rank records no completions meanwhile."""
    if op.op in P2P:
        return op.position == 1 and not group.entered
    return op.position == 1 and not (positions.entered[group.name, group.members] and positions.sees_all_members(group))


def _looks_like_waiting(rank: Rank, group: Group) -> bool:
    thread = training_thread(rank)
    blocked_on = thread.blocked_on if thread else None
    if rank.in_backward or rank.phase == "peers" or blocked_on == "futex":
        return True
    return group.runs_ahead and blocked_on != "sleep" and not (rank.process and rank.process.working)


def _ops_of_frozen(rank: Rank, groups: Mapping[str, Group], positions: Positions) -> list[PendingOp]:
    """A frozen rank records no completions, so its peers' records say which of its ops are really open."""
    recorded = {(op.group, op.op if op.op in P2P else "", op.peer, op.position): op for op in rank.pending}
    age = rank.heartbeat_age_seconds
    ops, doubtful = [], []
    for op in rank.pending:
        # Another of its threads may hold the GIL, and keep this one from leaving a call that is over.
        if op.blocking and op.op in P2P and op.group in groups:
            state = "absent"
            if op.peer is not None and op.peer in positions.ranks:
                state = positions.peer_state(rank.rank, groups[op.group], op.op, op.peer, op.position)[0]
            if state == "absent":
                ops.append(op)
    for state, op in _last_transfers(rank, groups, positions):
        # A small send is over once it is buffered, whatever the receiver does.
        if state == "open" or (state == "absent" and op.op == "recv"):
            ops.append(recorded.get((op.group, op.op, op.peer, op.position), op))
    for name, group in groups.items():
        key = name, group.members
        position = max(positions.completed[key], group.completed) + 1
        known = recorded.get((name, "", None, position))
        could_wait = (group.runs_ahead and group.readable) or rank.in_backward or (known and known.blocking)
        if position > group.entered or not could_wait:
            continue
        reached = group.entered - group.queued
        first_absent = max(positions.reached[key] + 1, position)  # the first op that some member has not reached
        if first_absent <= reached:
            ops.append(recorded.get((name, "", None, first_absent)) or PendingOp("unknown", name, first_absent, age))
        elif not group.runs_ahead or (key in positions.witnessed and position <= reached):
            doubtful.append(known or PendingOp("unknown", name, position, age))
    return sorted(ops or doubtful, key=lambda op: -op.age_seconds)


def _last_transfers(
    rank: Rank, groups: Mapping[str, Group], positions: Positions
) -> Iterator[tuple[PeerState, PendingOp]]:
    """For each peer on a GPU and each direction, what the peer has done about the last op that the GPU reached."""
    for link in rank.links:
        group = groups.get(link.group)
        if group is None or not group.runs_ahead:
            continue
        for op, count in (("recv", link.received), ("send", link.sent)):
            queued = (p for p in rank.pending if p.queued and (p.group, p.op, p.peer) == (link.group, op, link.peer))
            if last := min((each.position - 1 for each in queued), default=count):
                state, position = positions.peer_state(rank.rank, group, op, link.peer, last)
                yield state, PendingOp(op, link.group, position, rank.progress_age_seconds, link.peer)


def may_wait_unseen(rank: Rank, positions: Positions) -> bool:
    """Whether a rank with no known wait may have one all the same, and so must not be blamed."""
    if rank.suspended or rank.failure is not None or blocked_elsewhere(rank):
        return False
    if not collectives_over(rank, positions) or rank.device_stuck:
        return True
    # A wait for a GPU spins or blocks in the driver, so a thread that sleeps is in none.
    thread = training_thread(rank)
    if thread is not None and thread.blocked_on == "sleep":
        return False
    # Where our probe has failed, any wait in native code may be one for peers.
    in_native_wait = thread is None or thread.blocked_on == "futex" or rank.gpu is not None
    return (in_native_wait and bool(rank.probe_errors.get("collectives"))) or _hides_ops(rank, positions)


def collectives_over(rank: Rank, positions: Positions) -> bool:
    """All ops that the rank has launched on a GPU, apart from sends and receives, are known to have completed."""
    return all(
        group.entered <= positions.completed[group.name, group.members]
        if group.readable
        else not group.entered and not any(link.group == group.name for link in rank.links)
        for group in rank.groups
        if group.runs_ahead
    )


def is_doubtful(rank: Rank, wait: Wait, positions: Positions) -> bool:
    """The rank has this op open, but what really holds it up may be another op, or its own code."""
    if not wait.group.runs_ahead or (rank.pending and rank.pending[0].blocking):
        return False
    spins = rank.process is not None and rank.process.state == "running"
    return rank.frozen or _hides_ops(rank, positions) or (bool(wait.transfers) and not spins)


def _hides_ops(rank: Rank, positions: Positions) -> bool:
    """The rank's record may lack an open op, because a backend is unreadable or the record is out of date."""
    groups = {group.name: group for group in rank.groups if group.runs_ahead}
    linked = {link.group for link in rank.links}
    if any(not group.readable and (group.entered or name in linked) for name, group in groups.items()):
        return True
    if not (rank.frozen or rank.left_group):
        return False
    return any(state != "over" for state, _ in _last_transfers(rank, groups, positions))
