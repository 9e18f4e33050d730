"""Stacks as function, file and line, and never a variable."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

MOST_FRAMES = 64
_MOST_ISSUER_DEPTH = 24
_TORCH, _LIBRARY, _SCRIPT = range(3)

Issuer = Sequence[tuple[CodeType, int]]  # with the offset of the running instruction


def describe_frame(frame: FrameType, line: int | None) -> tuple[str, str, int]:
    return frame.f_code.co_name[:100], frame.f_code.co_filename[-300:], line or 0


def current_frames() -> dict[int, FrameType]:
    """A collection inside `sys._current_frames` can deadlock Python 3.11 (cpython issue 106883)."""
    collecting = gc.isenabled() and sys.version_info[:2] == (3, 11)
    if collecting:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def describe_stack(frame: FrameType | None, most: int = MOST_FRAMES) -> list[tuple[str, str, int]]:
    frames: list[tuple[str, str, int]] = []
    while frame is not None and len(frames) < most:
        frames.append(describe_frame(frame, frame.f_lineno))
        frame = frame.f_back
    return frames


class IssuerFinder:
    """Finds the line that issued an op. On a GPU the thread has long moved on when the op turns out to be stuck."""

    def __init__(self, torch: Any) -> None:
        self._own = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep
        self._libraries = (
            os.path.dirname(os.path.dirname(torch.__file__)) + os.sep,
            os.path.dirname(os.__file__) + os.sep,
        )
        self._origins: dict[str, int] = {}

    def find(self, depth: int) -> Issuer:
        """The first frame outside torch, and if that is a library's, the script's own. No frame object is kept."""
        frame: FrameType | None = sys._getframe(depth)
        found: Issuer = ()
        origins = self._origins
        for _ in range(_MOST_ISSUER_DEPTH):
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
        origin = _TORCH if file.startswith(self._own) else _LIBRARY if file.startswith(self._libraries) else _SCRIPT
        if len(self._origins) < 4096:
            self._origins[file] = origin
        return origin


def describe_issuer(issuer: Issuer) -> list[tuple[str, str, int]]:
    def line(code: CodeType, offset: int) -> int:
        return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)

    return [(code.co_name[:100], code.co_filename[-300:], line(code, offset)) for code, offset in issuer]


def is_in_distributed_api(frame: FrameType | None) -> bool:
    """Whether the frame is that of `dist.all_reduce` or one of its kin."""
    return frame is not None and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"


def is_still_calling(issuer: Issuer, frame: FrameType | None) -> bool:
    """Whether the stack that ends in `frame` is inside the call that issued an op."""
    while frame is not None:
        if (frame.f_code, frame.f_lasti) == issuer[0]:
            return True
        frame = frame.f_back
    return False
