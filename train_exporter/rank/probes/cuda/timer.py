"""Times the training stream with CUDA events, which are recorded without waiting and read a step or more later.

Events cut the stream into segments, each with one activity: computing, waiting for peers, or neither, as in the wait
for a batch. Segments are added up over a window, which is usually one step. A window is timed whole or not at all.

A collective gets its duration in one of three ways:
- One that runs on the training stream is a segment.
- One that runs on another stream, as FSDP's do, has an event on each side of it.
- An asynchronous one lasts from its launch to the end of the wait for it, provided that the wait held the stream up.
  For DDP's last bucket, that wait is the end of the backward pass.

We never switch on the backends' own timing. With it, torch 2.16 keeps each op's tensors until its watchdog has seen
the op, which takes GPU memory and makes compiled CUDA graphs raise.
"""

from collections import deque
from collections.abc import Sequence
from random import Random
from time import monotonic
from typing import Any, Protocol

from train_exporter.board import layout
from train_exporter.board.layout import DEVICE_HISTOGRAMS, HISTOGRAM_SLOTS
from train_exporter.model.vocabulary import EVENT_DEVICE_OP, EVENT_DEVICE_STEP
from train_exporter.rank.probes.cuda.runtime import Runtime
from train_exporter.rank.recorder import Recorder

# The kinds of entry that wait to be read: a segment with one of the three activities, an op on another stream, the
# time from an op's launch to the start of the wait for it, and the end of a window.
COMPUTING, WAITING, NEITHER, _SIDE_STREAM, _OVERLAP, _WINDOW_END = range(6)
FUNCTIONAL = 0  # the key for the latest functional collective, whose Work never reaches Python

# Under device_timing=auto, each window earns an allowance of CPU time, and windows go untimed while it is overspent.
# The fixed allowance pays for an ordinary step, and is held between these shares of the window's length.
_ALLOWANCE_SECONDS, _LEAST_SHARE, _MOST_SHARE = 0.0008, 0.002, 0.01
_SECONDS_PER_EVENT = 8e-6  # the CPU time to record an event and read it later
_MOST_CREDIT_SECONDS = 0.02
_MOST_UNREAD, _MOST_LAUNCHES = 16384, 64
# If a wait was shorter than the first figure, the op may have ended at any time since its launch. Its duration is then
# known only if the launch was less than the second figure ago.
_REAL_WAIT_SECONDS, _BRIEF_OVERLAP_SECONDS = 0.0002, 0.001


class TimedOp(Protocol):
    kind: int
    began: float
    work: Any


