"""What all probes of a rank share: its board, its phase, its steps and its progress."""

from __future__ import annotations

from collections.abc import Callable
from threading import Thread, get_ident, get_native_id
from time import monotonic
from typing import TYPE_CHECKING

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.layout import (
    EVENT_PHASE,
    EVENT_STEP,
    PHASE,
    PHASE_SECONDS,
    PHASE_SINCE,
    PROGRESS_AT,
    STEP_AT,
    STEP_HISTOGRAM,
    STEPS,
)
from train_exporter.model.vocabulary import COMPUTE, PEERS, STARTUP

if TYPE_CHECKING:
    from train_exporter.rank.probes.collectives.ledger import Ledger
    from train_exporter.rank.probes.collectives.op import Captured
    from train_exporter.rank.probes.cuda.clock import DeviceClock


class Recorder:
    """Phases follow the training thread alone: the one that last ran a backward pass or took a step."""

    def __init__(self, board: Board, started_at: float, tracing: bool) -> None:
        self.board = board
        self.slots = slots = board.slots
        self.tracing = tracing  # keep every event, and not only collectives
        self.ledger: Ledger | None = None
        self.device: DeviceClock | None = None
        self.tried_device = False
        self.captured: list[Captured] | None = None  # while a CUDA graph is being captured, its ops
        self.thread = 0
        self.base = STARTUP  # the phase between our hooks
        self.phase = STARTUP
        self.declared: list[tuple[int, float]] = []  # the open user phases, with their limits
        self.phase_names: dict[str, int] = {}
        self.undeclared_base = STARTUP
        self.backward_depth = 0
        self.reading: set[int] = set()  # the threads that are waiting for a batch
        self.worked = 0.0  # when the last batch, backward pass or send/recv came, or 0 if none since the last step
        self.manual_steps = self.manual_samples = self.manual_input = False
        self.step_began = 0.0
        self.failed_with = 0, 0.0  # the id of the exception on the board, and when it was first seen
        self.rendezvous_calls = 0
        self.put_off: list[Callable[[], object]] = []  # signal handlers that wait for the end of the backward pass
        self.on_end: list[Callable[[], None]] = []  # for when the process stops being a rank, as in a forked child
        self.making_group = False  # torch then changes maps that the flight recorder reads without a lock
        self.tasks: list[tuple[str, Callable[[float], None]]] = []  # for the housekeeping thread, with their probes
        slots[layout.STARTED_AT] = slots[PHASE_SINCE] = slots[STEP_AT] = started_at
        slots[PROGRESS_AT] = slots[layout.HEARTBEAT_AT] = monotonic()
        self.adopt_thread()

    def adopt_thread(self, thread: Thread | None = None) -> None:
        self.thread = (thread and thread.ident) or get_ident()
        self.slots[layout.TRAINING_THREAD] = (thread and thread.native_id) or get_native_id()

    def enter(self, phase: int, now: float) -> bool:
        """Begins a phase unless an outer one is running. If this returns True, call `leave`."""
        if self.phase != self.base or get_ident() != self.thread:
            return False
        self._switch(phase, now)
        if self.device is not None:
            self.device.phase_began(phase)
        return True

    def leave(self, now: float) -> None:
        if self.tracing and self.phase != PEERS:
            self.board.add_event(EVENT_PHASE + self.phase, self.slots[PHASE_SINCE], now)
        if self.device is not None:
            self.device.phase_ended(self.phase, now)
        self._switch(self.base, now)

    def _switch(self, phase: int, now: float) -> None:
        slots = self.slots
        slots[PHASE_SECONDS + self.phase] += now - slots[PHASE_SINCE]
        slots[PHASE_SINCE] = now
        slots[PHASE] = self.phase = phase

    def set_base(self, phase: int, now: float) -> None:
        self.undeclared_base = phase
        self.apply_base(now)

    def apply_base(self, now: float) -> None:
        base = self.declared[-1][0] if self.declared else self.undeclared_base
        if self.phase == self.base:
            self._switch(base, now)
        self.base = base

    def begin_training(self, now: float) -> None:
        """Start-up is over, or training has resumed after the process group was destroyed."""
        self.step_began = now
        self.set_base(COMPUTE, now)

    def count_as_waiting(self, seconds: float, now: float) -> None:
        """Moves the last `seconds` of the running phase to waiting for peers, which was not known in time."""
        if self.phase == self.base:
            slots = self.slots
            if seconds > now - (since := slots[PHASE_SINCE]):
                seconds = now - since
            slots[PHASE_SINCE] = since + seconds
            slots[PHASE_SECONDS + PEERS] += seconds

    def end_step(self, now: float) -> None:
        if self.undeclared_base != COMPUTE:
            self.begin_training(now)
        if self.reading or self.phase != self.base:  # a signal's exception may have cut one of our hooks short
            self.reading.discard(self.thread)
            self._switch(self.base, now)
        slots, began = self.slots, self.step_began
        self.board.observe(STEP_HISTOGRAM, now - began)
        if self.tracing:
            self.board.add_event(EVENT_STEP, began, now)
        slots[STEPS] += 1.0
        slots[STEP_AT] = slots[PROGRESS_AT] = self.step_began = now
        self.worked = 0.0
        if self.device is not None:
            self.device.step_ended(now)
