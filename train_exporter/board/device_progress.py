"""How far a rank's GPU has come, read from the marks that it writes to the board. See `board/marks.py`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from train_exporter.board import layout
from train_exporter.board.layout import MARKS
from train_exporter.board.marks import unreached
from train_exporter.board.reader import BoardReader

_BUSY_SECONDS = 1.0  # a stream that takes longer to reach a mark has work in front of it
_MOST_OPS_BEHIND, _MOST_OPS_AHEAD = 4, 8


class StoredOp(NamedTuple):
    """An op as the board holds it. `slot` is its group's, and `peer` is -1 for a collective."""

    since: float
    kind: int
    slot: int
    position: int
    peer: int
    size: int
    mark: int

    @classmethod
    def of(cls, since: float, *numbers: float) -> StoredOp:
        return cls(since, *map(int, numbers))


class DeviceProgress:
    def __init__(self, board: BoardReader) -> None:
        self._board, self._page = board, board.marks()
        self.moved_at = 0.0  # when the GPU was last seen to have passed one of the loop's marks
        self._alive_at = 0.0  # the same for any mark, a ping included

    def observe(self, now: float) -> None:
        before, self._page = self._page, self._board.marks()
        if before != self._page:
            self._alive_at = now
            if before[:MARKS] != self._page[:MARKS]:
                self.moved_at = now

    def queued(self) -> list[int]:
        """The marks that the GPU has yet to reach, oldest first."""
        last = int(self._board.last_mark)  # read before the page, which must not be older than this number
        return unreached(self._board.marks(), last) if last else []

    def is_stuck(self, for_seconds: float, now: float) -> bool:
        """Whether the GPU has work in front of a mark, and has passed no mark for this long."""
        if now - self._alive_at < for_seconds - _BUSY_SECONDS:
            return False
        slots, queued = self._board.slots, self.queued()
        since = self._board.mark_record(queued[0])[0] if queued else 0.0
        if not since and self._board.marks()[MARKS] != slots[layout.PING]:
            since = slots[layout.PING_AT]
        return 0 < since < now - _BUSY_SECONDS

    def ops_after(self, marks: Iterable[int]) -> list[StoredOp]:
        """The ops that were issued right after these marks. Not every mark has one."""
        ops = (StoredOp.of(*self._board.mark_record(mark), mark) for mark in marks)
        return [op for op in ops if op.kind >= 0]

    def ops_at_front(self, queued: list[int]) -> list[StoredOp]:
        """The last few ops that the GPU has reached, and the first few that it has not."""
        front = queued[0] if queued else int(self._board.last_mark) + 1
        behind = self.ops_after(range(max(front - _MOST_OPS_BEHIND, MARKS), front))
        return behind + self.ops_after(queued)[:_MOST_OPS_AHEAD]
