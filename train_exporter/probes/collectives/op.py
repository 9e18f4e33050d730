"""One collective, send or receive that a rank has entered."""

from __future__ import annotations

from typing import Any

from train_exporter.probes.collectives.channels import Channel


class Op:
    # Defaults that most ops never change cost nothing here.
    work: Any = None  # held so that it can be polled, and dropped as soon as the op has finished
    watching: Any = None
    launched = False
    waited = False  # by wait() or wait_tensor, so its end is known
    seconds = 0.0
    mark = 0.0  # or layout.ESTIMATED
    sequences = 1  # how many of the backend's numbers it used up
    last_position = 0

    def __init__(
        self,
        channel: Channel,
        kind: int,
        position: int,
        peer: int,
        size: int,
        began: float,
        sequence: int,
        foreground: bool,
    ) -> None:
        self.channel = channel
        self.kind = kind
        self.position = position
        self.peer = peer
        self.size = size
        self.began = began
        self.sequence = sequence  # the backend's number before the call, and its own afterwards
        self.foreground = foreground


Template = tuple[Op, int, float]  # a timed op, and how far into its segment it came, in sequence numbers and seconds


def payload(value: Any) -> tuple[int, Any]:
    """The bytes in a tensor or in nested lists of them, and one of those tensors."""
    if type(value) not in (list, tuple):
        return (value.numel() * value.element_size() if hasattr(value, "numel") else 0), value
    size, tensor = 0, None
    for part in value:
        part_size, tensor = payload(part)
        size += part_size
    return size, tensor
