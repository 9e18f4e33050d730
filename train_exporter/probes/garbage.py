"""Time in Python's garbage collector, a common reason for one rank to lag."""

from __future__ import annotations

import gc
from time import monotonic
from typing import TYPE_CHECKING

from train_exporter.board.layout import GC_SECONDS
from train_exporter.probes.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.probes.exporter import Exporter


def install(exporter: Exporter, recorder: Recorder) -> None:
    slots, began = recorder.slots, monotonic()

    def time_collection(stage: str, info: object) -> None:
        nonlocal began
        if stage == "start":
            began = monotonic()
        else:
            slots[GC_SECONDS] += monotonic() - began

    def remove() -> None:
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback is not time_collection]

    gc.callbacks.append(time_collection)
    exporter.patches.on_undo(remove)
