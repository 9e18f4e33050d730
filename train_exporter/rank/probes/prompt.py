"""Notices when an interactive session is idle."""

import sys
from time import monotonic

from train_exporter.board import layout
from train_exporter.rank.context import Context
from train_exporter.rank.frames import current_frames, describe_stack
from train_exporter.rank.recorder import Recorder


def install(context: Context, recorder: Recorder) -> bool:
    """A notebook or REPL that waits for its user is not stalled. Returns whether this is an IPython session."""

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
            context.patches.on_undo(lambda event=event, callback=callback: shell.events.unregister(event, callback))  # type: ignore[misc]
    elif sys.flags.interactive or hasattr(sys, "ps1"):

        def poll_prompt(now: float) -> None:
            if not hasattr(sys, "ps1"):  # `python -i train.py` shows its first prompt only after the script
                return
            stack = describe_stack(current_frames().get(recorder.training_thread), most=1000)
            # A statement typed at the prompt runs as a module whose file has a name like "<stdin>".
            set_idle(not any(function == "<module>" and file.startswith("<") for function, file, _ in stack))

        recorder.tasks.append(("lifecycle", poll_prompt))
    return shell is not None
