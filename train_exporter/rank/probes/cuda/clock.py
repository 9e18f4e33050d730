"""What the probes call to follow the rank's GPU. It decides when CUDA may be touched, and contains CUDA's errors.

A rank gets a clock when it first shows a CUDA tensor to a collective or an optimizer, so we never create a context.
Nothing is queued or queried during a graph capture. The first error ends the clock for good.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from train_exporter.board.layout import UNTIMED_STEPS
from train_exporter.model.vocabulary import ALL_REDUCE, INPUT, PEERS, SEND
from train_exporter.rank.frames import is_in_distributed_api
from train_exporter.rank.probes.compiling import uncompiled
from train_exporter.rank.probes.cuda.marks import Marks
from train_exporter.rank.probes.cuda.runtime import CudaError, Runtime
from train_exporter.rank.probes.cuda.timer import COMPUTING, NEITHER, WAITING, Timer

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter
    from train_exporter.rank.probes.collectives.op import Op
    from train_exporter.rank.recorder import Recorder

# A loop that takes no steps, such as an evaluation, is cut into turns at this age or with this many events.
_LONGEST_TURN_SECONDS, _MOST_TURN_EVENTS = 10.0, 4096
FUNCTIONAL = 0  # the key of the latest op whose Work stays in C++

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _on_device(
    method: Callable[Concatenate[DeviceClock, int, Arguments], Result],
) -> Callable[Concatenate[DeviceClock, Arguments], Result | None]:
    """Passes the current stream as the first argument. Returns None without a call while CUDA must be left alone."""

    @wraps(method)
    def guarded(self: DeviceClock, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        if self.paused:
            return None
        try:
            # A script that never calls set_device has another device current, on which we must not create a context.
            previous = self._exchange_device(self.index)
            try:
                stream = self._current_stream(self.index)
                # A library may capture without torch's graphs, though never on the default stream.
                return None if stream and self._is_capturing() else method(self, stream, *args, **kwargs)
            finally:
                if previous != self.index:
                    self._restore_device(previous)
        except Exception as error:
            self._give_up(error)
            return None

    return guarded


class DeviceClock:
    def __init__(self, exporter: Exporter, recorder: Recorder, index: int) -> None:
        self._exporter, self._recorder, self.index = exporter, recorder, index
        native = exporter.torch._C
        self._current_stream, self._is_capturing = (
            native._cuda_getCurrentRawStream,
            native._cuda_isCurrentStreamCapturing,
        )
        self._exchange_device, self._restore_device = native._cuda_exchangeDevice, native._cuda_maybeExchangeDevice
        self.paused = False  # a graph is being captured, or the clock has ended
        self._reading = threading.Lock()
        with exporter.torch.cuda.device(index):
            self._runtime = Runtime()
            self.marks = Marks(self._runtime, recorder.board)
            self.timer = Timer(self._runtime, recorder, exporter.settings.device_timing == "on")
            self._stream = self._current_stream(index)  # that of the loop's latest step, pass or batch
            self.timer.turn(self._stream, monotonic())

    def _give_up(self, error: Exception) -> None:
        # The failure of a kernel is the job's own news, which torch is about to report. Its marks stay as evidence.
        if not (isinstance(error, CudaError) and error.device_failed):
            self._exporter.failed("device", error)  # raises what a signal handler raised, and then the clock goes on
            self.marks.withdraw()
        self.paused, self._recorder.device = True, None

    # The loop's own moments.

    @_on_device
    def step_ended(self, stream: int, now: float) -> None:
        timer = self.timer
        self._recorder.slots[UNTIMED_STEPS] += not timer.running
        if timer.doing != COMPUTING:  # a call raised, so that its end was not seen
            timer.doing, timer.is_blurred = COMPUTING, True
        self.marks.add(stream, now)
        self._turn(stream, now, at_step=True)

    @_on_device
    def backward_ended(self, stream: int, now: float) -> None:
        if self.timer.running:
            self.timer.backward_ended()
        self._progress(stream, now)

    @_on_device
    def phase_began(self, stream: int, phase: int) -> None:
        if self.timer.running:
            self.timer.switch(WAITING if phase == PEERS else NEITHER)

    @_on_device
    def phase_ended(self, stream: int, phase: int, now: float) -> None:
        if self.timer.running:
            self.timer.switch(COMPUTING)
        else:
            self.timer.doing = COMPUTING
        if phase == INPUT:
            self._progress(stream, now)

    def _progress(self, stream: int, now: float) -> int:
        self._stream = stream
        self._cut_long_turn(now)
        return self.marks.add(stream, now)

    def _cut_long_turn(self, now: float) -> None:
        if now - self.timer.turned_at > _LONGEST_TURN_SECONDS or self.timer.readings > _MOST_TURN_EVENTS:
            self._turn(self._stream, now)

    def _turn(self, stream: int, now: float, goes_on: bool = True, at_step: bool = False) -> None:
        self._stream = stream
        self.timer.turn(stream, now, goes_on, at_step)
        self._read()

    def _read(self) -> None:
        if self._reading.acquire(blocking=False):
            try:
                self.timer.read()
            finally:
                self._reading.release()

    # Collectives.

    @_on_device
    def op_began(self, stream: int, op: Op, is_async: bool) -> None:
        self.mark_op(stream, op)
        if op.channel.batch is None:
            self._cut_long_turn(op.began)
        timer = self.timer
        if not timer.running:
            return
        if is_async:
            timer.ops_elsewhere = True
            if stream == timer.stream and op.channel.batch is None:
                op.end_timing = partial(self._launched_async, op, not op.issuer)
        elif stream == timer.stream:
            doing = timer.switch(WAITING)
            op.end_timing = lambda *_: timer.switch(doing, (op,))
        else:
            timer.ops_elsewhere, start = True, timer.record(stream)
            op.end_timing = lambda *_: timer.ran_on_side_stream(op, start, stream)

    def mark_op(self, stream: int, op: Op) -> None:
        op.mark = self.marks.add(stream, op.began, op.kind, op.channel.slot, op.position, op.peer, op.size)

    def _launched_async(self, op: Op, by_torch: bool, work: Any, caller: FrameType | None) -> None:
        to_python = is_in_distributed_api(caller)  # then the script gets the Work
        if self._recorder.backward_depth and op.kind < SEND:
            # DDP's reducer calls from C++, and torch's communication hooks call with no frame of the script's.
            is_bucket = op.kind == ALL_REDUCE and by_torch and (to_python or caller is None)
            self.timer.launched_in_backward((op,) if is_bucket else ())
            if is_bucket:
                return
        self._await((op,), work, to_python)

    def _await(self, ops: Sequence[Op], work: Any, to_python: bool) -> None:
        """A Work that the script gets is held until its wait or its end, as long as NCCL itself holds its tensors."""
        if work is not None:
            self.timer.launched(id(work) if to_python else FUNCTIONAL, ops)
            ops[0].work = work if to_python else None

    @_on_device
    def op_launched(self, stream: int, op: Op, work: Any, caller: FrameType | None) -> None:
        end_timing, op.end_timing = op.end_timing, None
        if end_timing is not None and self.timer.running:
            end_timing(work, caller)

    @_on_device
    def batch_launched(self, stream: int, ops: Sequence[Op], work: Any) -> None:
        if self.timer.running and stream == self.timer.stream:
            self._await(ops, work, True)

    @_on_device
    def mark(self, stream: int) -> Callable[[], bool]:
        """A function that tells whether the device has done all that is on the current stream now."""
        return partial(self.marks.is_reached, self.marks.add(stream, monotonic()))

    @_on_device
    def wait_began(self, stream: int, key: int | None = None) -> tuple[int, Sequence[Op]] | None:
        """The current stream is about to be made to wait for an op. Pass a result other than None to `wait_ended`.

        `key` is the id of the op's Work, or FUNCTIONAL, or None if the op is unknown.
        """
        if self.timer.running and stream == self.timer.stream:
            return self.timer.begin_wait(key)
        if key is not None:
            self.timer.forget_launch(key)
        return None

    @_on_device
    def wait_ended(self, stream: int, wait: tuple[int, Sequence[Op]]) -> None:
        if self.timer.running:
            self.timer.switch(*wait)

    # Graphs.

    def capture_began(self) -> None:
        self.paused = True
        if self._reading.acquire(timeout=1.0):  # the housekeeping thread may be in the middle of a question
            self._reading.release()

    def capture_ended(self) -> None:
        self.paused = self._recorder.device is not self

    @_on_device
    def replaying(self, stream: int, ops: Sequence[Op]) -> None:
        """No event or mark can go inside a graph, so its ops count as reached when it starts."""
        self.timer.is_blurred = True
        marked: dict[object, int] = {}
        for op in ops:
            if (lane := (op.channel, op.peer, op.peer >= 0 and op.kind)) not in marked:
                self.mark_op(stream, op)
            op.mark = marked.setdefault(lane, op.mark)

    @_on_device
    def replayed(self, stream: int, now: float) -> Callable[[], bool]:
        return partial(self.marks.is_reached, self._progress(stream, now))

    # Rarer moments.

    @_on_device
    def flush(self, stream: int, goes_on: bool) -> None:
        """Before a backend is destroyed, and at the end."""
        self._turn(stream, monotonic(), goes_on)

    def abandon(self) -> None:
        """In a forked child, where CUDA must not be called, not even by the destructor of a Work that we keep."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.paused, self._recorder.device = True, None

    def ask(self, now: float) -> None:
        """On the housekeeping thread, once the rank is nearly overdue: is its stream busy, and what has it passed?"""
        if not self._reading.acquire(blocking=False):
            return
        try:
            if not self.paused:
                self._runtime.prepare_side_thread(self.index)
                self.timer.read()
                self.marks.ping(self._stream, now)
        except Exception as error:
            self._give_up(error)
        finally:
            self._reading.release()


def start(exporter: Exporter, recorder: Recorder, index: int) -> None:
    """`index` is a device on which the rank has tensors."""
    torch = exporter.torch
    if recorder.tried_device or exporter.settings.device_timing == "off" or torch.version.cuda is None:
        return
    if recorder.captured is None:
        recorder.tried_device = True
        with exporter.guard("device"):
            recorder.device = DeviceClock(exporter, recorder, index)


def install(exporter: Exporter, torch: Any) -> None:
    """FSDP runs its collectives on streams of its own, and makes the training stream wait for their events."""
    stream_type = torch.cuda.Stream
    wait_event = stream_type.wait_event

    @uncompiled
    @wraps(wait_event)
    def wait(stream: Any, *args: Any, **kwargs: Any) -> Any:
        clock = exporter.recorder and exporter.recorder.device
        timer = clock and clock.timer
        if not (clock and timer and timer.running and timer.ops_elsewhere and stream.cuda_stream == timer.stream):
            return wait_event(stream, *args, **kwargs)
        began = clock.wait_began()
        try:
            return wait_event(stream, *args, **kwargs)
        finally:
            if began is not None:
                clock.wait_ended(began)

    exporter.patches.replace(stream_type, "wait_event", wait)
