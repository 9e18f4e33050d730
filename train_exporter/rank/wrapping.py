"""Makes a wrapper of ours pass for the function that it wraps: in its signature, and in tracebacks."""

import os
from collections.abc import Callable
from functools import wraps
from types import FrameType, FunctionType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


def transparent(original: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a wrapper of `original`. It adds a call, so hooks that run in every step do without it."""

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(*args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        return show_signature(call, original)

    return decorate


def show_signature(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    if isinstance(original, FunctionType) and not hasattr(original, "__wrapped__"):
        from inspect import signature

        wrapper.__signature__ = signature(original)  # type: ignore[attr-defined]  # `getfullargspec` reads only this
    return wrapper


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def hide_our_frames(error: BaseException) -> None:
    """Takes our frames out of the traceback of an error that only passes through them, or we would look guilty.

    Follow this with a bare `raise`, which from Python 3.11 does not put the caller's frame back.
    """
    entry, last = error.__traceback__, None
    while entry is not None:
        if not is_ours(entry.tb_frame):
            last = entry
        elif last is None:
            error.__traceback__ = entry.tb_next
        else:
            last.tb_next = entry.tb_next
        entry = entry.tb_next
