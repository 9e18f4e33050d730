"""A job may close its stdin, stdout or stderr, and the next file that anyone opens then takes that number."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def has_stderr() -> bool:
    """Python opens files close-on-exec, while a stderr is inheritable, also once redirected with `dup2`."""
    try:
        return sys.__stderr__ is not None and not sys.__stderr__.closed and os.get_inheritable(2)
    except (OSError, ValueError):
        return False


@contextmanager
def above_stdio() -> Iterator[None]:
    """What is opened inside gets a number above 2, so that nothing the job prints can land in it."""
    with ExitStack() as placeholders:
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            placeholders.callback(os.close, fd)
        os.close(fd)
        yield
