"""Tells the watcher which GPU the rank uses, without creating a CUDA context."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from train_exporter.board import layout
from train_exporter.rank.probes.cuda import clock
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter


def publish_hints(recorder: Recorder, uuid: str | None = None) -> None:
    hints = {"visible": os.environ.get("CUDA_VISIBLE_DEVICES"), "order": os.environ.get("CUDA_DEVICE_ORDER")}
    recorder.board.write(layout.DEVICE, {**hints, "uuid": uuid})


def publish_choice(exporter: Exporter, recorder: Recorder, tensor: Any = None) -> None:
    """On the training thread, since the current device is the thread's. `tensor` is one that the rank trains."""
    torch = exporter.torch
    if torch is not None and torch.cuda.is_initialized():
        index = tensor.device.index if tensor is not None and tensor.is_cuda else torch.cuda.current_device()
        uuid = getattr(torch.cuda.get_device_properties(index), "uuid", None)  # since torch 2.5
        publish_hints(recorder, None if uuid is None else str(uuid))
        if (tensor is None or tensor.is_cuda) and torch._C._cuda_hasPrimaryContext(index):
            clock.start(exporter, recorder, index)
