"""Counts steps from optimizer calls.

Calls with no batch, backward pass or send/recv between them are one step, which covers wrapped and sharded
optimizers. Of several optimizers one leads and counts the steps; the others are progress.
"""

from __future__ import annotations

import weakref
from functools import wraps
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import COMPILING, EVENT_OPTIMIZER, PROGRESS_AT, STEP_HISTOGRAM, STEPS
from train_exporter.rank.probes import device
from train_exporter.rank.probes.compiling import uncompiled
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

# So many steps of other optimizers, with none of the leader's between them, mean that it has been retired.
_HANDOVER_STEPS = 50


class _StepCounter:
    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self._recorder: Recorder | None = None
        self._leader: Any = lambda: None
        self._leader_parameter = 0
        self._missed: list[float] = []  # when others stepped, since the leader last did
        self._missed_work = 0.0
        self._began = 0.0
        self.pretending = False

    def before(self) -> None:
        self._began = monotonic()

    def after(self, optimizer: Any) -> None:
        recorder = self._exporter.recorder or self._exporter.activate()
        if recorder is None or self.pretending:
            return
        slots = recorder.slots
        slots[PROGRESS_AT] = now = monotonic()
        if recorder.tracing and self._began and not recorder.backward_depth:
            recorder.board.add_event(EVENT_OPTIMIZER, self._began, now)
        if not self._exporter.sees_backward:  # then each call must be taken to follow some work
            recorder.worked = now
        if not recorder.worked or recorder.manual_steps or slots[COMPILING]:
            return
        if (optimizer is self._leader() and recorder is self._recorder) or self._takes_over(recorder, optimizer, now):
            if get_ident() != recorder.thread and not recorder.backward_depth:
                recorder.adopt_thread()
            if self._missed:
                self._missed.clear()
            recorder.end_step(now)

    def _takes_over(self, recorder: Recorder, optimizer: Any, now: float) -> bool:
        parameter = _first_parameter(optimizer)
        # A new optimizer for the same parameters starts a new stage, even if the old one is still referenced.
        if self._leader() is not None and recorder is self._recorder and id(parameter) != self._leader_parameter:
            if recorder.worked != self._missed_work:
                self._missed_work = recorder.worked
                self._missed.append(now)
            if len(self._missed) < _HANDOVER_STEPS:
                return False
            for stepped_at in self._missed[:-1]:
                recorder.board.observe(STEP_HISTOGRAM, max(stepped_at - recorder.step_began, 0.0))
                recorder.slots[STEPS] += 1
                recorder.step_began = stepped_at
        self._recorder, self._leader, self._leader_parameter = recorder, weakref.ref(optimizer), id(parameter)
        with self._exporter.guard("device"):
            device.publish_choice(self._exporter, recorder, parameter)
        return True


def _first_parameter(optimizer: Any) -> Any:
    return next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)


def install(exporter: Exporter, torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    counter = _StepCounter(exporter)

    @uncompiled
    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        counter.before()

    @uncompiled
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        try:
            counter.after(optimizer)
        except Exception as error:
            exporter.failed("steps", error)

    exporter.patches.on_undo(register_optimizer_step_post_hook(after_step).remove)
    if exporter.tracing:
        exporter.patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)

    def ignore_pretended_step(module: Any) -> None:
        """Distributed checkpoints call an optimizer, with a learning rate of zero, to make it build its state."""
        initialise = module._init_optim_state

        @wraps(initialise)
        def _init_optim_state(*args: Any, **kwargs: Any) -> Any:
            counter.pretending = True
            try:
                return initialise(*args, **kwargs)
            finally:
                counter.pretending = False

        exporter.patches.replace(module, "_init_optim_state", _init_optim_state)

    exporter.patches.after_import("torch.distributed.checkpoint.state_dict", ignore_pretended_step)
