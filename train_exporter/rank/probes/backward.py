"""Backward passes: progress between steps, and the moment by which DDP's all_reduces have finished."""

from __future__ import annotations

from functools import wraps
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import COMPILING, EVENT_BACKWARD, IN_BACKWARD, PROGRESS_AT
from train_exporter.model.vocabulary import COMPUTE
from train_exporter.rank.probes.compiling import uncompiled

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter


def install(exporter: Exporter, torch: Any) -> None:
    # Below both `backward` and `grad`, so early imports and tensor subclasses need no care.
    run_backward = torch.autograd.graph._engine_run_backward

    @uncompiled
    @wraps(run_backward)
    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        recorder = exporter.recorder
        if recorder is None:
            # Gradients alone make no rank: the optimizer call that follows does.
            exporter.work_before_activation = monotonic()
            return run_backward(*args, **kwargs)
        slots = recorder.slots
        if recorder.backward_depth or slots[COMPILING]:  # nested, as under reentrant checkpointing, or being traced
            return run_backward(*args, **kwargs)
        slots[PROGRESS_AT] = recorder.worked = began = monotonic()
        if get_ident() != recorder.thread and recorder.phase == recorder.base:
            recorder.adopt_thread()
        if recorder.undeclared_base != COMPUTE:
            recorder.begin_training(began)
        if (ledger := recorder.ledger) is not None and ledger.last_on_device is not None:
            ledger.backward_issuer = ledger.find_issuer(1)
        finished = False
        slots[IN_BACKWARD] = recorder.backward_depth = 1
        try:
            result = run_backward(*args, **kwargs)
            finished = True
            return result
        finally:
            slots[IN_BACKWARD] = recorder.backward_depth = 0
            if finished:
                slots[PROGRESS_AT] = now = monotonic()
                if (ledger := recorder.ledger) is not None and ledger.last_in_backward is not None:
                    try:
                        ledger.backward_ended(now)
                    except Exception as error:
                        exporter.failed("collectives", error)
                if recorder.device is not None:
                    recorder.device.backward_ended(now)
                if recorder.tracing:
                    recorder.board.add_event(EVENT_BACKWARD, began, now)
            while recorder.put_off:
                recorder.put_off.pop(0)()

    exporter.patches.replace_everywhere(torch.autograd.graph, "_engine_run_backward", _engine_run_backward)
    exporter.sees_backward = True
