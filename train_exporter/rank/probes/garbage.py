"""Time in Python's garbage collector, a common reason for one rank to lag."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import GC_SECONDS
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter


def _frameless_callback(stamps: deque[float]) -> Any:
    """Appends the time, and runs no Python to do it.

    The collector discards a callback's exceptions, so a signal handler that ran inside one would be lost, and Ctrl-C
    with it. The collector calls `callback("start" or "stop", info)`; this sets that attribute, whose setter is `next`.
    """
    clock = type("Clock", (map,), dict.fromkeys(("start", "stop"), property(None, next)))
    return partial(setattr, clock(stamps.append, iter(monotonic, None)))


def install(exporter: Exporter, recorder: Recorder) -> None:
    stamps: deque[float] = deque()
    callback = _frameless_callback(stamps)

    def add_up(now: float) -> None:
        for _ in range(len(stamps) // 2):
            recorder.slots[GC_SECONDS] -= stamps.popleft() - stamps.popleft()

    def remove() -> None:
        gc.callbacks[:] = [other for other in gc.callbacks if other is not callback]

    gc.callbacks.append(callback)
    recorder.tasks.append(("lifecycle", add_up))
    recorder.on_end.append(remove)
