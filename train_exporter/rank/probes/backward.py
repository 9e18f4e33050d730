"""Backward passes. They are progress between steps, and DDP's all_reduces have finished when one ends."""

from functools import wraps
from threading import get_ident
from time import monotonic
from typing import Any

from train_exporter.board.layout import BACKWARD_PASSES, COMPILING, IN_BACKWARD, PROGRESS_AT
from train_exporter.model.vocabulary import COMPUTE, EVENT_BACKWARD
from train_exporter.rank.context import Context
from train_exporter.rank.probes.numerics.follower import Follower
from train_exporter.rank.torch_compat import RUN_BACKWARD, uncompiled
from train_exporter.rank.wrapping import hide_our_frames


def install(context: Context) -> None:
    run_backward, signals = RUN_BACKWARD.get(), context.signals

    @uncompiled
    @wraps(run_backward)
    def backward(*args: Any, **kwargs: Any) -> Any:
        recorder = context.recorder
        try:
            if recorder is None:
                # Computing gradients does not make a process a rank. The optimizer call that follows does.
                context.early_backward_at = monotonic()
                return run_backward(*args, **kwargs)
            slots = recorder.slots
            # Only the outer pass counts when reentrant checkpointing nests them, and none that torch.compile traces.
            if recorder.in_backward or slots[COMPILING]:
                return run_backward(*args, **kwargs)
            slots[PROGRESS_AT] = recorder.worked_at = began = monotonic()
            slots[BACKWARD_PASSES] += 1.0
            if get_ident() != recorder.training_thread and recorder.phase == recorder.default_phase:
                recorder.set_training_thread()
            if recorder.stage != COMPUTE:
                recorder.begin_training(began)
            for callback in recorder.on_backward_began:
                callback()
            # `torch.autograd.grad`, as for a gradient penalty, accumulates nothing and is not called on the loss.
            if kwargs.get("accumulate_grad") and (follower := recorder.parts.get(Follower)) is not None:
                try:
                    follower.backward_began(args[0])
                except Exception as error:
                    context.failed("backward", error)
            finished = False
            try:
                slots[IN_BACKWARD], recorder.in_backward = 1.0, True
                result = run_backward(*args, **kwargs)
                finished = True
                return result
            finally:
                slots[IN_BACKWARD], recorder.in_backward = 0.0, False
                if finished:
                    slots[PROGRESS_AT] = now = monotonic()
                    for end_callback in recorder.on_backward_ended:
                        end_callback(now)
                    if recorder.tracing:
                        recorder.board.add_event(EVENT_BACKWARD, began, now)
                if signals.postponed:
                    signals.run_postponed()
        except BaseException as error:
            hide_our_frames(error)
            raise

    context.patches.replace_everywhere(RUN_BACKWARD.owner, RUN_BACKWARD.name, backward)
    context.sees_backward = True
