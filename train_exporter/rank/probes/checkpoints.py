"""Marks saving and loading as the checkpoint phase, in which the watcher counts bytes moved as progress."""

from functools import partial, wraps
from time import monotonic
from typing import Any

from train_exporter.board.layout import PROGRESS_AT
from train_exporter.model.vocabulary import CHECKPOINT
from train_exporter.rank.context import Context
from train_exporter.rank.torch_compat import uncompiled

_FUNCTIONS = {
    "torch.serialization": ("save", "load"),
    "torch.distributed.checkpoint": ("save", "async_save", "load"),
    "safetensors.torch": ("save_file", "load_file"),
}


def install(context: Context) -> None:
    for module, names in _FUNCTIONS.items():
        context.patches.after_import(module, partial(_wrap_all, context, names))


def _wrap_all(context: Context, names: tuple[str, ...], module: Any) -> None:
    with context.guard("checkpoints"):
        for name in names:
            context.patches.replace_everywhere(module, name, _as_checkpoint(context, getattr(module, name)))


def _as_checkpoint(context: Context, function: Any) -> Any:
    @uncompiled
    @wraps(function)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        recorder = context.recorder
        if recorder is None or not recorder.enter(CHECKPOINT, monotonic()):
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
            recorder.slots[PROGRESS_AT] = monotonic()  # only on success, or a retry loop would hide a stall
            return result
        finally:
            recorder.leave(monotonic())

    return checkpoint
