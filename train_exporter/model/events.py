"""The timed events that a rank records: its ops and, while it is traced, its steps and their parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from train_exporter.model.snapshot import Group


class Event(NamedTuple):
    """`vocabulary` lists the kinds. Two of them carry the GPU's times, and use `start`, `end` and `group` otherwise:

    - EVENT_DEVICE_OP: the op's start on the host, its seconds on the GPU, and the op's kind.
    - EVENT_DEVICE_STEP: the seconds of compute, the seconds of waiting, and the step's number.
    """

    serial: float  # counts from 1
    kind: float
    start: float
    end: float
    step: float  # how many steps had finished when it ended
    group: float  # of an op: a key of `EventBatch.groups`
    position: float
    bytes: float


class StepEnd(NamedTuple):
    """A rank's running totals at the end of one step."""

    step: float
    at: float
    batches: float
    passes: float
    samples: float
    tokens: float


class EventBatch(NamedTuple):
    """A rank's new events, and what is needed to interpret them. Times are monotonic."""

    live: bool
    on_device: bool  # the rank trains on a GPU, whose times arrive after the steps that they belong to
    events: Sequence[Event]
    started_at: float
    phase_since: float
    phase_names: Sequence[str]
    groups: Mapping[int, Group]


ReadEvents = Callable[[int], EventBatch]  # gives one rank's events after a serial number, on any thread
