"""How much `diagnose`, `top` and `report` read. docs/scale.md states these limits.

A few bytes can stand for much work: `{}` becomes an object in memory, and `[0, 262144, 1]` a list of ranks. So each
limit is checked on the short form, before anything is expanded.
"""

import threading

from train_exporter.model.snapshot import Snapshot

MOST_RANKS = 262_144  # in a job
MOST_MEMBERS = 4_000_000  # of all of a job's process groups together

# For one document: an incident file, or a node's answer.
MOST_BYTES = 32 << 20  # leaves room for an incident file that someone has indented
MOST_VALUES = 2_000_000
MOST_OBJECTS = 300_000
MOST_LISTED_RANKS = 16_384
LONGEST_TEXT = 200_000  # characters; no text on a board is that long

# Each node that is asked may send this share of a document. What nodes send beyond that comes out of one reserve.
NODE_SHARE = 1 / 16
RESERVE_DOCUMENTS = 4

# The diagnosis compares a rank's groups, peers and open ops with one another. A board holds at most half this many.
MOST_PER_RANK = 128
MOST_RANGES = 256  # of one group's members; more do not fit on a board

LONGEST_NAME = 200  # characters of a job's name, or of a table's cell, that are shown


def shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}..."


def json_size(data: bytes) -> tuple[float, str]:
    """The largest share of a limit that this JSON takes, and words for that limit. Punctuation in text counts too."""
    objects = data.count(b"{")
    return max(
        (len(data) / MOST_BYTES, f"is larger than {MOST_BYTES >> 20} MiB"),
        ((data.count(b",") + data.count(b"[") + objects) / MOST_VALUES, f"has more than {MOST_VALUES:,} values"),
        (objects / MOST_OBJECTS, f"has more than {MOST_OBJECTS:,} objects"),
    )


def group_members(snapshot: Snapshot) -> int:
    """How many members the diagnosis may go through: each group's once, and again for each receive from any rank."""
    sizes, again = {}, 0
    for rank in snapshot.ranks:
        from_any = [op for op in rank.pending if op.peer is None and op.op in ("send", "recv")]
        for group in rank.groups:
            size = sizes[group.name, group.members] = sum(len(range(*run)) for run in group.members)
            again += size * sum(op.group == group.name and (op.blocking or group.runs_ahead) for op in from_any)
    return sum(sizes.values()) + again


class SharedRoom:
    """Keeps many nodes from each sending a whole document's worth. Sizes are shares of the limits on one document."""

    def __init__(self) -> None:
        self._reserve = float(RESERVE_DOCUMENTS)
        self._lock = threading.Lock()

    @property
    def largest(self) -> float:
        """The size of the largest answer that still fits."""
        return min(NODE_SHARE + self._reserve, 1.0)

    def grow(self, size: float, before: float = 0.0) -> bool:
        """Books an answer's growth, and says whether it fits. A refused answer took time to read, so it counts too."""
        with self._lock:
            needed = max(size - max(before, NODE_SHARE), 0.0)
            fits, self._reserve = needed <= self._reserve, max(self._reserve - min(needed, 1.0), 0.0)
        return fits
