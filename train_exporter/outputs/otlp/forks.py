"""Under serve=rank, our threads import OpenTelemetry while the rank may be forking its loader workers.

A child inherits each module that was being imported, half made and locked by a thread that the fork did not copy. A
dataset that then imports `requests` would wait for ever.
"""

import importlib
import os
import sys
import time
from contextlib import suppress
from typing import Any

importing: set[int] = set()  # each of our threads keeps its own id here while it imports
_PATIENCE_SECONDS = 2.0  # the longest that forks are held up, all together


def guard_forks() -> None:
    deadline: float | None = None

    def wait() -> None:
        nonlocal deadline
        while importing and time.monotonic() < (deadline := deadline or time.monotonic() + _PATIENCE_SECONDS):
            time.sleep(0.01)

    os.register_at_fork(before=wait, after_in_child=_forget_unfinished_imports)


def _forget_unfinished_imports() -> None:
    with suppress(Exception):  # the locks are private to CPython, so a release may change them
        locks: dict[str, Any] = vars(importlib)["_bootstrap"]._module_locks
        for name in [name for name, lock in list(locks.items()) if getattr(lock(), "owner", None) in importing]:
            del locks[name]
            for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{name}.")]:
                del sys.modules[loaded]
    importing.clear()
