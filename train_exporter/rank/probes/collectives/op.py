"""One collective, send or receive that a rank has entered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from train_exporter.rank.probes.collectives.channels import Channel

Captured = tuple[Channel, int, int, int]  # an op in a CUDA graph: its channel, kind, bytes and peer


class Op:
    # Defaults that most ops never change cost nothing here.
    is_done: Callable[[], bool] | None = None  # None until it is launched, and where only wait() can tell
    work: Any = None  # held for an op on the host or one that is being timed, and dropped once it has finished
    weak_work: Any = None
    waited = False  # by wait() or wait_tensor
    issuer: Sequence[tuple[Any, int]] = ()  # code objects and offsets of the calling frames, innermost first
    mark = 0  # the number of the mark that precedes it on the device
    end_timing: Callable[[Any, Any], object] | None = None  # takes the Work, and the frame that called the backend

    def __init__(
        self, channel: Channel, kind: int, position: int, peer: int, size: int, began: float, is_async: bool
    ) -> None:
        self.channel = channel
        self.kind = kind
        self.position = position
        self.peer = peer
        self.size = size
        self.began = began
        self.is_async = is_async
        self.foreground = True  # it is the training loop's own, and not a side thread's


def size_of(tensors: Sequence[Any]) -> int:
    size = 0
    for tensor in tensors:
        size += tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else tensor.nbytes
    return size
