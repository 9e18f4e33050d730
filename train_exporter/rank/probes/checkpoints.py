"""Marks saving and loading as the checkpoint phase, in which the watcher counts bytes moved as progress.

`torch.save` and `torch.load` stay as they are, since TorchScript knows them by identity and their warnings name their
caller. Each does all its work inside the `with` block that opens its file, so we wrap what makes that block.
"""

from functools import partial
from time import monotonic
from typing import Any

from train_exporter.board.layout import PROGRESS_AT
from train_exporter.model.vocabulary import CHECKPOINT
from train_exporter.rank.context import Context
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import CHECKPOINT_OPENERS, uncompiled
from train_exporter.rank.wrapping import hide_our_frames, transparent

_FUNCTIONS = {
    "torch.distributed.checkpoint": ("save", "async_save", "load"),
    "safetensors.torch": ("save_file", "load_file"),
}


def install(context: Context) -> None:
    for module, names in _FUNCTIONS.items():
        context.patches.after_import(module, partial(_wrap_all, context, names))
    for opener in CHECKPOINT_OPENERS:
        context.patches.replace(opener.owner, opener.name, partial(_OpenCheckpoint, context, opener.get()))


def _wrap_all(context: Context, names: tuple[str, ...], module: Any) -> None:
    with context.guard("checkpoints"):
        for name in names:
            context.patches.replace_everywhere(module, name, _as_checkpoint(context, getattr(module, name)))


def _begin(context: Context) -> Recorder | None:
    """Returns the recorder for `_end`, if the phase was entered."""
    recorder = context.recorder
    return recorder if recorder is not None and recorder.enter(CHECKPOINT, monotonic()) else None


def _end(recorder: Recorder | None, succeeded: bool) -> None:
    if recorder is not None:
        if succeeded:  # a retry loop would otherwise hide a stall
            recorder.slots[PROGRESS_AT] = monotonic()
        recorder.leave(monotonic())


def _as_checkpoint(context: Context, function: Any) -> Any:
    @uncompiled
    @transparent(function)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        recorder, succeeded = _begin(context), False
        try:
            result = function(*args, **kwargs)
            succeeded = True
            return result
        finally:
            _end(recorder, succeeded)

    return checkpoint


class _OpenCheckpoint:
    """Takes the place of one of torch's openers. It opens the file inside the phase, since that too can block."""

    def __init__(self, context: Context, opener: Any, /, *args: Any, **kwargs: Any) -> None:
        self._context, self._open = context, partial(opener, *args, **kwargs)

    def __enter__(self) -> Any:
        self._recorder = _begin(self._context)
        try:
            self._opened = self._open()
            return self._opened.__enter__()
        except BaseException as error:
            _end(self._recorder, succeeded=False)
            hide_our_frames(error)
            raise

    def __exit__(self, kind: type | None, *raised: object) -> Any:
        try:
            suppressed = self._opened.__exit__(kind, *raised)
        except BaseException as error:
            _end(self._recorder, succeeded=False)
            hide_our_frames(error)
            raise
        _end(self._recorder, succeeded=kind is None)
        return suppressed
