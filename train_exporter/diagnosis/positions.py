"""How far has each process group got, by the records of all its members together?

A position numbers the ops of a group, alike on all members. A rank's own record of completed ops is stale while it
holds the GIL, so its peers' records often know better.
"""

from collections.abc import Mapping
from typing import Literal

from train_exporter.model.snapshot import Group, Rank

P2P = ("send", "recv")
# A board holds this many peers and open ops, so a list of this length may have been cut short.
_MOST_LINKS, _MOST_PENDING = 64, 24

GroupKey = tuple[str, tuple[tuple[int, int, int], ...]]  # a group's name and members
# The peer's half of a send or receive: not entered, entered but not completed, completed, or unknown.
PeerState = Literal["absent", "open", "over", "unknown"]


def _is_up_to_date(rank: Rank) -> bool:
    return rank.live and not (rank.frozen or rank.left_group or rank.returned)


class Positions:
    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self.ranks = ranks
        self.views: dict[GroupKey, dict[int, Group]] = {}  # each member's own record of the group
        self.completed: dict[GroupKey, int] = {}  # the last position that any member has completed
        self.entered: dict[GroupKey, int] = {}  # the last that all members have entered
        self.reached: dict[GroupKey, int] = {}  # the last that all members' GPUs have reached
        self.furthest: dict[GroupKey, int] = {}  # the last that any member has entered
        self.witnessed: set[GroupKey] = set()  # groups in which some member's record of completions is up to date
        for rank in ranks.values():
            fresh = _is_up_to_date(rank)
            for group in rank.groups:
                key = group.name, group.members
                if (views := self.views.get(key)) is None:
                    views = self.views[key] = {}
                    self.completed[key], self.entered[key], self.furthest[key] = 0, group.entered, group.entered
                views[rank.rank] = group
                self.reached[key] = min(self.reached.get(key, group.entered), group.entered - group.queued)
                if group.readable and group.completed > self.completed[key]:
                    self.completed[key] = group.completed
                if fresh and group.readable:
                    self.witnessed.add(key)
                if group.entered < self.entered[key]:
                    self.entered[key] = group.entered
                elif group.entered > self.furthest[key]:
                    self.furthest[key] = group.entered

    def sees_all_members(self, group: Group) -> bool:
        return len(self.views[group.name, group.members]) >= sum(len(range(*run)) for run in group.members)

    def peer_state(self, rank: int, group: Group, op: str, peer: int, position: int) -> tuple[PeerState, int]:
        """The state of the peer's half of an op, and for "absent" and "open" the first position in that state."""
        if (other := self.ranks.get(peer)) is None:
            return "unknown", position
        for link in other.links:
            if link.peer == rank and link.group == group.name:
                entered = link.sent if op == "recv" else link.received
                break
        else:
            if len(other.links) >= _MOST_LINKS:
                return "unknown", position
            entered = 0
        if entered < position:
            return "absent", entered + 1
        view = self.views[group.name, group.members].get(peer)
        if view is None or not view.readable or not _is_up_to_date(other):
            return "unknown", position
        for theirs in other.pending:
            if theirs.peer == rank and theirs.op != op and theirs.group == group.name:
                return ("open", theirs.position) if theirs.position <= position else ("over", position)
        return "over" if len(other.pending) < _MOST_PENDING else "unknown", position
