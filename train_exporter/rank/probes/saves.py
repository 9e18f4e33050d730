"""Keeps the rank's last few finished saves, and their folder, on the board. `checkpoints.py` sees the calls."""

import math
import os
import weakref
from concurrent.futures import Future
from threading import get_ident
from time import monotonic
from typing import Any

from train_exporter.board import layout
from train_exporter.rank.recorder import Recorder

_MOST_KEPT = 4
_LOSS = layout.slot_of("loss")


class _Saves:
    """The files that are written in one step are one checkpoint, which is whole only if all of them are."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._finished: list[tuple[int, float]] = []  # the step at which each began, and the time at which it ended
        # They are held weakly, so that a save which a signal handler has cut short does not hide all later ones.
        self._begun: list[weakref.ref[Save]] = []

    @property
    def running(self) -> list["Save"]:
        return [save for each in self._begun if (save := each()) and not save.is_over]

    def begin(self, save: "Save") -> None:
        self._begun = [weakref.ref(each) for each in (*self.running, save)]
        self._publish()

    def end(self, save: "Save", succeeded: bool) -> None:
        save.is_over = True
        kept = [each for each in self._finished if each[0] != save.step]
        if succeeded:
            if len(kept) >= _MOST_KEPT:  # Once the loss is not finite, it is the older ones that are worth having.
                del kept[0 if math.isfinite(self._recorder.slots[_LOSS]) else -1]
            kept.append((save.step, monotonic()))
        self._finished = sorted(kept)
        self._publish()

    def _publish(self) -> None:
        steps = [save.step for save in self.running]
        self._recorder.slots[layout.RUNNING_SAVES] = len(steps)
        self._recorder.board.write(layout.CHECKPOINTS, [each for each in self._finished if each[0] not in steps])


class Save:
    def __init__(self, saves: _Saves, step: int) -> None:
        self._saves, self.step, self.is_over = saves, step, False
        self.caller: int | None = get_ident()  # the thread that is inside the call, until that returns

    @classmethod
    def begin(cls, recorder: Recorder, target: object) -> "Save | None":
        """None if nothing is written, or if this is a part of a running save, as other threads are taken to write."""
        saves, thread = recorder.parts.setdefault(_Saves, _Saves(recorder)), get_ident()
        if target is None or any(thread == each.caller or thread != recorder.training_thread for each in saves.running):
            return None
        # The folder is published now, since a save that fails for lack of room is when it matters most.
        if (folder := _folder_of(target)) is not None:
            recorder.board.write(layout.CHECKPOINT_FOLDER, folder)
        saves.begin(save := cls(saves, int(recorder.slots[layout.STEPS])))
        return save

    def returned(self, succeeded: bool, result: object) -> None:
        """An asynchronous save returns a future, or a record that holds one, and has ended only when that has."""
        self.caller, future = None, getattr(result, "upload_completion", result)
        if isinstance(future, Future):
            future.add_done_callback(lambda done: self._saves.end(self, not done.cancelled() and not done.exception()))
        else:
            self._saves.end(self, succeeded)


def _folder_of(target: Any) -> str | None:
    """The folder that holds a path or an open file. None for a URL, and for a stream that has no path."""
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
        return None
    return os.path.dirname(os.path.abspath(os.fsdecode(path)))
