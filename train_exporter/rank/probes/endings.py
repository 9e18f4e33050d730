"""Records how a rank's own code ends: by returning, by an exception or by sys.exit."""

from __future__ import annotations

import sys
import threading
from functools import cache, wraps
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board import layout
from train_exporter.model.vocabulary import FINISHING
from train_exporter.rank.frames import describe_stack
from train_exporter.rank.probes import prompt
from train_exporter.rank.probes.failures import publish_failure, record_exception
from train_exporter.rank.recorder import Recorder
from train_exporter.system import procfs

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter


def process_start() -> float:
    """When this process began, on the monotonic clock."""
    return monotonic() - procfs.own_age_seconds()


def in_child_process() -> bool:
    return sys.modules["multiprocessing.process"].parent_process() is not None


def install(exporter: Exporter, recorder: Recorder) -> None:
    interactive = prompt.install(exporter, recorder)
    previous_hook = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        # Before the traceback is printed, which may block.
        if exporter.recorder is recorder and not hasattr(sys, "ps1") and not interactive:
            with exporter.guard("lifecycle"):
                record_exception(recorder, error)
        previous_hook(kind, error, traceback)

    exporter.patches.replace(sys, "excepthook", excepthook)
    _watch_other_ways_out(exporter, recorder)
    _call_when_main_thread_ends()
    _watching.append(exporter)
    exporter.patches.on_undo(_watching.clear)


def _watch_other_ways_out(exporter: Exporter, recorder: Recorder) -> None:
    previous_hook, previous_exit = threading.excepthook, sys.exit

    def on_training_thread() -> bool:
        return exporter.recorder is recorder and threading.get_ident() == recorder.thread

    def excepthook(raised: Any) -> None:
        if on_training_thread() and raised.exc_value is not None:
            with exporter.guard("lifecycle"):
                record_exception(recorder, raised.exc_value)
        previous_hook(raised)

    @wraps(previous_exit)
    def exit(status: Any = None, /) -> Any:  # nothing else hears where, or for which exception, it was called
        if status is not None and status != 0 and on_training_thread():
            with exporter.guard("lifecycle"):
                if (error := sys.exc_info()[1]) is not None:
                    record_exception(recorder, error, caught=True)
                elif not recorder.failed_with[0]:
                    publish_failure(recorder, SystemExit(status), describe_stack(sys._getframe(1)), caught=True)
        previous_exit(status)

    exporter.patches.replace(threading, "excepthook", excepthook)
    exporter.patches.replace(sys, "exit", exit)


_watching: list[Exporter] = []


@cache  # such a call cannot be taken back, so it is made once
def _call_when_main_thread_ends() -> None:
    # Unlike atexit, this runs before Python waits for non-daemon threads, which may never end.
    threading._register_atexit(_main_thread_ended)  # type: ignore[attr-defined]


def _main_thread_ended() -> None:
    if not _watching or (recorder := _watching[-1].recorder) is None:
        return
    trainer = next((thread for thread in threading.enumerate() if thread.ident == recorder.thread), None)
    if trainer is None or trainer.daemon or trainer is threading.current_thread():
        at_prompt = hasattr(sys, "ps1") or "IPython" in sys.modules  # these keep errors that the user has moved past
        _watching[-1].returned(None if at_prompt else getattr(sys, "last_value", None))


def record(recorder: Recorder, error: BaseException | None) -> None:
    if recorder.slots[layout.RETURNED_AT]:
        return
    if error is not None:
        record_exception(recorder, error)
    now = monotonic()
    if error is None:
        recorder.slots[layout.PROGRESS_AT] = now
    recorder.slots[layout.RETURNED_AT] = now
    recorder.set_base(FINISHING, now)
