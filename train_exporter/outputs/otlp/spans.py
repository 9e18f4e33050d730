"""Turns steps into spans, as plain records with wall-clock times."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from train_exporter.model.events import Event
from train_exporter.model.snapshot import Group
from train_exporter.model.vocabulary import EVENT_BACKWARD, EVENT_OPTIMIZER, EVENT_PHASE, INPUT, OPS
from train_exporter.outputs.otlp.ids import Run, span_id
from train_exporter.outputs.otlp.steps import Step, longest
from train_exporter.system.terminal import printable

Attributes = dict[str, str | bool | int | float | Sequence[str]]
_Path = tuple[int, ...]  # a span's place in its trace; see `span_id`
_NAMES = {EVENT_BACKWARD: "backward", EVENT_OPTIMIZER: "optimizer", EVENT_PHASE + INPUT: "dataloader"}


class Span(NamedTuple):
    name: str
    trace_id: int
    span_id: int
    parent_id: int | None
    start_ns: int
    end_ns: int
    attributes: Attributes
    error: str | None = None
    linked_trace_id: int | None = None


class Names(NamedTuple):
    """What the numbers in one rank's events stand for."""

    phases: Sequence[str]
    groups: Mapping[int, Group]


class Trace:
    """This node's part of one trace."""

    def __init__(
        self, run: Run, number: int, variant: str = "", error: str | None = None, link: int | None = None
    ) -> None:
        self.spans: list[Span] = []
        self._id, self._error, self._link = run.trace_id(number, variant), error, link
        self._common: Attributes = {"train_job": printable(run.job), "attempt": run.attempt, "step": number}
        self._offset_ns = time.time_ns() - time.monotonic_ns()  # read once, so that spans nest exactly

    def add_root(self, name: str, start: float, end: float, more: Attributes) -> None:
        self._add(name, (), None, (start, end), more)

    def add_rank(self, rank: int, step: Step, names: Names, most: int | None, more: Attributes) -> None:
        events = step.events if most is None else longest(step.events, most)
        if (device := step.device_seconds) is not None:
            more = {**more, "device_compute_seconds": device.compute, "device_wait_seconds": device.wait}
        if left_out := step.lost_events + len(step.events) - len(events):
            more = {**more, "children_left_out": left_out}
        self._add(f"rank {rank}", (rank,), (), (step.start, step.end), more)
        # An event is recorded when it ends, so of two with the same times the later one is the outer.
        ordered = sorted(events, key=lambda event: (max(event.start, step.start), -event.end, -event.serial))
        parents: list[tuple[_Path, float]] = [((rank,), step.end)]
        for index, event in enumerate(ordered):
            start, end = (min(max(moment, step.start), step.end) for moment in (event.start, event.end))
            name, attributes = _describe(event, names)
            if (seconds := step.op_device_seconds.get((event.kind, event.start))) is not None:
                attributes["device_seconds"] = seconds
            if event.start < step.start:
                attributes["began_before_step_seconds"] = step.start - event.start
            if not event.serial:
                attributes["unfinished"] = True
            while parents[-1][1] < end:
                parents.pop()
            self._add(name, (rank, index), parents[-1][0], (start, end), attributes)
            if event.kind >= len(OPS):  # collectives overlap other work, and do not contain it
                parents.append(((rank, index), end))

    def _add(self, name: str, path: _Path, parent: _Path | None, times: Sequence[float], more: Attributes) -> None:
        own_id, parent_id = span_id(self._id, *path), None if parent is None else span_id(self._id, *parent)
        start_ns, end_ns = (int(moment * 1e9) + self._offset_ns for moment in times)
        attributes = {**self._common, "clock": "host", "rank": path[0] if path else 0, **more}
        error = self._error if len(path) < 2 else None  # the root and the ranks failed, not each of their events
        link = None if path else self._link
        self.spans.append(Span(name, self._id, own_id, parent_id, start_ns, end_ns, attributes, error, link))


def _describe(event: Event, names: Names) -> tuple[str, Attributes]:
    kind = int(event.kind)
    if kind >= len(OPS):
        phase = kind - EVENT_PHASE
        return _NAMES.get(kind) or (names.phases[phase] if phase < len(names.phases) else "phase"), {}
    attributes: Attributes = {"op": OPS[kind], "bytes": int(event.bytes), "position": int(event.position)}
    if group := names.groups.get(int(event.group)):
        attributes["group"] = printable(group.name)
        if group.runs_ahead:
            attributes["runs_ahead"] = True
    return OPS[kind], attributes
