"""Marks: bytes of the board that the GPU itself writes, in stream order, to show how far it has come.

A rank numbers its marks from `MARKS` up. Mark n is the byte `n % MARKS` of the marks' page, and its value is its lap
of that ring. The watcher reads the page with no CUDA call, so it sees the GPU move even while the rank holds the GIL.
"""

from typing import Any

from train_exporter.board.layout import MARKS


def is_reached(page: Any, mark: int) -> bool:
    """Whether the GPU has written the mark. One that a later lap has overwritten was reached too."""
    return bool(page[mark % MARKS] != (mark // MARKS - 1) % 256)


def unreached(page: bytes, last: int) -> list[int]:
    """The marks up to number `last` that the GPU has yet to write, oldest first."""
    lap, end = divmod(last, MARKS)
    found = []
    for lap_of_part, start, stop in ((lap - 1, end + 1, MARKS), (lap, 0, end + 1)):
        stale = (lap_of_part - 1) % 256  # what the lap before left in these bytes
        while lap_of_part and (start := page.find(stale, start, stop) + 1):
            found.append(lap_of_part * MARKS + start - 1)
    return found
