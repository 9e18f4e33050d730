"""The way to a rank's GPU: it decides when CUDA may be called, and keeps CUDA's errors away from training.

A rank gets a clock when it first passes a CUDA tensor to a collective or an optimizer, so we never create a context.
Nothing is queued or queried during a graph capture, which that would break. The first error stops the clock for good.
"""

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from train_exporter.board.layout import UNTIMED_STEPS
from train_exporter.model.vocabulary import INPUT, PEERS
from train_exporter.rank import torch_compat
from train_exporter.rank.context import Context
from train_exporter.rank.probes.cuda.copies import Copies
from train_exporter.rank.probes.cuda.marks import Marks
from train_exporter.rank.probes.cuda.runtime import CudaError, Runtime
from train_exporter.rank.probes.cuda.timer import COMPUTING, NEITHER, WAITING, Timer
from train_exporter.rank.recorder import Recorder

# A loop that takes no steps, such as an evaluation, starts a new timing window at this age or with this many events.
_LONGEST_WINDOW_SECONDS, _MOST_WINDOW_EVENTS = 10.0, 4096

Result = TypeVar("Result")


class DeviceClock:
    """Methods whose first argument is `stream` call CUDA, and must be run through `on_stream`."""

    def __init__(self, context: Context, recorder: Recorder, index: int) -> None:
        self._context, self._recorder, self.index = context, recorder, index
        self._current_stream, self._is_capturing = torch_compat.CURRENT_STREAM.get(), torch_compat.IS_CAPTURING.get()
        self._exchange_device = torch_compat.EXCHANGE_DEVICE.get()
        self._restore_device = torch_compat.RESTORE_DEVICE.get()
        self._paused = False  # a graph is being captured, or the clock has stopped
        self._reading = threading.Lock()  # held by the thread that is reading the timer's events
        with context.torch.cuda.device(index):
            self._runtime = Runtime()
            self.marks = Marks(self._runtime, recorder.board)
            self.copies = Copies(self._runtime, self.marks.host_address)
            self.timer = Timer(self._runtime, recorder, context.settings.device_timing == "on")
            self._stream = self._current_stream(index)  # the stream of the loop's latest step, pass or batch
            self.timer.next_window(self._stream, monotonic())
        recorder.on_step_ended.append(partial(self.on_stream, self._step_ended))
        recorder.on_backward_ended.append(partial(self.on_stream, self._backward_ended))
        recorder.on_phase_began.append(partial(self.on_stream, self._phase_began))
        recorder.on_phase_ended.append(partial(self.on_stream, self._phase_ended))
        recorder.on_close.append(partial(self.flush, keep_timing=False))
        recorder.on_fork.append(self._stop)
        recorder.on_request["ping_device"] = self._ping

    def on_stream(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Calls `action(current_stream, *args)` on the rank's GPU. While CUDA must be left alone, it returns None."""
        if self._paused:
            return None
        try:
            # If the script never calls set_device, another GPU is current, and we must not create a context there.
            previous = self._exchange_device(self.index)
            try:
                stream = self._current_stream(self.index)
                # A library may capture a graph without telling torch, though never on the default stream, which is 0.
                return None if stream and self._is_capturing() else action(stream, *args)
            finally:
                if previous != self.index:
                    self._restore_device(previous)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        # When one of the job's kernels has failed, torch is about to report it, and the marks stay as evidence.
        if not (isinstance(error, CudaError) and error.device_failed):
            self._context.failed("device", error)  # this re-raises a signal handler's exception, and the clock runs on
            self.marks.withdraw()
        self._stop()

    def _stop(self) -> None:
        self._paused = True
        self._recorder.parts[DeviceClock] = None

    def _step_ended(self, stream: int, now: float) -> None:
        self._recorder.slots[UNTIMED_STEPS] += not self.timer.running
        if self.timer.activity != COMPUTING:  # a call raised, so the end of its wait was never recorded
            self.timer.activity, self.timer.has_unseen_waits = COMPUTING, True
        self.marks.add(stream, now)
        self._next_window(stream, now, at_step=True)

    def _backward_ended(self, stream: int, now: float) -> None:
        if self.timer.running:
            self.timer.backward_ended()
        self.mark_progress(stream, now)

    def _phase_began(self, stream: int, phase: int) -> None:
        if self.timer.running:
            self.timer.switch(WAITING if phase == PEERS else NEITHER)

    def _phase_ended(self, stream: int, phase: int, now: float) -> None:
        if self.timer.running:
            self.timer.switch(COMPUTING)
        self.timer.activity = COMPUTING
        if phase == INPUT:
            self.mark_progress(stream, now)

    def mark_progress(self, stream: int, now: float) -> int:
        self._stream = stream
        self.end_window_if_long(now)
        return self.marks.add(stream, now)

    def end_window_if_long(self, now: float) -> None:
        if now - self.timer.window_began > _LONGEST_WINDOW_SECONDS or self.timer.events > _MOST_WINDOW_EVENTS:
            self._next_window(self._stream, now)

    def _next_window(self, stream: int, now: float, keep_timing: bool = True, at_step: bool = False) -> None:
        self._stream = stream
        self.timer.next_window(stream, now, keep_timing, at_step)
        if self._reading.acquire(blocking=False):
            try:
                self.timer.read()
            finally:
                self._reading.release()

    def flush(self, keep_timing: bool) -> None:
        """Publishes the times that have arrived, before a backend is destroyed or the rank ends."""
        self.on_stream(self._next_window, monotonic(), keep_timing)

    def capture_began(self) -> None:
        self._paused = True
        if self._reading.acquire(timeout=1.0):  # the housekeeping thread may be inside `_ping`
            self._reading.release()

    def capture_ended(self) -> None:
        self._paused = self._recorder.part(DeviceClock) is not self

    def _ping(self, now: float) -> None:
        """Shows whether the stream is busy. The housekeeping thread calls this once the rank is nearly overdue."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            if not self._paused:
                self._runtime.prepare_side_thread(self.index)
                self.timer.read()
                self.marks.ping(self._stream, now)
        except Exception as error:
            self._give_up(error)
        finally:
            self._reading.release()


class Capture(list[Any]):
    """While a CUDA graph is being captured, the recorder has this part, with an entry for each op in the graph."""


def start_clock(context: Context, recorder: Recorder, index: int) -> None:
    """Tries once to start a clock for a GPU on which the rank has tensors."""
    if DeviceClock in recorder.parts or Capture in recorder.parts:
        return
    if context.settings.device_timing != "off" and context.torch.version.cuda is not None:
        recorder.parts[DeviceClock] = None
        with context.guard("device"):
            recorder.parts[DeviceClock] = DeviceClock(context, recorder, index)
