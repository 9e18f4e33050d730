"""Brings the exception that ended a rank's forked child, or one of its side threads, to the rank's board.

The rank often waits for ever for such a child's next message. The child has no board, so it writes to a page of memory
that it has inherited, and the rank's housekeeping thread passes that on.
"""

import json
import mmap
import os
from time import monotonic

from train_exporter.board import layout
from train_exporter.rank.context import Context
from train_exporter.rank.probes.failures import describe_failure, frames_of
from train_exporter.rank.recorder import Recorder

_MOST_FRAMES = 12


def install(context: Context, recorder: Recorder) -> None:
    context.child_failure_page = page = mmap.mmap(-1, layout.CHILD_FAILURE.capacity)

    def pass_on(now: float) -> None:
        if page[0]:
            text, page[0] = page[:].partition(b"\0")[0], 0
            try:
                recorder.board.write(layout.CHILD_FAILURE, json.loads(text))
            except ValueError:  # two children wrote at once
                return

    recorder.tasks.append(("lifecycle", pass_on))


def report(context: Context, error: BaseException | None) -> None:
    """Runs in the child or on the thread, whose target has ended with this exception or none."""
    if (page := context.child_failure_page) is not None and isinstance(error, Exception):
        failure = describe_failure(error, frames_of(error)[:_MOST_FRAMES], monotonic())
        failure |= {"pid": os.getpid(), "is_thread": context.recorder is not None}
        if len(text := json.dumps(failure).encode() + b"\0") <= len(page):
            page[1 : len(text)] = text[1:]
            page[0] = text[0]  # written last, since it tells the rank that the rest is there
