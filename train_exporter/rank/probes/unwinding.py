"""Finds the exception that a quiet training thread is handling.

A `finally` block that hangs keeps its exception from ever reaching `sys.excepthook`, or the log.
"""

import dis
from types import FrameType

from train_exporter.board import layout
from train_exporter.rank.context import Context
from train_exporter.rank.frames import handled_exception
from train_exporter.rank.probes.failures import describe_failure, frames_of, write_failure
from train_exporter.rank.recorder import Recorder

_QUIET_SECONDS = 1.0


def install(context: Context, recorder: Recorder) -> None:
    shown_id = 0

    def look(now: float) -> None:
        nonlocal shown_id
        is_quiet = now - recorder.slots[layout.PROGRESS_AT] > _QUIET_SECONDS
        error = handled_exception(recorder.training_thread) if is_quiet else None
        if not isinstance(error, Exception) or (traceback := error.__traceback__) is None:
            if shown_id:
                shown_id = 0
                recorder.board.write(layout.HANDLING, None)
        elif id(error) != shown_id:
            shown_id = id(error)
            # `str` could run the script's code on our thread, so the text is taken only if it is a plain argument.
            text = next((argument for argument in reversed(error.args) if type(argument) is str), "")
            failure = describe_failure(error, frames_of(error), now, text)
            write_failure(recorder.board, layout.HANDLING, failure | {"unwinding": _raises_again(traceback.tb_frame)})

    recorder.tasks.append(("lifecycle", look))


def _raises_again(handler: FrameType) -> bool:
    """Whether the block that the frame is in ends by raising, as `finally` does, and not by carrying on."""
    branched, skip_to = False, handler.f_lasti + 1
    for instruction in dis.get_instructions(handler.f_code):
        name = instruction.opname
        if instruction.offset < skip_to:
            continue
        if name == "RERAISE" or (not branched and (name == "RAISE_VARARGS" or instruction.argval == "exit")):
            return True
        if name == "POP_EXCEPT":
            return False
        if name == "JUMP_FORWARD":  # such as over the code by which a `with` block raises again
            skip_to = instruction.argval
        branched |= "JUMP_IF" in name
    return False
