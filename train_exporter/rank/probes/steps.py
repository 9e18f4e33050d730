"""Counts steps from optimizer calls.

Calls with no batch, backward pass, send or recv between them are one step, so an optimizer that wraps others counts
once. Where a job has several optimizers, as a GAN does, the first is the leader and only its calls count as steps.
Another takes the lead when a new stage of training has evidently begun, as in a sweep.
"""

import weakref
from functools import wraps
from threading import get_ident
from time import monotonic
from typing import Any

from train_exporter.board.layout import COMPILING, PROGRESS_AT, STAGE, STEP_AT, STEP_HISTOGRAM, STEPS
from train_exporter.model.vocabulary import EVENT_OPTIMIZER
from train_exporter.rank.context import Context
from train_exporter.rank.probes import device
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import INIT_OPTIMIZER_STATE, uncompiled
from train_exporter.rank.weak_table import WeakTable

# The leader is replaced after this many steps of other optimizers with none of its own between them.
_HANDOVER_STEPS = 50
# An optimizer that has never taken turns with the leader needs only this many. A GAN's critic customarily takes five.
_NEWCOMER_STEPS = 6


class _StepCounter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._recorder: Recorder | None = None
        self._leader: Any = lambda: None
        self._leader_parameter = self._leader_world = 0
        self._missed: list[float] = []  # when others stepped, since the leader last did
        self._missed_work = 0.0  # `worked_at` for the last of those, so that calls of one step count once
        # For each optimizer, the times of its first few steps while another led, by their `worked_at`.
        self._first_steps: WeakTable[dict[float, float]] = WeakTable()
        self.call_began = 0.0  # known only when tracing
        self.pretending = False

    @uncompiled
    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        context = self._context
        try:
            recorder = context.recorder or context.activate()
            if recorder is None or self.pretending:
                return
            slots = recorder.slots
            recorder.optimizer_calls += 1
            slots[PROGRESS_AT] = now = monotonic()
            if self.call_began and recorder.tracing and not recorder.in_backward:
                recorder.board.add_event(EVENT_OPTIMIZER, self.call_began, now)
            if not context.sees_backward:  # with that probe broken, we take each call to follow some work
                recorder.worked_at = now
            if not recorder.worked_at or recorder.manual_steps or slots[COMPILING]:
                return
            leads = optimizer is self._leader() and recorder is self._recorder
            if leads or self._takes_over(recorder, optimizer, now):
                if get_ident() != recorder.training_thread and not recorder.in_backward:
                    recorder.set_training_thread()
                if self._missed:
                    self._missed.clear()
                recorder.end_step(now)
        except Exception as error:
            context.failed("steps", error)

    def _takes_over(self, recorder: Recorder, optimizer: Any, now: float) -> bool:
        parameter = _first_parameter(optimizer)
        # A new optimizer for the same parameters starts a new stage, even if the old one is still referenced. So does
        # one that follows the end of the process group, as in a sweep.
        same_stage = id(parameter) != self._leader_parameter and recorder.worlds_left == self._leader_world
        if self._leader() is not None and recorder is self._recorder and same_stage:
            if recorder.worked_at != self._missed_work:
                self._missed_work = recorder.worked_at
                self._missed.append(now)
            steps = self._missed if len(self._missed) >= _HANDOVER_STEPS else self._new_trial(recorder, optimizer, now)
            if not steps:
                return False
            for stepped_at in steps[:-1]:  # they were steps after all
                recorder.board.observe(STEP_HISTOGRAM, max(stepped_at - recorder.step_began, 0.0))
                recorder.slots[STEPS] += 1
                recorder.step_began = stepped_at
        self._recorder, self._leader, self._leader_parameter = recorder, weakref.ref(optimizer), id(parameter)
        self._leader_world = recorder.worlds_left
        recorder.slots[STAGE] += 1
        with self._context.guard("device"):
            device.follow_gpu_in_use(self._context, recorder, parameter)
        return True

    def _new_trial(self, recorder: Recorder, optimizer: Any, now: float) -> list[float]:
        """Returns the times of the uncounted steps once a new optimizer has evidently replaced the leader."""
        if (own := self._first_steps.get(optimizer)) is None:
            self._first_steps.put(optimizer, own := {})
        led_at, began = recorder.slots[STEP_AT], next(iter(own.values()), now)
        # After a single step, the leader may be a generator whose critic takes many.
        if began <= led_at or (own and recorder.slots[STEPS] < 2):
            return []
        own[recorder.worked_at] = now
        if len(own) < _NEWCOMER_STEPS:
            return []
        steps = dict(own)
        for other in self._first_steps:
            earlier = self._first_steps.get(other) or {}
            if led_at < min(earlier.values(), default=0.0) < began:
                if max(earlier.values()) > began:
                    return []  # the two take turns, and the other came first
                steps |= earlier  # a trial that was too short to take the lead
        return sorted(steps.values())


def _first_parameter(optimizer: Any) -> Any:
    return next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)


def install(context: Context) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    counter = _StepCounter(context)

    @uncompiled
    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        counter.call_began = monotonic()

    context.patches.on_undo(register_optimizer_step_post_hook(counter.after_step).remove)
    if context.tracing:
        context.patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)

    def ignore_pretended_step(module: Any) -> None:
        """Distributed checkpoints call an optimizer, with a learning rate of zero, to make it build its state."""
        initialise = INIT_OPTIMIZER_STATE.get()

        @wraps(initialise)
        def initialise_uncounted(*args: Any, **kwargs: Any) -> Any:
            counter.pretending = True
            try:
                return initialise(*args, **kwargs)
            finally:
                counter.pretending = False

        context.patches.replace(module, INIT_OPTIMIZER_STATE.name, initialise_uncounted)

    context.patches.after_import(INIT_OPTIMIZER_STATE.module, ignore_pretended_step)
