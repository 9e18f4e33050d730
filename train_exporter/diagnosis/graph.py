"""Who waits for whom, across all process groups and send/recv pairs?

Ranks that wait at the same place form one `WaitPoint`, with edges to the points of the ranks that have yet to come.
Edges between points, and not between ranks, keep the time to build and search the graph linear in the ranks.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from train_exporter.diagnosis.positions import GroupKey, Positions
from train_exporter.diagnosis.waits import Wait, is_doubtful, kernel_never_ends, may_wait_unseen, wait_of
from train_exporter.model.snapshot import Snapshot


@dataclass(eq=False, slots=True)
class WaitPoint:
    """The ranks that wait at one position of one group, or one rank that waits in send/recv."""

    wait: Wait  # the first rank's
    ranks: list[int] = field(default_factory=list)
    awaited: list[int] = field(default_factory=list)  # the ranks of the snapshot that this point waits for
    absent: list[int] = field(default_factory=list)  # those of the awaited that have not even entered the op
    unseen: list[int] = field(default_factory=list)  # ranks that it may wait for, but that the snapshot lacks
    earlier: "WaitPoint | None" = None  # an earlier op of the same group, which must complete first
    guessed: bool = False  # a peer is taken to be awaited because its record does not tell


class WaitGraph:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.ranks = {rank.rank: rank for rank in snapshot.ranks}
        self.nodes = {node.host: node for node in snapshot.nodes}
        self.positions = positions = Positions(self.ranks)
        self.waits: dict[int, Wait] = {}
        self.unsure: set[int] = set()  # the ranks with no known wait that may be waiting all the same
        self.stuck_devices: set[int] = set()  # the ranks that wait for nothing but their own GPU
        self.point_of: dict[int, WaitPoint] = {}
        points: dict[Hashable, WaitPoint] = {}
        for rank in snapshot.ranks:
            if (wait := wait_of(rank, positions)) is not None:
                key = rank.rank if wait.transfers else (wait.group.name, wait.group.members, wait.position)
                self.waits[rank.rank] = wait
                if key not in points:
                    points[key] = WaitPoint(wait)
                self.point_of[rank.rank] = points[key]
                points[key].ranks.append(rank.rank)
            elif kernel_never_ends(rank, positions):
                self.stuck_devices.add(rank.rank)
            elif rank.live and may_wait_unseen(rank, positions):
                self.unsure.add(rank.rank)
        self.points = list(points.values())
        self._connect()
        joining = (point for point in self.points if point.wait.op == "init_process_group")
        self.awaited_at_init = {rank for point in joining for rank in point.awaited}
        self.awaited = {rank for point in self.points for rank in point.awaited}

    def _connect(self) -> None:
        earliest: dict[GroupKey, WaitPoint] = {}
        for point in sorted(self.points, key=lambda point: point.wait.position):
            wait = point.wait
            if wait.transfers:
                self._connect_transfer(point)
            elif (first := earliest.setdefault((wait.group.name, wait.group.members), point)) is not point:
                point.earlier = first
            elif wait.address is not None:
                self._connect_rendezvous(point)
            else:
                self._connect_collective(point)

    def _connect_collective(self, point: WaitPoint) -> None:
        group, position = point.wait.group, point.wait.position
        views = self.positions.views[group.name, group.members]
        for member in group.ranks() if group.members else views:
            if member not in self.ranks:
                point.unseen.append(member)
            elif self.point_of.get(member) is not point:
                view = views.get(member)
                if view is None or not view.readable or view.completed < position:
                    point.awaited.append(member)
                    if view is None or view.entered < position:
                        point.absent.append(member)

    def _connect_rendezvous(self, point: WaitPoint) -> None:
        for member in range(self.snapshot.world_size):
            if member not in self.ranks:
                point.unseen.append(member)
            elif self.ranks[member].rendezvous_calls < point.wait.position or not self.ranks[member].live:
                point.awaited.append(member)
                point.absent.append(member)

    def _connect_transfer(self, point: WaitPoint) -> None:
        rank, group = point.ranks[0], point.wait.group
        for op in point.wait.transfers:
            for peer in [member for member in group.ranks() if member != rank] if op.peer is None else [op.peer]:
                if peer not in self.ranks:
                    point.unseen.append(peer)
                    continue
                state = "absent"  # a receive from any rank waits for all of them
                if op.peer is not None:
                    state = self.positions.peer_state(rank, group, op.op, peer, op.position)[0]
                theirs = self.waits[peer].transfers if peer in self.waits else ()
                if state == "over" or any(o.peer == rank and o.op != op.op and o.group == op.group for o in theirs):
                    continue
                if state == "absent":
                    point.absent.append(peer)
                # On the CPU an op runs as soon as both have entered it. On a GPU it queues behind the peer's other ops.
                if state == "absent" or group.runs_ahead or not self.ranks[peer].live or self.ranks[peer].suspended:
                    point.awaited.append(peer)
                    point.guessed |= state == "unknown"

    def is_doubtful(self, point: WaitPoint) -> bool:
        """What really holds up the ranks at this point may differ from what the graph shows."""
        partners = [op.peer for op in point.wait.transfers if op.peer in self.waits and op.peer not in point.absent]
        involved = (self.ranks[number] for number in (*point.ranks, *partners) if number is not None)
        return point.guessed or any(is_doubtful(rank, self.waits[rank.rank], self.positions) for rank in involved)

    def successors(self, point: WaitPoint) -> list[WaitPoint]:
        if point.earlier is not None:
            return [point.earlier]
        return list({self.point_of[rank]: None for rank in point.awaited if rank in self.point_of})

    def root_components(self) -> list[list[WaitPoint]]:
        """The strongly connected components that no edge leaves: cycles, and single points where all waits end."""
        successors = {point: self.successors(point) for point in self.points}
        predecessors: dict[WaitPoint, list[WaitPoint]] = {point: [] for point in self.points}
        for point, targets in successors.items():
            for target in targets:
                predecessors[target].append(point)
        # Kosaraju's algorithm, which in this direction meets the components that nothing leaves first.
        seen: set[WaitPoint] = set()
        order = [point for start in self.points for point in _post_order(start, predecessors, seen)]
        seen, roots = set(), []
        for start in reversed(order):
            component = list(_post_order(start, successors, seen))
            inside = set(component)
            if component and all(target in inside for point in component for target in successors[point]):
                roots.append(component)
        return roots


def _post_order(start: WaitPoint, edges: dict[WaitPoint, list[WaitPoint]], seen: set[WaitPoint]) -> Iterator[WaitPoint]:
    if start in seen:
        return
    seen.add(start)
    path = [(start, iter(edges[start]))]
    while path:
        point = next((point for point in path[-1][1] if point not in seen), None)
        if point is None:
            yield path.pop()[0]
        else:
            seen.add(point)
            path.append((point, iter(edges[point])))
