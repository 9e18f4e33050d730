"""Time in torch.compile, and keeping our hooks out of what it compiles."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from inspect import CO_NESTED
from time import monotonic
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from train_exporter.board.layout import COMPILES, COMPILING, PROGRESS_AT
from train_exporter.model.vocabulary import COMPILE

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

Hook = TypeVar("Hook", bound=Callable[..., Any])


def uncompiled(hook: Hook) -> Hook:
    """What `torch.compiler.disable` does for a caller that is being traced, without importing dynamo for it."""
    hook._torchdynamo_disable = True  # type: ignore[attr-defined]
    return hook


def install(exporter: Exporter, torch: Any) -> None:
    def watch(dynamo: Any) -> None:
        with exporter.guard("compile"):
            _skip_our_frames(dynamo.eval_frame, torch._C._dynamo.eval_frame)
        with exporter.guard("compile"):
            _time_compiles(exporter, dynamo.callback_handler)

    exporter.patches.after_import("torch._dynamo", watch)


def _skip_our_frames(eval_frame: Any, native: Any) -> None:
    """Else dynamo compiles each hook that runs between two graphs. Marking the code costs nothing per call."""
    import train_exporter.rank.manual  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "train_exporter":
            for code in _code_in(module, name):
                # Our wrappers, which are closures, and `watch` call the user's code, which must compile as before.
                wraps_user = code.co_flags & CO_NESTED or name.endswith((".manual", ".patching"))
                if wraps_user or not hasattr(native, "set_code_exec_strategy"):  # since torch 2.7
                    eval_frame.skip_code(code)
                else:
                    skip = native._FrameAction.SKIP
                    native.set_code_exec_strategy(code, native._FrameExecStrategy(skip, skip))


def _code_in(value: object, module: str) -> Iterator[CodeType]:
    if isinstance(value, CodeType):
        yield value
        members: list[object] = [constant for constant in value.co_consts if isinstance(constant, CodeType)]
    elif isinstance(value, FunctionType):
        function = getattr(value, "__wrapped__", value)  # a context manager's own code is shared with the user's
        members = [function.__code__]
    else:
        ours = (member for member in vars(value).values() if isinstance(member, type | FunctionType))
        members = [member for member in ours if member.__module__ == module and member is not value]
    for member in members:
        yield from _code_in(member, module)


def _time_compiles(exporter: Exporter, handler: Any) -> None:
    depth, entered = 0, False

    def started(*_: object) -> None:
        nonlocal depth, entered
        depth += 1
        if depth == 1 and (recorder := exporter.recorder) is not None:
            recorder.slots[PROGRESS_AT] = now = monotonic()
            recorder.slots[COMPILING] = 1
            recorder.slots[COMPILES] += 1
            entered = recorder.enter(COMPILE, now)

    def ended(*_: object) -> None:
        nonlocal depth, entered
        depth = max(depth - 1, 0)
        if depth == 0 and (recorder := exporter.recorder) is not None:
            recorder.slots[PROGRESS_AT] = now = monotonic()
            recorder.slots[COMPILING] = 0
            if entered:
                recorder.leave(now)
            entered = False

    def register() -> None:
        handler.register_start_callback(started)
        handler.register_end_callback(ended)

    def clear(clear_all: Callable[[], None] = handler.clear) -> None:  # torch._dynamo.reset() drops all callbacks
        clear_all()
        register()

    def unregister() -> None:
        handler.start_callbacks[:] = [callback for callback in handler.start_callbacks if callback is not started]
        handler.end_callbacks[:] = [callback for callback in handler.end_callbacks if callback is not ended]

    register()
    exporter.patches.on_undo(unregister)
    exporter.patches.replace(handler, "clear", clear)
