"""Reads Python stacks inside the rank. It takes function, file and line, and never a variable."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

from train_exporter.rank.torch_compat import C10D

MOST_FRAMES = 64
_MOST_DEPTH = 24
_TORCH_OR_US, _LIBRARY, _SCRIPT = range(3)

Found = TypeVar("Found")
CallSite = Sequence[tuple[CodeType, int]]  # innermost first, with bytecode offsets, which are cheaper than lines


def describe_frame(frame: FrameType, line: int | None) -> tuple[str, str, int]:
    return frame.f_code.co_name[:100], frame.f_code.co_filename[-300:], line or 0


def current_frames() -> dict[int, FrameType]:
    return _of_all_threads(sys._current_frames)


def handled_exception(thread: int) -> BaseException | None:
    """The exception whose `except` or `finally` block the thread is in."""
    found: Any = _of_all_threads(sys._current_exceptions).get(thread)
    return found[1] if isinstance(found, tuple) else found  # type: ignore[no-any-return]  # a tuple before Python 3.12


def _of_all_threads(read: Callable[[], Found]) -> Found:
    """Garbage collection in here can deadlock Python 3.11: https://github.com/python/cpython/issues/106883"""
    collecting = gc.isenabled() and sys.version_info[:2] == (3, 11)
    if collecting:
        gc.disable()
    try:
        return read()
    finally:
        if collecting:
            gc.enable()


def describe_stack(frame: FrameType | None, most: int = MOST_FRAMES) -> list[tuple[str, str, int]]:
    frames: list[tuple[str, str, int]] = []
    while frame is not None and len(frames) < most:
        frames.append(describe_frame(frame, frame.f_lineno))
        frame = frame.f_back
    return frames


class CallSiteFinder:
    """Finds the line that issued an op. On a GPU the thread has long moved on when the op turns out to be stuck."""

    def __init__(self, torch: Any) -> None:
        self._own = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep
        self._libraries = (
            os.path.dirname(os.path.dirname(torch.__file__)) + os.sep,
            os.path.dirname(os.__file__) + os.sep,
        )
        self._origins: dict[str, int] = {}

    def find(self, depth: int) -> CallSite:
        """Returns the first frame outside torch, and the script's too if that is a library's."""
        frame: FrameType | None = sys._getframe(depth)
        found: CallSite = ()
        origins = self._origins
        for _ in range(_MOST_DEPTH):
            if frame is None:
                break
            code = frame.f_code
            if (origin := origins.get(code.co_filename)) is None:
                origin = self._classify(code.co_filename)
            if origin == _SCRIPT:
                return (*found, (code, frame.f_lasti))
            if origin == _LIBRARY and not found:
                found = ((code, frame.f_lasti),)
            frame = frame.f_back
        return found

    def _classify(self, file: str) -> int:
        origin = _LIBRARY if file.startswith(self._libraries) else _SCRIPT
        if file.startswith(self._own):
            origin = _TORCH_OR_US
        if len(self._origins) < 4096:
            self._origins[file] = origin
        return origin


def describe_call_site(call_site: CallSite) -> list[tuple[str, str, int]]:
    def line(code: CodeType, offset: int) -> int:
        return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)

    return [(code.co_name[:100], code.co_filename[-300:], line(code, offset)) for code, offset in call_site]


def is_in_distributed_api(frame: FrameType | None) -> bool:
    """Whether the frame is that of one of torch.distributed's functions, such as `all_reduce`."""
    return frame is not None and frame.f_globals.get("__name__") == C10D


def is_still_calling(call_site: CallSite, frame: FrameType | None) -> bool:
    """Whether the stack that ends in `frame` is inside the call that issued an op."""
    while frame is not None:
        if (frame.f_code, frame.f_lasti) == call_site[0]:
            return True
        frame = frame.f_back
    return False
