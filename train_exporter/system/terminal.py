"""Writing to a terminal safely: users' text never acts as a command, and a full pipe never blocks."""

import os
import select

from train_exporter.system.descriptors import has_stderr


def printable(text: str) -> str:
    """One line in which control and direction-changing characters show as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def warn(text: str) -> None:
    """One line on stderr from inside a job, dropped if stderr is full, broken or closed."""
    try:
        if has_stderr():
            poller = select.poll()
            poller.register(2, select.POLLOUT)
            if poller.poll(0) == [(2, select.POLLOUT)]:
                os.write(2, f"train-exporter: {printable(text)[:900]}\n".encode(errors="replace"))
    except (OSError, ValueError):
        pass
