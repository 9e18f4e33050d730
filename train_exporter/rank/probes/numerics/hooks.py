"""Wraps the calls in which a job scales its loss, takes its gradient norm and skips an update.

torch.compile traces into these wrappers. Each then only calls what it wraps, so the graph is the same as without us.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from types import GeneratorType
from typing import Any

from train_exporter.board.layout import COMPILING
from train_exporter.rank import torch_compat
from train_exporter.rank.context import Context
from train_exporter.rank.probes.numerics.follower import Follower
from train_exporter.rank.torch_compat import ENGINE_UPDATE, TOTAL_NORM
from train_exporter.rank.wrapping import hide_our_frames, show_signature

Before = Callable[[Follower, Sequence[Any]], Any]  # takes the call's first arguments
After = Callable[[Follower, Sequence[Any], Any, Any], object]  # also takes `Before`'s result, and the call's


def _observed(
    context: Context, original: Any, names: tuple[str, ...], after: After, before: Before | None = None
) -> Callable[..., Any]:
    """`names` are those of the first parameters. If the call raises, `after` is not run."""
    is_traced = context.torch.compiler.is_dynamo_compiling

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(*args, **kwargs)
        try:
            recorder = context.recorder or context.activate()  # a job whose updates are all skipped is a rank too
            if recorder is None or recorder.slots[COMPILING] or (follower := recorder.parts.get(Follower)) is None:
                return original(*args, **kwargs)
            given = [*args, *map(kwargs.get, names[len(args) :])] if len(args) < len(names) else args
            try:
                noted = before and before(follower, given)
            except Exception as error:
                noted = None
                context.failed("steps", error)
            result = original(*args, **kwargs)
            try:
                after(follower, given, noted, result)
            except Exception as error:
                context.failed("steps", error)
            return result
        except BaseException as error:
            hide_our_frames(error)
            raise

    return show_signature(call, original)


def _result_is_norm(follower: Follower, given: Sequence[Any], noted: None, result: Any) -> None:
    follower.norm(result)


def _may_be_gradients(tensors: Any, parameter_type: type) -> bool:
    if type(tensors) is GeneratorType:  # it has been used up, but its code is still there
        return "grad" in tensors.gi_code.co_names
    return type(tensors[0] if type(tensors) in (list, tuple) and tensors else tensors) is not parameter_type


def install_norms(context: Context) -> None:
    utils, patches = context.torch.nn.utils, context.patches
    clips = False

    def clipped(follower: Follower, given: Sequence[Any], noted: None, result: Any) -> None:
        nonlocal clips
        clips = True
        follower.norm(result)

    def clipped_by(follower: Follower, given: Sequence[Any], noted: None, result: None) -> None:
        follower.norm(given[2])

    def total_taken(follower: Follower, given: Sequence[Any], noted: None, result: Any) -> None:
        # Scripts use the same function to log the norm of their weights, so `clip_grad_norm_` is believed first.
        if not clips and _may_be_gradients(given[0], context.torch.nn.Parameter):
            follower.norm(result)

    def watch(module: Any, name: str, parameters: tuple[str, ...], after: After) -> None:
        original = getattr(module, name)
        wrapper = _observed(context, original, parameters, after)
        wrapper.__module__, wrapper.__qualname__ = module.__name__, name  # where pickle looks for it
        torch_compat.compile_instead(wrapper, original)
        patches.replace_everywhere(module, name, wrapper)

    def watch_fsdp(module: Any) -> None:
        kind = module.FullyShardedDataParallel
        patches.replace(kind, "clip_grad_norm_", _observed(context, kind.clip_grad_norm_, (), _result_is_norm))

    if TOTAL_NORM.exists():
        watch(TOTAL_NORM.owner, TOTAL_NORM.name, (), clipped)
        watch(utils, "get_total_norm", ("tensors",), total_taken)
        # A job that adds up the norms of its shards or stages passes the sum here.
        watch(utils, "clip_grads_with_norm_", ("parameters", "max_norm", "total_norm"), clipped_by)
    else:
        watch(utils, "clip_grad_norm_", (), clipped)
    patches.after_import("torch.distributed.fsdp.fully_sharded_data_parallel", watch_fsdp)


def install_scalers(context: Context) -> None:
    def scaled(follower: Follower, given: Sequence[Any], noted: None, result: Any) -> None:
        if result is not given[1]:  # a disabled scaler returns its argument
            follower.scaled(given[0], given[1], result)

    def stepped(follower: Follower, given: Sequence[Any], before: Any, result: Any) -> None:
        if given[0].is_enabled():
            follower.scaler_stepped(given[0], given[1], before)

    def watch_scaling(kind: Any) -> None:
        context.patches.replace(kind, "scale", _observed(context, kind.scale, ("self", "outputs"), scaled))

    scaler = context.torch.amp.GradScaler
    watch_scaling(scaler)
    step = _observed(context, scaler.step, ("self", "optimizer"), stepped, lambda follower, given: follower.moment())
    context.patches.replace(scaler, "step", step)
    context.patches.after_import(
        "torch.distributed.fsdp.sharded_grad_scaler", lambda module: watch_scaling(module.ShardedGradScaler)
    )


def install_deepspeed(context: Context) -> None:
    """DeepSpeed scales the loss, takes the norm and skips updates with code of its own."""

    def scaled(follower: Follower, given: Sequence[Any], noted: None, result: Any) -> None:
        follower.scaled(None, given[1], result)

    def updating(follower: Follower, given: Sequence[Any]) -> Any:
        return follower.moment(), given[0].skipped_steps, torch_compat.engine_scale(given[0])

    def updated(follower: Follower, given: Sequence[Any], noted: Any, result: None) -> None:
        engine, (before, skipped_before, scale) = given[0], noted
        if engine.skipped_steps > skipped_before:
            follower.update(before, 1.0, scale)
        elif not getattr(engine, "torch_autocast_z0_gradscaler", None):  # that is a GradScaler, which we see anyway
            follower.norm(engine.get_global_grad_norm(), before)

    def watch(module: Any) -> None:
        engine, replace, names = module.DeepSpeedEngine, context.patches.replace, ("self", "loss")
        backward = _observed(
            context,
            engine.backward,
            names,
            after=lambda follower, *_: follower.engine_backward(None),
            before=lambda follower, given: follower.engine_backward(given[1]),
        )
        replace(engine, "backward", backward)
        replace(engine, ENGINE_UPDATE.name, _observed(context, ENGINE_UPDATE.get(), (), updated, updating))
        if hasattr(engine, "scale"):
            replace(engine, "scale", _observed(context, engine.scale, names, scaled))

    context.patches.after_import(ENGINE_UPDATE.module, watch)
