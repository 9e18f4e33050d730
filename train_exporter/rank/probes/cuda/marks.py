"""Queues marks on a CUDA stream. See `board/marks.py` for what they are."""

from itertools import count

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.layout import LAST_MARK, MARK_RECORD, MARK_RECORDS_OFFSET, MARKS
from train_exporter.board.marks import is_reached
from train_exporter.rank.probes.cuda.runtime import Runtime

_RECORD_SIZE = MARK_RECORD.size


class Marks:
    def __init__(self, runtime: Runtime, board: Board) -> None:
        self._runtime, self._slots, self._memory = runtime, board.slots, board.memory
        self._page = memoryview(board.memory)[layout.MARKS_OFFSET :]
        self.host_address = board.map_marks_for_good()
        self._address = runtime.share(self.host_address, layout.MARKS_SIZE)
        self._numbers = count(MARKS)

    def add(
        self, stream: int, now: float, kind: int = -1, slot: int = -1, position: int = 0, peer: int = -1, size: int = 0
    ) -> int:
        """Returns the mark's number. The further arguments describe the op that is about to follow it, if any."""
        mark = next(self._numbers)
        index = mark % MARKS
        offset = MARK_RECORDS_OFFSET + index * _RECORD_SIZE
        MARK_RECORD.pack_into(self._memory, offset, now, kind, slot, position, peer, size)
        self._slots[LAST_MARK] = mark
        if code := self._runtime.memset(self._address + index, mark // MARKS % 256, 1, stream):
            self._runtime.check("cudaMemsetAsync", code)
        return mark

    def is_reached(self, mark: int) -> bool:
        return is_reached(self._page, mark)

    def ping(self, stream: int, now: float) -> None:
        """Queues a special mark that shows whether the stream is busy. Reaching it never counts as progress."""
        last = self._slots[layout.PING]
        if self._page[MARKS] == last:
            self._slots[layout.PING_AT] = now
            self._slots[layout.PING] = value = int(last + 1) % 256
            self._runtime.check("cudaMemsetAsync", self._runtime.memset(self._address + MARKS, value, 1, stream))

    def withdraw(self) -> None:
        """Tells the watcher to ignore all marks, since one that could not be queued would look like a stuck GPU."""
        self._slots[LAST_MARK] = self._slots[layout.PING_AT] = 0
