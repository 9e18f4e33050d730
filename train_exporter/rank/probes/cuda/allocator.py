"""Publishes the totals of torch's GPU allocator, about once a second. A reading takes some 20 µs and no device time.

It runs on the training thread at the end of a step, when the activations are gone. Another thread could wait for the
allocator's lock while it holds the GIL. The allocator's peak is the job's to reset, and may date from start-up, so
the next backward pass is also read as it begins, when the activations are there.
"""

from math import inf
from typing import Any

from train_exporter.board import layout
from train_exporter.model.vocabulary import INPUT
from train_exporter.rank.context import Context
from train_exporter.rank.probes.cuda.clock import DeviceClock
from train_exporter.rank.recorder import Recorder

_PERIOD_SECONDS = 1.0
_WITHOUT_STEPS_SECONDS = 2.0  # a loop that is this late with a step, such as an evaluation, is read at its batches
_LIMIT_SECONDS = 10.0  # some releases of torch ask the driver for the fraction


class _Allocator:
    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._context, self._recorder = context, recorder
        self._due_at = self._limit_due_at = 0.0
        self._peak: int | None = None
        self._with_activations: int | None = 0  # None while that reading is due

    def step_ended(self, now: float) -> None:
        if now >= self._due_at:
            self._due_at = now + _PERIOD_SECONDS
            if clock := self._recorder.part(DeviceClock):  # it knows the GPU, and keeps us out of graph captures
                clock.on_stream(self._read, clock.index, now)

    def backward_began(self) -> None:
        if self._with_activations is None:
            self._with_activations = 0
            if clock := self._recorder.part(DeviceClock):
                clock.on_stream(self._read_activations, clock.index)

    def _read_activations(self, stream: int, index: int) -> None:
        stats = self._context.torch.cuda.memory_stats_as_nested_dict(index)
        self._with_activations = stats["allocated_bytes"]["all"]["current"]

    def phase_ended(self, phase: int, now: float) -> None:
        if now >= self._due_at and phase == INPUT and now - self._recorder.step_began > _WITHOUT_STEPS_SECONDS:
            self.step_ended(now)

    def _read(self, stream: int, index: int, now: float) -> None:
        cuda, slots = self._context.torch.cuda, self._recorder.slots
        try:
            stats = cuda.memory_stats_as_nested_dict(index)
            if now >= self._limit_due_at:
                self._limit_due_at = now + _LIMIT_SECONDS
                slots[layout.DEVICE_LIMIT_BYTES] = _limit_bytes(cuda, index)
            allocated = stats["allocated_bytes"]["all"]
            slots[layout.DEVICE_ALLOCATED_BYTES] = allocated["current"]
            is_new_peak = self._peak not in (None, allocated["peak"])
            slots[layout.DEVICE_PEAK_BYTES] = allocated["peak"] if is_new_peak else self._with_activations or 0
            self._peak, self._with_activations = allocated["peak"], None
            slots[layout.DEVICE_RESERVED_BYTES] = stats["reserved_bytes"]["all"]["current"]
            slots[layout.DEVICE_MEMORY_AT] = now
        except Exception as error:
            if not (isinstance(error, RuntimeError) and "getDeviceStats" in str(error)):  # a pluggable allocator
                self._context.failed("device", error)
            self._due_at, slots[layout.DEVICE_MEMORY_AT] = inf, 0.0


def _limit_bytes(cuda: Any, index: int) -> float:
    get_fraction = getattr(cuda, "get_per_process_memory_fraction", None)  # from torch 2.6
    fraction = get_fraction(index) if get_fraction and cuda.get_allocator_backend() == "native" else 1.0
    return float(cuda.get_device_properties(index).total_memory * fraction)


def follow_allocator(context: Context, recorder: Recorder) -> None:
    """Call it once the rank's clock may have started. A rank with no GPU never pays for the callbacks."""
    if recorder.part(DeviceClock) and _Allocator not in recorder.parts:
        recorder.parts[_Allocator] = allocator = _Allocator(context, recorder)
        recorder.on_step_ended.append(allocator.step_ended)
        recorder.on_backward_began.append(allocator.backward_began)
        recorder.on_phase_ended.append(allocator.phase_ended)
