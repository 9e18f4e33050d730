"""One collective, send or recv that a rank has entered."""

from collections.abc import Callable, Sequence
from typing import Any

from train_exporter.rank.frames import CallSite
from train_exporter.rank.probes.collectives.communicators import Communicator
from train_exporter.rank.torch_compat import sparse_bytes


class Op:
    # Most ops never change these, and defaults on the class cost nothing when an op is made.
    from_loop = True  # the training loop called it. A side thread's ops are counted, but are not progress
    is_done: Callable[[], bool] | None = None  # None until the launch, and for good where only wait() can tell
    work: Any = None  # torch's Work, held only for an op on gloo or one that is being timed, until the op ends
    weak_work: Any = None  # replaces `work` for a send or recv on gloo that the script has left open; see polling.py
    waited = False  # the script waited for it, and that wait has been counted
    call_site: CallSite = ()  # known on NCCL only, where the thread has moved on by the time that the op is stuck
    backward_pass = 0.0  # likewise: the number of the backward pass that issued it, if one did
    mark = 0  # the mark that is queued just before it on the GPU, or 0
    end_timing: Callable[[Any, Any], object] | None = None  # set while its call is being timed; see device_timing.py

    def __init__(
        self, communicator: Communicator, kind: int, position: int, peer: int, size: int, began: float, is_async: bool
    ) -> None:
        self.communicator = communicator
        self.kind = kind  # an index into `vocabulary.OPS`, where all collectives come before SEND
        self.position = position
        self.peer = peer  # the global rank at the other end of a send or recv, else -1
        self.size = size  # in bytes
        self.began = began
        self.is_async = is_async


def size_of(tensors: Sequence[Any]) -> int:
    size = 0
    for tensor in tensors:
        try:
            size += tensor.nbytes
        except RuntimeError:  # a sparse tensor has no `nbytes`
            size += sparse_bytes(tensor)
    return size
