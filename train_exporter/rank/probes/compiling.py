"""Measures the time spent in torch.compile, and keeps our hooks out of what it compiles."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from inspect import CO_NESTED
from threading import get_ident
from time import monotonic
from types import CodeType, FunctionType
from typing import Any

from train_exporter.board.layout import COMPILES, COMPILING, PROGRESS_AT, RECOMPILED
from train_exporter.model.vocabulary import COMPILE
from train_exporter.rank.context import Context
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import COMPILE_CALLBACKS, compiled_functions, never_compile

_CALLING_USER_CODE = (".manual", ".proxy", ".patching")
_LATEST_COMPILES = 12


def install(context: Context) -> None:
    def watch(dynamo: Any) -> None:
        with context.guard("compile"):
            _skip_our_frames()
        with context.guard("compile"):
            _time_compiles(context, COMPILE_CALLBACKS.get())

    context.patches.after_import(COMPILE_CALLBACKS.module, watch)


def install_naming(context: Context, recorder: Recorder) -> None:
    """Publishes the function that is compiled most often. Dynamo logs a compilation only just after it has ended."""
    seen = ended = 0.0

    def publish(now: float) -> None:
        nonlocal seen, ended
        if recorder.slots[COMPILES] != seen:
            seen, ended = ended, recorder.slots[COMPILES] - recorder.slots[COMPILING]
            lately = Counter(compiled_functions()[-_LATEST_COMPILES:])
            recorder.board.write(RECOMPILED, [function for function, count in lately.most_common(1) if count > 1])

    recorder.tasks.append(("compile", publish))


def _skip_our_frames() -> None:
    """Dynamo would otherwise compile each hook that runs between two graphs. Marking code costs nothing per call."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "train_exporter":
            for code in _code_in(module, name):
                # Our wrappers, which are closures, and `watch` call the user's code, which must compile as before.
                calls_user_code = code.co_flags & CO_NESTED or name.endswith(_CALLING_USER_CODE)
                never_compile(code, with_callees=not calls_user_code)


def _code_in(value: object, module: str) -> Iterator[CodeType]:
    if isinstance(value, CodeType):
        yield value
        members: list[object] = [constant for constant in value.co_consts if isinstance(constant, CodeType)]
    elif isinstance(value, FunctionType):
        function = getattr(value, "__wrapped__", value)  # `contextmanager`'s wrapper is shared with the user's
        members = [function.__code__]
    else:
        ours = (member for member in vars(value).values() if isinstance(member, type | FunctionType))
        members = [member for member in ours if member.__module__ == module and member is not value]
    for member in members:
        yield from _code_in(member, module)


def _time_compiles(context: Context, handler: Any) -> None:
    depth, entered = 0, False

    def note_progress(recorder: Recorder) -> float:
        now = monotonic()
        if get_ident() == recorder.training_thread or recorder.in_backward:
            recorder.slots[PROGRESS_AT] = now
        return now

    def started(*_: object) -> None:
        nonlocal depth, entered
        depth += 1
        if depth == 1 and (recorder := context.recorder) is not None:
            now = note_progress(recorder)
            recorder.slots[COMPILING] = 1
            recorder.slots[COMPILES] += 1
            entered = recorder.enter(COMPILE, now)

    def ended(*_: object) -> None:
        nonlocal depth, entered
        depth = max(depth - 1, 0)
        if depth == 0 and (recorder := context.recorder) is not None:
            now = note_progress(recorder)
            recorder.slots[COMPILING] = 0
            if entered:
                recorder.leave(now)
            entered = False

    def register() -> None:
        handler.register_start_callback(started)
        handler.register_end_callback(ended)

    def clear(clear_all: Callable[[], None] = handler.clear) -> None:  # torch.compiler.reset() drops all callbacks
        clear_all()
        register()

    def unregister() -> None:
        handler.start_callbacks[:] = [callback for callback in handler.start_callbacks if callback is not started]
        handler.end_callbacks[:] = [callback for callback in handler.end_callbacks if callback is not ended]

    register()
    context.patches.on_undo(unregister)
    context.patches.replace(handler, "clear", clear)
