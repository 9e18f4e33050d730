"""Cuts one rank's stream of events into steps."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from statistics import median
from typing import NamedTuple

from train_exporter.model.events import Event
from train_exporter.model.vocabulary import EVENT_DEVICE_OP, EVENT_DEVICE_STEP, EVENT_STEP, OPS

_MOST_EVENTS = 2048  # of one step
_SLOW_FACTOR, _SLOW_EXCESS_SECONDS = 2.0, 0.05
_USUAL_STEPS = 31  # the usual step time is the median of this many
_END_LAG_SECONDS = 1.5  # a rank sees the end of an op on its GPU within this time


class DeviceSeconds(NamedTuple):
    compute: float = 0.0
    wait: float = 0.0


@dataclass(slots=True)
class Step:
    number: int  # from 1, like train_steps_total once it is over; 0 is the start-up
    start: float
    end: float
    events: list[Event] = field(default_factory=list)
    lost_events: int = 0
    stretch_seconds: float | None = None  # of the last 2^k steps, for the largest 2^k that divides `number`
    usual_seconds: float | None = None
    device_seconds: DeviceSeconds | None = None  # if the GPU's clock has timed it
    op_device_seconds: dict[tuple[float, float], float] = field(default_factory=dict)  # by the op's kind and start

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def slow(self) -> bool:
        usual = self.usual_seconds
        return usual is not None and self.seconds > max(_SLOW_FACTOR * usual, usual + _SLOW_EXCESS_SECONDS)


def longest(events: list[Event], most: int) -> list[Event]:
    return events if len(events) <= most else nlargest(most, events, key=lambda event: event.end - event.start)


class StepCutter:
    def __init__(self, started_at: float) -> None:
        self.serial = 0  # of the last event taken
        self.finished: dict[int, Step] = {}  # kept until they are released
        self.open = Step(1, started_at, started_at)
        self.on_device = False  # the GPU's times are still to come when a step has finished
        self._timed_until = 0  # the last step for which they have come
        self._next_step_so_far = DeviceSeconds()  # of the step after `_timed_until`
        self._durations: deque[float] = deque(maxlen=_USUAL_STEPS)
        self._stretch_ends: dict[int, tuple[int, float]] = {}  # by k: the last step that 2^k divides, and when it ended

    def first_incomplete(self, now: float) -> int:
        """The first step of which more may be learned. A GPU's times and the ends of its ops come after the step."""
        steps = self.finished.values() if self.on_device else ()
        late = (step.number for step in steps if step.number >= self._timed_until or now - step.end < _END_LAG_SECONDS)
        return min(late, default=self.open.number)

    def release(self, number: int) -> None:
        del self.finished[number]

    def take(self, events: Iterable[Event], on_device: bool) -> None:
        self.on_device = on_device
        for event in events:
            step = self.open
            step.lost_events += int(event.serial) - self.serial - 1
            self.serial = int(event.serial)
            if event.kind == EVENT_STEP:
                self._finish(step, int(event.step) + 1, event.start, event.end)
            elif event.kind == EVENT_DEVICE_STEP:
                self._note_device_time(int(event.group), event.start, event.end)
            elif event.kind == EVENT_DEVICE_OP:
                if len(times := self._step_at(event.start).op_device_seconds) < _MOST_EVENTS:
                    times[event.group, event.start] = event.end
            else:
                step = self._step_at(event.start) if event.kind < len(OPS) and self.on_device else step
                step.events.append(event)
                if len(step.events) >= 2 * _MOST_EVENTS:
                    step.events = longest(step.events, _MOST_EVENTS)
                    step.lost_events += _MOST_EVENTS

    def _note_device_time(self, steps_taken: int, compute_seconds: float, wait_seconds: float) -> None:
        """A long step is timed in parts. All but its last part still carry the number of the step before."""
        earlier = self._next_step_so_far if steps_taken - self._timed_until in (0, 1) else DeviceSeconds()
        total = DeviceSeconds(earlier.compute + compute_seconds, earlier.wait + wait_seconds)
        if steps_taken == self._timed_until:
            self._next_step_so_far = total
            return
        self._timed_until, self._next_step_so_far = steps_taken, DeviceSeconds()
        # The clock starts somewhere in the start-up or in the first step, so that step's times would be wrong.
        if steps_taken > 1 and (step := self.finished.get(steps_taken)):
            step.device_seconds = total

    def _step_at(self, moment: float) -> Step:
        """An op on a GPU belongs to the step that issued it, though its end is seen later."""
        if moment < self.open.start:
            for step in reversed(self.finished.values()):
                if step.start <= moment:
                    return step
        return self.open

    def _finish(self, step: Step, number: int, start: float, end: float) -> None:
        # The first call of train_exporter.step() starts the count again, and takes in the steps counted so far.
        if number < step.number:
            for repeated in [earlier for earlier in self.finished if earlier >= number]:
                step.events[:0] = self.finished.pop(repeated).events
        early = [event for event in step.events if event.end <= start]
        if early:
            step.events = [event for event in step.events if event.end > start]
        if number == step.number == 1:
            self.finished[0] = Step(0, step.start, start, early, op_device_seconds=step.op_device_seconds)
        step.number, step.start, step.end = number, start, end
        if len(self._durations) > 1:
            step.usual_seconds = median(self._durations) if step.seconds > _SLOW_EXCESS_SECONDS else None
        if number > 1:  # the first step warms up
            self._durations.append(step.seconds)
        step.stretch_seconds = self._stretch(step)
        self.finished[number] = step
        self.open = Step(number + 1, end, end)

    def _stretch(self, step: Step) -> float | None:
        """The step's `stretch_seconds`, or None if the first of those steps was not seen. See `sampling`."""
        level = (step.number & -step.number).bit_length() - 1
        if step.number == 1:
            self._stretch_ends = dict.fromkeys(range(64), (0, step.start))
        number, ended = self._stretch_ends.get(level, (step.number, 0.0))
        for lower in range(level + 1):
            self._stretch_ends[lower] = step.number, step.end
        if not level:
            return step.seconds
        return step.end - ended if number == step.number - (1 << level) else None
