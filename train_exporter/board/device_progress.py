"""How far a rank's GPU has come, read from the marks that it writes to the board. See `board/marks.py`."""

from __future__ import annotations

from typing import NamedTuple

from train_exporter.board import layout
from train_exporter.board.layout import MARKS
from train_exporter.board.marks import unreached
from train_exporter.board.reader import BoardReader

_BUSY_SECONDS = 1.0  # a stream that takes longer to reach a mark has work in front of it
_MOST_OPS_BEHIND, _MOST_OPS_AHEAD = 4, 8


class MarkedOp(NamedTuple):
    since: float
    kind: int
    slot: int
    position: int
    peer: int
    size: int
    mark: int


class DeviceProgress:
    def __init__(self, board: BoardReader) -> None:
        self._board = board
        self._page = board.marks()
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
        last = int(self._board.slots[layout.LAST_MARK])  # before the page, so that a later mark is not looked for
        return unreached(self._board.marks(), last) if last else []

    def is_stuck(self, for_seconds: float, now: float) -> bool:
        """It has work in front of a mark, and has passed no mark for this long."""
        if now - self._alive_at < for_seconds - _BUSY_SECONDS:
            return False
        slots, queued = self._board.slots, self.queued()
        since = self._board.mark_record(queued[0])[0] if queued else 0.0
        if not since and self._board.marks()[MARKS] != slots[layout.PING]:
            since = slots[layout.PING_AT]
        return 0 < since < now - _BUSY_SECONDS

    def queued_ops(self, queued: list[int]) -> list[MarkedOp]:
        return [op for mark in queued if (op := self._op(mark)).kind >= 0]

    def ops_at_front(self, queued: list[int]) -> list[MarkedOp]:
        """The last few ops that the GPU has reached, and the first few that it has not."""
        front = queued[0] if queued else int(self._board.slots[layout.LAST_MARK]) + 1
        behind = self.queued_ops(list(range(max(front - _MOST_OPS_BEHIND, MARKS), front)))
        return behind + self.queued_ops(queued)[:_MOST_OPS_AHEAD]

    def _op(self, mark: int) -> MarkedOp:
        since, *numbers = self._board.mark_record(mark)
        return MarkedOp._make((since, *map(int, numbers), mark))
