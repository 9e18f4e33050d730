"""Tells the watcher which GPU the rank uses, without creating a CUDA context."""

import os
from typing import Any

from train_exporter.board import layout
from train_exporter.rank.context import Context
from train_exporter.rank.probes.cuda.allocator import follow_allocator
from train_exporter.rank.probes.cuda.clock import start_clock
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import HAS_CONTEXT


def install(context: Context, recorder: Recorder) -> None:
    publish_hints(recorder)


def publish_hints(recorder: Recorder, uuid: str | None = None) -> None:
    """Until the UUID is known, the watcher works out the GPU from these variables and the local rank."""
    hints = {"visible": os.environ.get("CUDA_VISIBLE_DEVICES"), "order": os.environ.get("CUDA_DEVICE_ORDER")}
    recorder.board.write(layout.DEVICE, {**hints, "uuid": uuid})


def follow_gpu_in_use(context: Context, recorder: Recorder, parameter: Any = None) -> None:
    """Publishes the GPU and starts its clock. Call it on the training thread, as each thread has a current device."""
    torch = context.torch
    if torch is not None and torch.cuda.is_initialized():
        index = parameter.device.index if parameter is not None and parameter.is_cuda else torch.cuda.current_device()
        follow_gpu(context, recorder, index, has_tensors=parameter is None or parameter.is_cuda)


def follow_gpu(context: Context, recorder: Recorder, index: int, has_tensors: bool = True) -> None:
    uuid = getattr(context.torch.cuda.get_device_properties(index), "uuid", None)  # from torch 2.5
    publish_hints(recorder, None if uuid is None else str(uuid))
    if has_tensors and HAS_CONTEXT.get()(index):
        start_clock(context, recorder, index)
        follow_allocator(context, recorder)
