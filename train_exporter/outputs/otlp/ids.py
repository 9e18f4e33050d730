"""Trace and span ids that every node derives alike, with no communication."""

from dataclasses import dataclass
from hashlib import sha256


@dataclass(frozen=True, slots=True)
class Run:
    """One attempt of one job."""

    job: str
    attempt: int
    world_size: int
    launch: str = ""  # tells apart two runs under one job name, where all nodes know something that does

    def trace_id(self, step: int, variant: str = "") -> int:
        return _digest(16, self.job, self.launch, self.attempt, self.world_size, step, variant)


def span_id(trace_id: int, *path: int) -> int:
    """The root has no path, a rank's span has the rank, and its children have their index too."""
    return _digest(8, trace_id, *path)


def _digest(size: int, *parts: object) -> int:
    return int.from_bytes(sha256(ascii(parts).encode()).digest()[:size], "big") or 1  # zero is no valid id
