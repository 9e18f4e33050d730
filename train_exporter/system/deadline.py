"""Calls that may never return: a read from a dead mount, a wedged process's memory, a hung driver."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")

_abandoned: dict[Hashable, threading.Thread] = {}


def within(seconds: float, subject: Hashable, call: Callable[[], T]) -> T:
    """The call's result or exception, or TimeoutError, in which case it is left behind on a daemon thread.

    While a call left behind is still stuck, others on the same `subject` time out at once, so threads do not pile up.
    """
    for key, earlier in list(_abandoned.items()):
        if not earlier.is_alive():
            _abandoned.pop(key, None)
    if subject in _abandoned:
        raise TimeoutError
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="train-exporter-deadline", daemon=True)
    thread.start()
    thread.join(max(seconds, 0))
    if results:
        return results[0]
    if errors:
        raise errors[0]
    _abandoned[subject] = thread
    raise TimeoutError
