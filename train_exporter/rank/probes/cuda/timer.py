"""Times the training stream with CUDA events, which are recorded without waiting and read a step or more later.

Events cut the stream into stretches: the rank's own work, waits for peers, and stretches that are neither, such as the
wait for a batch. A collective that runs on the stream is one such stretch. One on another stream gets two events of
its own. An asynchronous op lasts from its launch to the end of the wait for it, if that wait held the stream up. For
DDP's last bucket, that is the end of the backward pass.

The backends' own timing is never switched on. With it, torch 2.16 keeps every op's tensors until its watchdog has
looked, which takes GPU memory and makes compiled CUDA graphs raise.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from random import Random
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board import layout
from train_exporter.board.layout import DEVICE_HISTOGRAMS, EVENT_DEVICE_OP, EVENT_DEVICE_STEP, HISTOGRAM_SLOTS
from train_exporter.rank.probes.cuda.runtime import Runtime

if TYPE_CHECKING:
    from train_exporter.rank.probes.collectives.op import Op
    from train_exporter.rank.recorder import Recorder

COMPUTING, WAITING, NEITHER = range(3)
_SIDE_STREAM, _OVERLAP, _TURN = 3, 4, 5

# Under device_timing=auto, steps go untimed as far as is needed to keep the timer's cost to an allowance: a fixed time
# for each step, which lets an ordinary step always be timed, held between these shares of the step.
_ALLOWANCE_SECONDS, _LEAST_SHARE, _MOST_SHARE = 0.0008, 0.002, 0.01
_READING_SECONDS = 8e-6  # of CPU, to record an event and to read it later
_MOST_CREDIT_SECONDS = 0.02
_MOST_UNREAD = 16384
# After a wait this short, the op may have ended at any time since its launch. That is a duration only if it was brief.
_REAL_WAIT_SECONDS, _BRIEF_OVERLAP_SECONDS = 0.0002, 0.001
_MOST_LAUNCHES = 64


class Timer:
    """A turn is the unit that is timed or not: usually a step. Only `read` may be called from another thread."""

    def __init__(self, runtime: Runtime, recorder: Recorder, every_step: bool) -> None:
        self._runtime, self._recorder, self._every_step = runtime, recorder, every_step
        self.stream = -1  # the training stream
        self.running = False  # this turn is being timed
        self.doing = COMPUTING
        self.turned_at = 0.0
        self.unread: deque[tuple[int, int, int, Any]] = deque()  # kind of stretch, its two events, and its ops
        # Whether ops have run on other streams in this turn, and whether the training stream was seen to wait for one.
        self.ops_elsewhere = self.saw_wait = False
        self._free: list[int] = []
        self._last = 0  # the event at which the running stretch began
        self._launch = 0  # an event at the backward pass's latest asynchronous op, if no other has followed it
        self._bucket: Sequence[Op] = ()  # that op, if it is DDP's
        self.readings = 0  # in this turn
        self.is_blurred = False  # some of this turn's waits cannot be told from its work
        self._credit, self._random = _MOST_CREDIT_SECONDS, Random()
        self._stepped_at, self._step_seconds = monotonic(), 0.0
        self._launches: dict[int, tuple[Sequence[Op], int]] = {}  # not yet waited for, with the event at each
        self._overlap_seconds = 0.0  # of the op whose wait is read next
        self._seconds = [0.0, 0.0, 0.0]  # of the turn that is being read

    def record(self, stream: int) -> int:
        event = self._free.pop() if self._free else self._runtime.new_event()
        if code := self._runtime.record(event, stream):
            self._runtime.check("cudaEventRecord", code)
        self.readings += 1
        return event

    def switch(self, doing: int, ops: Sequence[Op] = ()) -> int:
        """Ends the running stretch, with which `ops` ended if any are given, and returns what kind it was."""
        did, event = self.doing, self.record(self.stream)
        self.unread.append((did, self._last, event, ops))
        self._last, self.doing = event, doing
        if self._launch:
            self._free.append(self._launch)
            self._launch = 0
        return did

    def ran_on_side_stream(self, op: Op, start: int, stream: int) -> None:
        self.unread.append((_SIDE_STREAM, start, self.record(stream), (op,)))

    def launched_in_backward(self, bucket: Sequence[Op]) -> None:
        if self._launch:
            self._free.append(self._launch)
        self._launch, self._bucket = self.record(self.stream), bucket

    def backward_ended(self) -> None:
        """DDP waits for its buckets in C++, from the launch of the last one to the end of the pass."""
        if launch := self._launch:
            self.unread.append((self.doing, self._last, launch, ()))
            doing, self.doing, self._last, self._launch = self.doing, WAITING, launch, 0
            self.switch(doing, self._bucket)
            self.saw_wait = True

    def launched(self, key: int, ops: Sequence[Op]) -> None:
        """`key` tells the wait for these ops from others."""
        self.forget_launch(key)
        if len(self._launches) >= _MOST_LAUNCHES:
            self.forget_launch(next(iter(self._launches)))
        self._launches[key] = ops, self.record(self.stream)

    def forget_launch(self, key: int) -> None:
        if (launch := self._launches.pop(key, None)) is not None:
            ops, event = launch
            ops[0].work = None
            self._free.append(event)

    def begin_wait(self, key: int | None) -> tuple[int, Sequence[Op]]:
        """Returns the arguments for the `switch` that ends it."""
        self.saw_wait, doing = True, self.switch(WAITING)
        if key is None or (launch := self._launches.pop(key, None)) is None:
            return doing, ()
        ops, event = launch
        is_same = not key or id(ops[0].work) == key  # once the Work has been let go, another may have its id
        ops[0].work = None
        if not is_same:
            self._free.append(event)
            return doing, ()
        self.unread.append((_OVERLAP, event, self._last, ()))
        return doing, ops

    def turn(self, stream: int, now: float, goes_on: bool = True, at_step: bool = False) -> None:
        """Ends one turn, and decides whether the next is timed."""
        if at_step:
            self._stepped_at, self._step_seconds = now, now - self._stepped_at
        was_running = self.running
        if was_running:
            self.switch(self.doing)
        for key in list(self._launches):
            self.forget_launch(key)
        # The jitter keeps the sample from falling into step with something that the job does every so many steps.
        cost = self.readings * _READING_SECONDS * (0.5 + self._random.random())
        seconds = now - self.turned_at
        allowance = min(max(_ALLOWANCE_SECONDS, seconds * _LEAST_SHARE), seconds * _MOST_SHARE)
        self._credit = min(self._credit + allowance, _MOST_CREDIT_SECONDS) - cost
        self.readings, self.turned_at = 0, now
        self.running = goes_on and (self._every_step or self._credit > 0) and len(self.unread) < _MOST_UNREAD
        continues = was_running and self.running and stream == self.stream
        if was_running:
            # If no wait was seen for ops on other streams, the waits are somewhere in what passed for compute.
            trusted = (self.saw_wait or not self.ops_elsewhere) and not self.is_blurred
            steps = seconds / self._step_seconds if self._step_seconds else 1.0
            place = self._recorder.slots[layout.STEPS], steps
            self.unread.append((_TURN, trusted, 0 if continues else self._last, place))
        if self.running and not continues:
            self.stream, self._last = stream, self.record(stream)
        self.ops_elsewhere = self.saw_wait = self.is_blurred = False

    def read(self) -> None:
        """Takes in what the device has passed."""
        unread, free, totals = self.unread, self._free, self._seconds
        seconds_between = self._runtime.seconds_between
        while unread:
            kind, start, end, subject = unread[0]
            if kind == _TURN:
                self._publish_turn(bool(start), *subject)
                if end:
                    free.append(end)
            elif (seconds := seconds_between(start, end)) is None:
                break
            elif kind == _OVERLAP:
                free.append(start)
                self._overlap_seconds = seconds
            elif kind == _SIDE_STREAM:
                free += start, end
                self._publish_ops(subject, seconds)
            else:
                free.append(start)
                totals[kind] += seconds
                overlap, self._overlap_seconds = self._overlap_seconds, 0.0
                if subject and (seconds > _REAL_WAIT_SECONDS or overlap < _BRIEF_OVERLAP_SECONDS):
                    self._publish_ops(subject, overlap + seconds)
            unread.popleft()

    def _publish_turn(self, trusted: bool, step: float, steps: float) -> None:
        slots, (computing, waiting, neither) = self._recorder.slots, self._seconds
        self._seconds[:] = 0.0, 0.0, 0.0
        if trusted:
            slots[layout.DEVICE_COMPUTE_SECONDS] += computing
            slots[layout.DEVICE_WAIT_SECONDS] += waiting
            slots[layout.DEVICE_TIMED_SECONDS] += computing + waiting + neither
            slots[layout.DEVICE_TIMED_STEPS] += steps
            if self._recorder.tracing:
                self._recorder.board.add_event(EVENT_DEVICE_STEP, computing, waiting, step)

    def _publish_ops(self, ops: Sequence[Op], seconds: float) -> None:
        """The ops of a batch run as one, so each took as long as the batch."""
        board = self._recorder.board
        for op in ops:
            board.observe(DEVICE_HISTOGRAMS + op.kind * HISTOGRAM_SLOTS, seconds)
            if self._recorder.tracing:
                board.add_event(EVENT_DEVICE_OP, op.began, seconds, op.kind)
