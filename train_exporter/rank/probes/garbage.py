"""Time in Python's garbage collector, a common reason for one rank to lag."""

import gc
from collections import deque
from functools import partial
from time import monotonic
from typing import Any

from train_exporter.board.layout import GC_SECONDS
from train_exporter.rank.context import Context
from train_exporter.rank.recorder import Recorder


def _frameless_callback(stamps: deque[float]) -> Any:
    """Returns a callback for the collector that appends the time to `stamps` without running any Python code.

    Signal handlers run inside Python code, and the collector discards a callback's exceptions, so a Python callback
    would now and then swallow Ctrl-C. The collector calls `callback("start" or "stop", info)`. Ours is `setattr` on an
    iterator whose two properties of those names advance it, and each advance appends the time.
    """
    clock = type("Clock", (map,), dict.fromkeys(("start", "stop"), property(None, next)))
    return partial(setattr, clock(stamps.append, iter(monotonic, None)))


def install(context: Context, recorder: Recorder) -> None:
    stamps: deque[float] = deque()
    callback = _frameless_callback(stamps)

    def add_up(now: float) -> None:
        for _ in range(len(stamps) // 2):
            recorder.slots[GC_SECONDS] -= stamps.popleft() - stamps.popleft()

    def remove() -> None:
        gc.callbacks[:] = [other for other in gc.callbacks if other is not callback]

    gc.callbacks.append(callback)
    recorder.tasks.append(("lifecycle", add_up))
    recorder.on_close.append(remove)
    recorder.on_fork.append(remove)
