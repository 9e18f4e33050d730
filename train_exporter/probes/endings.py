"""Records how a rank's own code ends: by returning, by an exception, or by going idle at an interactive prompt."""

from __future__ import annotations

import os
import sys
import threading
import time
from functools import cache
from time import monotonic
from traceback import walk_tb
from types import FrameType
from typing import TYPE_CHECKING, Any

from train_exporter.board import layout
from train_exporter.board.vocabulary import FINISHING
from train_exporter.probes.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.probes.exporter import Exporter

_MOST_FRAMES = 64
# Gloo raises plain RuntimeErrors, so only their text tells a lost peer from the rank's own mistake.
_PEER_ERROR_TEXTS = (
    "connection closed by peer",
    "connection reset by peer",
    "gloo/transport",
    "timed out waiting",
    "failed to pass monitoredbarrier",
    "remote process exited",
    "ncclremoteerror",
    "collective operation timeout",
    "nccl communicator was aborted",
)
_PEER_ERROR_TYPES = ("DistNetworkError", "DistStoreError")


def process_start() -> float:
    """When this process began, on the monotonic clock."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return monotonic()
    return monotonic() - max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


def in_child_process() -> bool:
    return sys.modules["multiprocessing.process"].parent_process() is not None


def install(exporter: Exporter, recorder: Recorder) -> None:
    interactive = _watch_prompt(exporter, recorder)
    previous_hook = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        # Before the traceback is printed, which may block.
        if exporter.recorder is recorder and not hasattr(sys, "ps1") and not interactive:
            with exporter.guard("lifecycle"):
                record_exception(recorder, error)
        previous_hook(kind, error, traceback)

    exporter.patches.replace(sys, "excepthook", excepthook)
    _call_when_main_thread_ends()
    _watching.append(exporter)
    exporter.patches.on_undo(_watching.clear)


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
        at_prompt = hasattr(sys, "ps1")
        _watching[-1].returned(None if at_prompt else getattr(sys, "last_value", None))


def _watch_prompt(exporter: Exporter, recorder: Recorder) -> bool:
    """A notebook or REPL that waits for its user is not stalled. True in a notebook."""

    def set_idle(idle: bool) -> None:
        if recorder.slots[layout.IDLE] != idle:
            recorder.slots[layout.PROGRESS_AT] = recorder.slots[layout.STEP_AT] = recorder.step_began = monotonic()
            recorder.slots[layout.IDLE] = idle

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        for event, idle in (("pre_run_cell", False), ("post_run_cell", True)):

            def callback(*_: object, idle: bool = idle) -> None:
                set_idle(idle)

            shell.events.register(event, callback)
            exporter.patches.on_undo(lambda event=event, callback=callback: shell.events.unregister(event, callback))  # type: ignore[misc]
    elif sys.flags.interactive or hasattr(sys, "ps1"):

        def poll_prompt(now: float) -> None:
            stack = describe_stack(sys._current_frames().get(recorder.thread), most=1000)
            set_idle(not any(function == "<module>" and file.startswith("<") for function, file, _ in stack))

        recorder.tasks.append(("lifecycle", poll_prompt))
    return shell is not None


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


def record_exception(recorder: Recorder, error: BaseException, caught: bool = False) -> None:
    """Keeps its type, text and frames, and never its variables. A `caught` one may yet be survived."""
    if isinstance(error, SystemExit):
        # torch.multiprocessing turns a rank's exception into exit status 1.
        if error.code in (0, None) or error.__context__ is None:
            return
        error = error.__context__
    if recorder.failed_with[0] != id(error):
        recorder.failed_with = id(error), monotonic()
    frames = [_describe_frame(frame, line) for frame, line in walk_tb(error.__traceback__)][::-1][:_MOST_FRAMES]
    try:
        message = str(error)
    except Exception:
        message = ""
    failure = {
        "at": recorder.failed_with[1],
        "caught": caught,
        "type": type(error).__name__[:100],
        "message": message if len(message) <= 1500 else f"{message[:500]} ... {message[-1000:]}",
        "frames": frames,
        "from_peer": _is_from_peer(error),
        "interrupted": isinstance(error, KeyboardInterrupt),
    }
    while not recorder.board.write(layout.FAILURE, failure):
        failure["frames"] = frames = frames[: len(frames) // 2]


def _is_from_peer(error: BaseException | None) -> bool:
    for _ in range(8):  # frameworks wrap errors, and a chain may loop
        if error is None:
            break
        if type(error).__name__ in _PEER_ERROR_TYPES:
            return True
        if isinstance(error, RuntimeError) and error.args and isinstance(text := error.args[0], str):
            # A loader worker's own network error comes back with its traceback in the text.
            own = "DataLoader worker" in text
            if not own and any(mark in text.lower() for mark in _PEER_ERROR_TEXTS):
                return True
        error = error.__cause__
    return False


def _describe_frame(frame: FrameType, line: int | None) -> tuple[str, str, int]:
    return frame.f_code.co_name[:100], frame.f_code.co_filename[-300:], line or 0


def describe_stack(frame: FrameType | None, most: int = _MOST_FRAMES) -> list[tuple[str, str, int]]:
    frames: list[tuple[str, str, int]] = []
    while frame is not None and len(frames) < most:
        frames.append(_describe_frame(frame, frame.f_lineno))
        frame = frame.f_back
    return frames