class Timer:
    """Only `read` may be called from another thread than the loop's."""

    def __init__(self, runtime: Runtime, recorder: Recorder, every_step: bool) -> None:
        self._runtime, self._recorder, self._every_step = runtime, recorder, every_step
        self._free_events: list[int] = []
        self._unread: deque[tuple[int, int, int, Any]] = deque()  # each entry's kind, two events, and ops
        self._credit, self._random = _MOST_CREDIT_SECONDS, Random()
        self._stepped_at, self._step_seconds = monotonic(), 0.0
        # The present window.
        self.running = False  # it is being timed
        self.stream = -1
        self.window_began = 0.0
        self.events = 0
        self.activity = COMPUTING
        self.has_ops_elsewhere = False  # collectives have run on other streams
        self.has_unseen_waits = False  # some waiting cannot be told from computing
        self._saw_wait = False
        self._segment_start = 0
        self._launches: dict[int, tuple[Sequence[TimedOp], int]] = {}  # ops not yet waited for, with an event at each
        self._backward_launch = 0  # an event at the pass's latest asynchronous op, if no segment has ended since
        self._bucket: Sequence[TimedOp] = ()  # that op, if it is DDP's
        # The window that is being read.
        self._seconds = [0.0, 0.0, 0.0]  # by activity
        self._overlap_seconds = 0.0

    def record(self, stream: int) -> int:
        event = self._free_events.pop() if self._free_events else self._runtime.new_event()
        if code := self._runtime.record(event, stream):
            self._runtime.check("cudaEventRecord", code)
        self.events += 1
        return event

    def switch(self, activity: int, ops: Sequence[TimedOp] = ()) -> int:
        """Ends the running segment, which is also the end of `ops`, and returns the activity that it had."""
        previous, event = self.activity, self.record(self.stream)
        self._unread.append((previous, self._segment_start, event, ops))
        self._segment_start, self.activity = event, activity
        if self._backward_launch:
            self._free_events.append(self._backward_launch)
            self._backward_launch = 0
        return previous

    def ran_on_side_stream(self, op: TimedOp, start: int, stream: int) -> None:
        self._unread.append((_SIDE_STREAM, start, self.record(stream), (op,)))

    def launched_in_backward(self, bucket: Sequence[TimedOp]) -> None:
        if self._backward_launch:
            self._free_events.append(self._backward_launch)
        self._backward_launch, self._bucket = self.record(self.stream), bucket

    def backward_ended(self) -> None:
        """DDP waits for its buckets in C++, from the launch of the last one to the end of the pass."""
        if launch := self._backward_launch:
            activity = self.activity
            self._unread.append((activity, self._segment_start, launch, ()))
            self.activity, self._segment_start, self._backward_launch = WAITING, launch, 0
            self.switch(activity, self._bucket)
            self._saw_wait = True

    def launched(self, key: int, ops: Sequence[TimedOp]) -> None:
        """`key` will identify the wait for these asynchronous ops. It is the id of their Work, or FUNCTIONAL."""
        self.forget_launch(key)
        if len(self._launches) >= _MOST_LAUNCHES:
            self.forget_launch(next(iter(self._launches)))
        self._launches[key] = ops, self.record(self.stream)

    def forget_launch(self, key: int) -> None:
        if key in self._launches:
            ops, event = self._launches.pop(key)
            ops[0].work = None
            self._free_events.append(event)

    def begin_wait(self, stream: int, key: int | None) -> tuple[int, Sequence[TimedOp]] | None:
        """Call it before `stream` is made to wait for an op, and pass any result to `end_wait`. See `launched`."""
        wait: tuple[int, Sequence[TimedOp]] | None = None
        if self.running and stream == self.stream:
            self._saw_wait, wait = True, (self.switch(WAITING), ())
        if key is not None and key in self._launches:
            ops, launch = self._launches[key]
            # Once a finished op has released its Work, another Work may have the same id.
            if wait and (key == FUNCTIONAL or id(ops[0].work) == key):
                self._unread.append((_OVERLAP, launch, self._segment_start, ()))
                del self._launches[key]
                ops[0].work = None
                return wait[0], ops
            self.forget_launch(key)
        return wait

    def end_wait(self, stream: int, wait: tuple[int, Sequence[TimedOp]]) -> None:
        if self.running:
            self.switch(*wait)

    def next_window(self, stream: int, now: float, keep_timing: bool = True, at_step: bool = False) -> None:
        """Ends the present window, and decides whether the next is timed."""
        if at_step:
            self._stepped_at, self._step_seconds = now, now - self._stepped_at
        was_running, seconds = self.running, now - self.window_began
        if was_running:
            self.switch(self.activity)
        for key in list(self._launches):
            self.forget_launch(key)
        can_afford = self._settle_cost(seconds) or self._every_step
        self.events, self.window_began = 0, now
        self.running = keep_timing and can_afford and len(self._unread) < _MOST_UNREAD
        continues = was_running and self.running and stream == self.stream
        if was_running:
            # If ops ran on other streams and no wait was seen, the waits are hidden in what passed for computing.
            is_valid = (self._saw_wait or not self.has_ops_elsewhere) and not self.has_unseen_waits
            steps = seconds / self._step_seconds if self._step_seconds else 1.0
            last_event = 0 if continues else self._segment_start
            self._unread.append((_WINDOW_END, is_valid, last_event, (self._recorder.slots[layout.STEPS], steps)))
        if self.running and not continues:
            self.stream, self._segment_start = stream, self.record(stream)
        self.has_ops_elsewhere = self._saw_wait = self.has_unseen_waits = False

    def _settle_cost(self, window_seconds: float) -> bool:
        # The jitter keeps the timed steps from falling into line with something that the job does every n steps.
        cost = self.events * _SECONDS_PER_EVENT * (0.5 + self._random.random())
        allowance = min(max(_ALLOWANCE_SECONDS, window_seconds * _LEAST_SHARE), window_seconds * _MOST_SHARE)
        self._credit = min(self._credit + allowance, _MOST_CREDIT_SECONDS) - cost
        return self._credit > 0

    def read(self) -> None:
        """Publishes the times of the events that the GPU has passed, and returns those events to the pool."""
        unread, free, seconds_between = self._unread, self._free_events, self._runtime.seconds_between
        while unread:
            kind, start, end, subject = unread[0]
            if kind == _WINDOW_END:
                self._publish_window(bool(start), *subject)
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
                self._seconds[kind] += seconds
                overlap, self._overlap_seconds = self._overlap_seconds, 0.0
                if subject and (seconds > _REAL_WAIT_SECONDS or overlap < _BRIEF_OVERLAP_SECONDS):
                    self._publish_ops(subject, overlap + seconds)
            unread.popleft()

    def _publish_window(self, is_valid: bool, step: float, steps: float) -> None:
        slots, (computing, waiting, neither) = self._recorder.slots, self._seconds
        self._seconds = [0.0, 0.0, 0.0]
        if is_valid:
            slots[layout.DEVICE_COMPUTE_SECONDS] += computing
            slots[layout.DEVICE_WAIT_SECONDS] += waiting
            slots[layout.DEVICE_TIMED_SECONDS] += computing + waiting + neither
            slots[layout.DEVICE_TIMED_STEPS] += steps
            if self._recorder.tracing:
                self._recorder.board.add_event(EVENT_DEVICE_STEP, computing, waiting, step)

    def _publish_ops(self, ops: Sequence[TimedOp], seconds: float) -> None:
        """Coalesced ops run as one kernel, so each took as long as all."""
        board = self._recorder.board
        for op in ops:
            board.observe(DEVICE_HISTOGRAMS + op.kind * HISTOGRAM_SLOTS, seconds)
            if self._recorder.tracing:
                board.add_event(EVENT_DEVICE_OP, op.began, seconds, op.kind)
