"""Who waits for whom, across all groups and send/recv pairs. Built and searched in time linear in the ranks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from train_exporter.diagnosis.positions import GroupKey, Positions
from train_exporter.diagnosis.waits import Wait, is_doubtful, kernel_never_ends, may_wait_unseen, wait_of
from train_exporter.model.snapshot import Snapshot


@dataclass(eq=False, slots=True)
class Side:
    """The ranks that wait at one position of one group, or one rank that waits in send/recv."""

    wait: Wait  # the first rank's
    ranks: list[int] = field(default_factory=list)
    awaited: list[int] = field(default_factory=list)  # in the snapshot
    absent: list[int] = field(default_factory=list)  # those of the awaited that have not even entered the op
    unseen: list[int] = field(default_factory=list)  # awaited for all we know, and not in the snapshot
    behind: Side | None = None  # an earlier position of the same group
    guessed: bool = False  # a peer is taken to be awaited because its record does not tell


class WaitGraph:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.ranks = {rank.rank: rank for rank in snapshot.ranks}
        self.positions = positions = Positions(self.ranks)
        self.waits: dict[int, Wait] = {}
        self.unsure: set[int] = set()
        self.stuck_devices: set[int] = set()  # the ranks that wait for nothing but their own GPU
        self.side_of: dict[int, Side] = {}
        sides: dict[Hashable, Side] = {}
        for rank in snapshot.ranks:
            if (wait := wait_of(rank, positions)) is not None:
                key = rank.rank if wait.transfers else (wait.group.name, wait.group.members, wait.position)
                self.waits[rank.rank] = wait
                self.side_of[rank.rank] = side = sides.get(key) or sides.setdefault(key, Side(wait))
                side.ranks.append(rank.rank)
            elif kernel_never_ends(rank, positions):
                self.stuck_devices.add(rank.rank)
            elif rank.live and may_wait_unseen(rank, positions):
                self.unsure.add(rank.rank)
        self.sides = list(sides.values())
        self._connect()
        self.awaited = {rank for side in self.sides for rank in side.awaited}

    def _connect(self) -> None:
        earliest: dict[GroupKey, Side] = {}
        for side in sorted(self.sides, key=lambda side: side.wait.position):
            wait = side.wait
            if wait.transfers:
                self._connect_transfer(side)
            elif (first := earliest.setdefault((wait.group.name, wait.group.members), side)) is not side:
                side.behind = first
            elif wait.address is not None:
                self._connect_rendezvous(side)
            else:
                self._connect_collective(side)

    def _connect_collective(self, side: Side) -> None:
        group, position = side.wait.group, side.wait.position
        views = self.positions.views[group.name, group.members]
        for member in group.ranks() if group.members else views:
            if member not in self.ranks:
                side.unseen.append(member)
            elif self.side_of.get(member) is not side:
                view = views.get(member)
                if view is None or not view.readable or view.completed < position:
                    side.awaited.append(member)
                    if view is None or view.entered < position:
                        side.absent.append(member)

    def _connect_rendezvous(self, side: Side) -> None:
        for member in range(self.snapshot.world_size):
            if member not in self.ranks:
                side.unseen.append(member)
            elif self.ranks[member].rendezvous_calls < side.wait.position or not self.ranks[member].live:
                side.awaited.append(member)
                side.absent.append(member)

    def _connect_transfer(self, side: Side) -> None:
        rank, group = side.ranks[0], side.wait.group
        for op in side.wait.transfers:
            for peer in [member for member in group.ranks() if member != rank] if op.peer is None else [op.peer]:
                if peer not in self.ranks:
                    side.unseen.append(peer)
                    continue
                answer = (
                    "absent" if op.peer is None else self.positions.answer(rank, group, op.op, peer, op.position)[0]
                )
                theirs = self.waits[peer].transfers if peer in self.waits else ()
                if answer == "over" or any(o.peer == rank and o.op != op.op and o.group == op.group for o in theirs):
                    continue
                if answer == "absent":
                    side.absent.append(peer)
                # On the host an op runs as soon as it is entered. On a device it queues behind the peer's others.
                if answer == "absent" or group.runs_ahead or not self.ranks[peer].live or self.ranks[peer].suspended:
                    side.awaited.append(peer)
                    side.guessed |= answer == "unknown"

    def is_doubtful(self, side: Side) -> bool:
        """What holds it up may not be what the graph shows."""
        partners = [op.peer for op in side.wait.transfers if op.peer in self.waits and op.peer not in side.absent]
        involved = (self.ranks[number] for number in (*side.ranks, *partners) if number is not None)
        return side.guessed or any(is_doubtful(rank, self.waits[rank.rank], self.positions) for rank in involved)

    def successors(self, side: Side) -> Iterator[Side]:
        if side.behind is not None:
            yield side.behind
        yield from {self.side_of[rank]: None for rank in side.awaited if rank in self.side_of}

    def knots(self) -> list[list[Side]]:
        """The sets of sides that wait for one another and for no other side: cycles, and ops that all have entered."""
        successors = {side: list(self.successors(side)) for side in self.sides}
        predecessors: dict[Side, list[Side]] = {side: [] for side in self.sides}
        for side, targets in successors.items():
            for target in targets:
                predecessors[target].append(side)
        # Kosaraju's algorithm, which in this direction meets the components that nothing leaves first.
        seen: set[Side] = set()
        order = [side for start in self.sides for side in _post_order(start, predecessors, seen)]
        seen, knots = set(), []
        for start in reversed(order):
            component = list(_post_order(start, successors, seen))
            inside = set(component)
            if component and all(target in inside for side in component for target in successors[side]):
                knots.append(component)
        return knots


def _post_order(start: Side, edges: dict[Side, list[Side]], seen: set[Side]) -> Iterator[Side]:
    if start in seen:
        return
    seen.add(start)
    path = [(start, iter(edges[start]))]
    while path:
        if (side := next((side for side in path[-1][1] if side not in seen), None)) is None:
            yield path.pop()[0]
        else:
            seen.add(side)
            path.append((side, iter(edges[side])))
