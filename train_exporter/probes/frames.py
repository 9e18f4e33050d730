"""Stacks as function, file and line, and never a variable."""

from __future__ import annotations

import gc
import sys
from types import FrameType

MOST_FRAMES = 64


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
