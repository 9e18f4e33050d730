"""Marks saving and loading as the checkpoint phase, in which the watcher counts bytes moved as progress."""

from __future__ import annotations

from functools import partial, wraps
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import PROGRESS_AT
from train_exporter.model.vocabulary import CHECKPOINT
from train_exporter.rank.probes.compiling import uncompiled

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

_FUNCTIONS = {
    "torch.serialization": ("save", "load"),
    "torch.distributed.checkpoint": ("save", "async_save", "load"),
    "safetensors.torch": ("save_file", "load_file"),
}


def install(exporter: Exporter, torch: Any) -> None:
    for module, names in _FUNCTIONS.items():
        exporter.patches.after_import(module, partial(_wrap_all, exporter, names))


def _wrap_all(exporter: Exporter, names: tuple[str, ...], module: Any) -> None:
    with exporter.guard("checkpoints"):
        for name in names:
            exporter.patches.replace_everywhere(module, name, _as_checkpoint(exporter, getattr(module, name)))


def _as_checkpoint(exporter: Exporter, function: Any) -> Any:
    @uncompiled
    @wraps(function)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        recorder = exporter.recorder
        if recorder is None or not recorder.enter(CHECKPOINT, monotonic()):
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
            recorder.slots[PROGRESS_AT] = monotonic()  # a save that keeps failing and being retried is none
            return result
        finally:
            recorder.leave(monotonic())

    return checkpoint
