"""Keeps the job's signal handlers acting as they would without us.

Python runs a handler in whatever Python code comes next, which may be ours. Inside DDP's reducer, where there would
have been none, that leaves a reduction half done, so there the handler is put off until the backward pass has ended.
Elsewhere its exception must pass through our error handling. We also note that the job was told to stop.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from traceback import walk_tb
from types import FrameType
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import SIGNALLED_AT

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CALLED_FROM_CPP = ("train_exporter.rank.probes.collectives.hooks", "train_exporter.rank.probes.collectives.kernels")


class _Relay:
    def __init__(self, exporter: Exporter, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._exporter, self.handler = exporter, handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if (recorder := self._exporter.recorder) is not None:
            if number in _STOPPING:
                recorder.slots[SIGNALLED_AT] = monotonic()
            if recorder.backward_depth and recorder.thread == threading.get_ident() and _is_called_from_cpp(frame):
                recorder.put_off.append(partial(self, number, frame))
                return None
        return self.handler(number, frame)


def _is_called_from_cpp(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_globals.get("__name__") in _CALLED_FROM_CPP:
            return True
        frame = frame.f_back
    return False


def raised_by_handler(error: BaseException) -> bool:
    return any(frame.f_code is _Relay.__call__.__code__ for frame, _ in walk_tb(error.__traceback__))


def install(exporter: Exporter, torch: Any) -> None:
    # The `signal` module calls these at each use, so patching them covers `from signal import signal` too.
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def plain(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Relay) else handler

    def relayed(handler: Any) -> Any:
        return _Relay(exporter, handler) if callable(handler) else handler

    def convert_installed(convert: Callable[[Any], Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if (handler := convert(get_handler(number))) is not get_handler(number):
                    set_handler(number, handler)

    exporter.patches.replace(_signal, "signal", lambda number, handler: plain(set_handler(number, relayed(handler))))
    exporter.patches.replace(_signal, "getsignal", lambda number: plain(get_handler(number)))
    convert_installed(lambda handler: relayed(plain(handler)))
    exporter.patches.on_undo(lambda: convert_installed(plain))
