"""What its peers' records say of a rank's ops. Its own are stale while it holds the GIL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from train_exporter.model.snapshot import Group, Rank

P2P = ("send", "recv")
# A board holds this many, so a list of this length may have been cut short.
_MOST_LINKS, _MOST_PENDING = 64, 24

GroupKey = tuple[str, tuple[tuple[int, int, int], ...]]
# The peer's half of a send or receive: not entered, entered and open, over, or not to be told.
Answer = Literal["absent", "open", "over", "unknown"]


def opposite(op: str) -> str:
    return "send" if op == "recv" else "recv"


def is_up_to_date(rank: Rank) -> bool:
    return rank.live and not (rank.frozen or rank.left_group or rank.returned)


class Positions:
    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self.ranks = ranks
        self.views: dict[GroupKey, dict[int, Group]] = {}
        self.completed: dict[GroupKey, int] = {}  # by anyone
        self.entered: dict[GroupKey, int] = {}  # by everyone
        self.reached: dict[GroupKey, int] = {}  # by everyone's device
        self.furthest: dict[GroupKey, int] = {}  # entered by anyone
        self.witnessed: set[GroupKey] = set()  # some member's record of completions is up to date
        for rank in ranks.values():
            fresh = is_up_to_date(rank)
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

    def is_whole(self, group: Group) -> bool:
        return len(self.views[group.name, group.members]) >= sum(len(range(*run)) for run in group.members)

    def answer(self, rank: int, group: Group, op: str, peer: int, position: int) -> tuple[Answer, int]:
        """With "absent" and "open" comes the first position of which that is true."""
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
        if view is None or not view.readable or not is_up_to_date(other):
            return "unknown", position
        for theirs in other.pending:
            if theirs.peer == rank and theirs.op != op and theirs.group == group.name:
                return ("open", theirs.position) if theirs.position <= position else ("over", position)
        return "over" if len(other.pending) < _MOST_PENDING else "unknown", position
