"""Guards against a job that has closed stdin, stdout or stderr, whose number the next opened file then takes."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def has_stderr() -> bool:
    """Whether descriptor 2 is still a stderr, which is inheritable. A file that Python opened in its place is not."""
    try:
        return sys.__stderr__ is not None and not sys.__stderr__.closed and os.get_inheritable(2)
    except (OSError, ValueError):
        return False


@contextmanager
def above_stdio() -> Iterator[None]:
    """Files opened in this context get descriptors above 2, so that the job's output cannot land in them."""
    with ExitStack() as placeholders:
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            placeholders.callback(os.close, fd)
        os.close(fd)
        yield
