"""Keeps the job's signal handlers acting as they would without us, and notes when the job is told to stop.

Python runs a handler in whatever Python code comes next, which may be ours. That has two hazards. Our hooks are the
only Python inside DDP's reducer, and an exception there leaves a reduction half done, so the handler is deferred to
the end of the backward pass. Elsewhere, our error handling would swallow the handler's exception.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any

from train_exporter.board.layout import SIGNALLED_AT
from train_exporter.rank.patching import Patches
from train_exporter.rank.recorder import Recorder

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CALLED_FROM_CPP = (f"{__package__}.probes.collectives.hooks", f"{__package__}.probes.collectives.kernels")


@dataclass(eq=False)
class _Relay:
    """Is installed in place of one of the job's handlers."""

    handler: Callable[[int, FrameType | None], Any]
    current_recorder: Callable[[], Recorder | None]

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if (recorder := self.current_recorder()) is not None:
            if number in _STOPPING:
                recorder.slots[SIGNALLED_AT] = monotonic()
            in_backward = recorder.in_backward and recorder.training_thread == threading.get_ident()
            if in_backward and frame is not None and _is_called_from_cpp(frame):
                recorder.deferred_handlers.append(partial(self, number, frame))
                return None
        return self.handler(number, frame)


def _is_called_from_cpp(innermost: FrameType) -> bool:
    return any(frame.f_globals.get("__name__") in _CALLED_FROM_CPP for frame, _ in walk_stack(innermost))


def raised_by_handler(error: BaseException) -> bool:
    return any(frame.f_code is _Relay.__call__.__code__ for frame, _ in walk_tb(error.__traceback__))


def relay_signals(patches: Patches, current_recorder: Callable[[], Recorder | None]) -> None:
    # The `signal` module looks these up at each call, so patching them covers `from signal import signal` too.
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def plain(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Relay) else handler

    def relayed(handler: Any) -> Any:
        return _Relay(handler, current_recorder) if callable(handler) else handler

    def convert_installed(convert: Callable[[Any], Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if (handler := convert(get_handler(number))) is not get_handler(number):
                    set_handler(number, handler)

    patches.replace(_signal, "signal", lambda number, handler: plain(set_handler(number, relayed(handler))))
    patches.replace(_signal, "getsignal", lambda number: plain(get_handler(number)))
    convert_installed(lambda handler: relayed(plain(handler)))
    patches.on_undo(lambda: convert_installed(plain))
