"""Puts a deadline on calls that may never return, such as a read from a dead mount or from a stuck process."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from train_exporter.system.threads import UnlistedThread

T = TypeVar("T")

_abandoned: dict[Hashable, UnlistedThread] = {}


def within(seconds: float, subject: Hashable, call: Callable[[], T]) -> T:
    """Runs `call` on a daemon thread, and returns or raises what it does. After `seconds` it raises TimeoutError.

    While such a call is still stuck, later ones with the same `subject` time out at once, so threads do not pile up.
    """
    for key, earlier in list(_abandoned.items()):
        if not earlier.is_alive():
            _abandoned.pop(key, None)
    if subject in _abandoned:
        raise TimeoutError
    outcomes: list[T | Exception] = []

    def run() -> None:
        try:
            outcomes.append(call())
        except Exception as error:
            outcomes.append(error)

    thread = UnlistedThread(run)
    thread.join(seconds)
    if not outcomes:
        _abandoned[subject] = thread
        raise TimeoutError
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]
