"""Reads a rank's loss, gradient norm and overflow flags, and passes them to `Streaks` in the order they were made."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import isfinite
from numbers import Real
from time import monotonic
from typing import Any
from weakref import ref

from train_exporter.board.layout import BACKWARD_PASSES, STEPS
from train_exporter.rank import torch_compat
from train_exporter.rank.context import Context
from train_exporter.rank.frames import describe_stack
from train_exporter.rank.probes import device
from train_exporter.rank.probes.cuda.clock import DeviceClock
from train_exporter.rank.probes.cuda.copies import Copy
from train_exporter.rank.probes.numerics.scalars import CPU, Scalars
from train_exporter.rank.probes.numerics.streaks import GRAD_NORM, LOSS, Frames, Moment, Streaks
from train_exporter.rank.recorder import Recorder

_MOST_WAITING = 1024
_MOST_FRAMES = 32

Reading = float | Copy | None


def _nothing() -> None:
    return None


class Follower:
    """It keeps no tensor, and so no graph, alive."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._context, self._recorder, self._slots = context, recorder, recorder.slots
        self._scalars = None if context.torch is None else Scalars(context.torch)
        self._streaks = Streaks(recorder.board)
        self._waiting: deque[tuple[Callable[..., None], Moment, Sequence[Reading]]] = deque()
        self._delivering = threading.Lock()  # the housekeeping thread delivers too, in case that the loop has stopped
        self._frames: Frames | None = None
        self._manual_loss = self._sought_clock = False
        self._as_it_is = True  # no loss has been scaled or given by hand, so a backward pass can take the shortest way
        # What is known of loss scaling.
        self._scaler: Callable[[], Any] = _nothing
        self._scaled: Callable[[], Any] = _nothing  # the latest result of scaling a loss
        self._unscaled: tuple[bool, Reading] = True, None  # that loss, after whether it is whole
        self._scaled_passes = 0  # backward passes to come that are taken to be scaled
        self._saw_scaling = False  # since the scaler's last update
        self._passes_at_update = 0.0
        self._scales_unseen = False  # the scaler scales where we cannot see it, as a subclass's own method may
        self._in_engine = False  # DeepSpeed is running the backward pass of `_unscaled`

    def backward_began(self, outputs: Sequence[Any]) -> None:
        """The backward probe calls this, with the tensors that `torch.autograd.backward` was given."""
        if self._as_it_is and len(outputs) == 1 and self._store_if_usual(LOSS, outputs[0]):
            return
        streaks, scalars = self._streaks, self._scalars
        self._frames = describe_stack(sys._getframe(2), _MOST_FRAMES) if streaks.needs_frames else None
        if self._manual_loss or len(outputs) != 1 or scalars is None:
            return
        loss = outputs[0]
        if self._in_engine or loss is self._scaled():
            self._scaled_passes, self._in_engine = max(self._scaled_passes - 1, 0), False
            self._take_loss(*self._unscaled)
        elif (value := self._read(loss)) is None or (scalars.has_dimensions(loss) and _has_given_gradients()):
            return
        elif self._scaled_passes or self._scales_unseen:
            self._scaled_passes = max(self._scaled_passes - 1, 0)
            scaler = self._scaler()
            scale = 1.0 if scaler is None else self._read(torch_compat.scale_of(scaler))
            self._submit(streaks.loss, scalars.is_whole(loss), value, scale)
        else:
            self._take_loss(scalars.is_whole(loss), value)

    def _store_if_usual(self, slot: int, tensor: Any) -> bool:
        """The way of nearly every number on the CPU. It makes few calls, since a step leaves the caches cold."""
        if not self._streaks.calm or self._waiting or self._scalars is None:
            return False
        value = self._scalars.read_usual(tensor)
        if value is None or value - value != 0.0:  # it is not finite
            return False
        self._slots[slot] = value
        return True

    def _take_loss(self, whole: bool, value: Reading) -> None:
        if whole and self._is_plain(value):
            self._slots[LOSS] = value
        else:
            self._submit(self._streaks.loss, whole, value)

    def given_loss(self, loss: Any) -> None:
        """`train_exporter.step` calls this, just before it ends the step."""
        if self._scalars is None and self._context.torch is not None:
            self._scalars = Scalars(self._context.torch)
        if not isinstance(loss, Real) and not (self._scalars and isinstance(loss, self._scalars.tensor_type)):
            raise TypeError(f"loss is a {type(loss).__name__}, but must be a number or a tensor")
        if (value := self._read_any(loss)) is not None:
            if self._streaks.needs_frames and not self._frames:
                self._frames = describe_stack(sys._getframe(1), _MOST_FRAMES)
            self._manual_loss, self._as_it_is = True, False
            self._take_loss(self._is_whole(loss), value)

    def norm(self, norm: Any, at: Moment | None = None) -> None:
        if self._store_if_usual(GRAD_NORM, norm):
            return
        value = self._read_any(norm)
        if self._is_whole(norm) and self._is_plain(value):
            self._slots[GRAD_NORM] = value
        elif value is not None:
            scaler = self._scaler()
            scale = None if scaler is None else self._scale_if_needed(torch_compat.scale_of(scaler), value)
            self._submit(self._streaks.norm, self._is_whole(norm), value, scale, at=at)

    def scaled(self, scaler: Any, loss: Any, result: Any) -> None:
        """`scaler` is None if the scale cannot be asked for."""
        self._as_it_is = False
        if scaler is not None:
            self._scaler, self._saw_scaling, self._scales_unseen = ref(scaler), True, False
            self._scaled_passes += len(loss) if type(loss) in (list, tuple) else 1
        if not self._manual_loss and (value := self._read(loss)) is not None:
            self._scaled, self._unscaled = ref(result), (self._is_whole(loss), value)

    def engine_backward(self, loss: Any) -> None:
        """DeepSpeed is about to scale this loss in a way of its own, and run its backward pass. None ends that."""
        self._in_engine, self._as_it_is = loss is not None, False
        if self._in_engine and not self._manual_loss:
            self._unscaled = self._is_whole(loss), self._read(loss)

    def scaler_stepped(self, scaler: Any, optimizer: Any, before: Moment) -> None:
        if before.backward_passes != self._passes_at_update:  # one loss may serve several optimizers
            self._scales_unseen, self._passes_at_update = not self._saw_scaling, before.backward_passes
        self._scaler, self._scaled_passes, self._saw_scaling, self._as_it_is = ref(scaler), 0, False, False
        was_called = self._recorder.optimizer_calls != before.optimizer_calls
        if was_called and not torch_compat.skips_by_itself(optimizer):
            overflowed: Reading = 0.0
        else:
            overflowed = self._read_any(torch_compat.overflow_flag(scaler, optimizer))
            # An optimizer whose calls we do not see would otherwise pass for one that is never called.
            if not was_called and type(overflowed) is not float and before.optimizer_calls:
                overflowed = 1.0
        self.update(before, overflowed, torch_compat.scale_of(scaler))

    def update(self, before: Moment, overflowed: Reading, scale: Any) -> None:
        """A loss scaler has made or skipped the update that it was asked for at `before`."""
        if overflowed == 0 and self._streaks.calm and not self._waiting:
            return
        moment = replace(before, optimizer_calls=self._recorder.optimizer_calls)
        self._submit(self._streaks.scaled_update, overflowed, self._scale_if_needed(scale, overflowed), at=moment)

    def _scale_if_needed(self, scale: Any, reading: Reading) -> Reading:
        """The scale tells whether a skip is futile. On a GPU, it is not worth a copy while all is well."""
        return None if type(reading) is Copy and self._streaks.calm else self._read_any(scale)

    def moment(self) -> Moment:
        slots = self._slots
        calls = self._recorder.optimizer_calls
        return Moment(monotonic(), int(slots[STEPS]) + 1, calls, slots[BACKWARD_PASSES], self._frames)

    def _is_plain(self, value: Reading) -> bool:
        """Whether the value only has to be stored, as in nearly every step on the CPU."""
        return type(value) is float and isfinite(value) and self._streaks.calm and not self._waiting

    def _is_whole(self, value: Any) -> bool:
        return self._scalars is None or self._scalars.is_whole(value)

    def _read(self, tensor: Any, may_start_clock: bool = False) -> Reading:
        if (scalars := self._scalars) is None:
            return None
        if (usual := scalars.read_usual(tensor)) is not None or (location := scalars.locate(tensor)) is None:
            return usual
        index, address, size, read = location
        if index == CPU:
            return read(address)
        if may_start_clock and not self._sought_clock and DeviceClock not in self._recorder.parts:
            self._sought_clock = True  # an optimizer's first call starts it, but every update may be skipped
            device.follow_gpu(self._context, self._recorder, index)
        clock = self._recorder.part(DeviceClock)
        if clock is None or clock.index != index:
            return None
        return clock.on_stream(clock.copies.start, address, size, read)

    def _read_any(self, value: Any) -> Reading:
        is_tensor = self._scalars is not None and isinstance(value, self._scalars.tensor_type)
        return float(value) if not is_tensor and isinstance(value, Real) else self._read(value, may_start_clock=True)

    def _submit(self, take: Callable[..., None], *readings: Reading, at: Moment | None = None) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append((take, at or self.moment(), readings))
        self.deliver()

    def deliver(self, now: float = 0.0) -> None:
        """Passes on the numbers that have arrived. It only reads host memory, so any thread may call it at any time."""
        waiting = self._waiting
        if not waiting or not self._delivering.acquire(blocking=False):
            return
        try:
            has_clock = self._recorder.part(DeviceClock) is not None  # once it has stopped, no more may arrive
            while waiting:
                take, moment, readings = waiting[0]
                if has_clock and any(type(each) is Copy and not each.has_arrived() for each in readings):
                    break
                try:
                    take(moment, *(each.value if isinstance(each, Copy) else each for each in readings))
                finally:
                    waiting.popleft()
        finally:
            self._delivering.release()


def _has_given_gradients() -> bool:
    """A pipeline stage's output may hold one number too. It is no loss, and the next stage gives its gradient."""
    frame: Any = sys._getframe(3)
    while frame is not None and "grad_tensors" not in frame.f_code.co_varnames:  # another tool may wrap ours
        frame = frame.f_back
    given = frame and frame.f_locals.get("grad_tensors")
    return any(each is not None for each in (given if type(given) in (list, tuple) else [given]))


def install(context: Context, recorder: Recorder) -> None:
    recorder.parts[Follower] = follower = Follower(context, recorder)
    recorder.tasks.append(("steps", follower.deliver))
    recorder.on_close.append(follower.deliver)
