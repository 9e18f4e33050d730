"""Writes to a terminal safely: the user's text never acts as an escape sequence, and a full pipe never blocks."""

import os
import select
from contextlib import suppress

from train_exporter.system.descriptors import has_stderr


def printable(text: str) -> str:
    """The text as one line, in which control and direction-changing characters show as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def warn(text: str) -> None:
    """Writes one line to the job's stderr. The line is dropped if stderr is full, broken or closed."""
    with suppress(OSError, ValueError):
        if has_stderr():
            poller = select.poll()
            poller.register(2, select.POLLOUT)
            if poller.poll(0) == [(2, select.POLLOUT)]:
                os.write(2, f"train-exporter: {printable(text)[:900]}\n".encode(errors="replace"))
