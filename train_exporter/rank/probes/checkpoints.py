"""Marks saving and loading as the checkpoint phase, in which the watcher counts bytes moved as progress.

`torch.save` and `torch.load` stay as they are, since TorchScript knows them by identity and their warnings name their
caller. Each does all its work inside the `with` block that opens its file, so we wrap what makes that block.
"""

from collections.abc import Callable
from functools import partial
from io import BytesIO
from time import monotonic
from typing import Any

from train_exporter.board.layout import PROGRESS_AT
from train_exporter.model.vocabulary import CHECKPOINT
from train_exporter.rank.context import Context
from train_exporter.rank.probes.saves import Save
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import OPEN_FILE, OPEN_ZIP_WRITER, uncompiled
from train_exporter.rank.wrapping import hide_our_frames, transparent

Target = Callable[..., object]  # given a call's arguments, it returns the path or file that is written, or None


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _file(file: Any = None, mode: str = "wb", *args: Any, **kwargs: Any) -> object:
    """Pickling a tensor also saves it, to a BytesIO."""
    return file if mode == "wb" and not isinstance(file, BytesIO) else None


def _safetensors_file(tensors: Any = None, filename: Any = None, *args: Any, **kwargs: Any) -> object:
    return filename


def _distributed_folder(*args: Any, checkpoint_id: Any = None, storage_writer: Any = None, **kwargs: Any) -> object:
    return checkpoint_id or getattr(storage_writer, "path", storage_writer)


def _lightning_file(plugin: Any = None, checkpoint: Any = None, path: Any = None, *args: Any, **kwargs: Any) -> object:
    return path


_FUNCTIONS: dict[str, dict[str, Target]] = {
    "torch.distributed.checkpoint": {"save": _distributed_folder, "async_save": _distributed_folder, "load": _nothing},
    "safetensors.torch": {"save_file": _safetensors_file, "load_file": _nothing},
}
# Lightning saves to a BytesIO, and then writes the file itself.
_LIGHTNING_MODULES = ("lightning.fabric.plugins.io.torch_io", "lightning_fabric.plugins.io.torch_io")


def install(context: Context) -> None:
    for module, targets in _FUNCTIONS.items():
        context.patches.after_import(module, partial(_wrap_all, context, targets))
    for module in _LIGHTNING_MODULES:
        context.patches.after_import(module, partial(_wrap_lightning, context))
    for opener in (OPEN_FILE, OPEN_ZIP_WRITER):
        context.patches.replace(opener.owner, opener.name, partial(_OpenCheckpoint, context, opener.get()))


def _wrap_all(context: Context, targets: dict[str, Target], module: Any) -> None:
    with context.guard("checkpoints"):
        for name, target in targets.items():
            context.patches.replace_everywhere(module, name, _as_checkpoint(context, getattr(module, name), target))


def _wrap_lightning(context: Context, module: Any) -> None:
    plugin = module.TorchCheckpointIO
    context.patches.replace(plugin, "save_checkpoint", _as_checkpoint(context, plugin.save_checkpoint, _lightning_file))


class _Call:
    """One call that saves or loads, from its start."""

    def __init__(self, context: Context, target: Callable[[], object]) -> None:
        self._context, self._save = context, None
        self._in_phase: Recorder | None = None
        if (recorder := context.recorder) is not None:
            with context.guard("checkpoints"):
                self._save = Save.begin(recorder, target())
            if recorder.enter(CHECKPOINT, monotonic()):
                self._in_phase = recorder

    def end(self, succeeded: bool, result: object = None) -> None:
        if (recorder := self._in_phase) is not None:
            if succeeded:  # a retry loop would otherwise hide a stall
                recorder.slots[PROGRESS_AT] = monotonic()
            recorder.leave(monotonic())
        if self._save is not None:
            with self._context.guard("checkpoints"):
                self._save.returned(succeeded, result)


def _as_checkpoint(context: Context, function: Any, target: Target) -> Any:
    @uncompiled
    @transparent(function)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        call, succeeded, result = _Call(context, partial(target, *args, **kwargs)), False, None
        try:
            result = function(*args, **kwargs)
            succeeded = True
            return result
        finally:
            call.end(succeeded, result)

    return checkpoint


class _OpenCheckpoint:
    """Takes the place of one of torch's openers. It opens the file inside the phase, since that too can block."""

    def __init__(self, context: Context, opener: Any, /, *args: Any, **kwargs: Any) -> None:
        self._context, self._open = context, partial(opener, *args, **kwargs)
        self._target = partial(_file, *args, **kwargs)

    def __enter__(self) -> Any:
        self._call = _Call(self._context, self._target)
        try:
            self._opened = self._open()
            return self._opened.__enter__()
        except BaseException as error:
            self._call.end(succeeded=False)
            hide_our_frames(error)
            raise

    def __exit__(self, kind: type | None, *raised: object) -> Any:
        try:
            suppressed = self._opened.__exit__(kind, *raised)
        except BaseException as error:
            self._call.end(succeeded=False)
            hide_our_frames(error)
            raise
        self._call.end(succeeded=kind is None)
        return suppressed
