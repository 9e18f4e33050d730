"""Keeps the rank's last few finished saves, and their folder, on the board. `checkpoints.py` sees the calls."""

import math
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

from train_exporter.board import layout
from train_exporter.rank.recorder import Recorder

_MOST_KEPT = 4
_LOSS = layout.slot_of("loss")


class _Saves:
    def __init__(self) -> None:
        self.finished: list[tuple[int, float]] = []  # the step at which each began, and the time at which it ended
        # It is held weakly, so that a save which a signal handler has cut short does not hide all later ones.
        self.latest: Callable[[], Save | None] = lambda: None


class Save:
    def __init__(self, recorder: Recorder, saves: _Saves) -> None:
        self._recorder, self._saves, self._step = recorder, saves, int(recorder.slots[layout.STEPS])
        self.is_over: Callable[[], bool] = lambda: False

    @classmethod
    def begin(cls, recorder: Recorder, target: object) -> "Save | None":
        """None if nothing is written, or if this is a part of a save that is running, perhaps on another thread."""
        saves = recorder.parts.setdefault(_Saves, _Saves())
        if target is None or ((latest := saves.latest()) and not latest.is_over()):
            return None
        # The folder is published now, since a save that fails for lack of room is when it matters most.
        if (folder := _folder_of(target)) is not None:
            recorder.board.write(layout.CHECKPOINT_FOLDER, folder)
        save = cls(recorder, saves)
        saves.latest = weakref.ref(save)
        return save

    def returned(self, succeeded: bool, result: object) -> None:
        """An asynchronous save returns a future, or a record that holds one, and has ended only when that has."""
        future = getattr(result, "upload_completion", result)
        if isinstance(future, Future):
            self.is_over = future.done
            future.add_done_callback(lambda done: self._end(not done.cancelled() and done.exception() is None))
        else:
            self._end(succeeded)

    def _end(self, succeeded: bool) -> None:
        saves, self.is_over = self._saves, lambda: True
        if succeeded:
            # The files that are written in one step are one checkpoint.
            kept = [each for each in saves.finished if each[0] != self._step]
            if len(kept) >= _MOST_KEPT:  # Once the loss is not finite, it is the older ones that are worth having.
                del kept[0 if math.isfinite(self._recorder.slots[_LOSS]) else -1]
            saves.finished = [*kept, (self._step, monotonic())]
            self._recorder.board.write(layout.CHECKPOINTS, saves.finished)


def _folder_of(target: Any) -> str | None:
    """The folder that holds a path or an open file. None for a URL, and for a stream that has no path."""
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
        return None
    return os.path.dirname(os.path.abspath(os.fsdecode(path)))
