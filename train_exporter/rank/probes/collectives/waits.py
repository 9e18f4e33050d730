"""Wrappers around the calls in which the training thread, or its CUDA stream, waits for ops."""

import sys
from collections.abc import Callable
from functools import wraps
from time import monotonic
from types import MethodType
from typing import Any

from train_exporter.board.layout import COMPILING
from train_exporter.model.vocabulary import BARRIER, SEND
from train_exporter.rank import torch_compat
from train_exporter.rank.context import Context
from train_exporter.rank.frames import is_in_distributed_api
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.collectives.communicators import Communicator
from train_exporter.rank.probes.collectives.guard import Call, guarded
from train_exporter.rank.probes.collectives.op import Op
from train_exporter.rank.probes.collectives.tracker import Tracker
from train_exporter.rank.probes.cuda.clock import DeviceClock
from train_exporter.rank.probes.cuda.timer import FUNCTIONAL
from train_exporter.rank.torch_compat import BROADCAST_BUFFERS, END_COALESCING, START_COALESCING, uncompiled


class _ForExactType:
    """A method that subclasses do not inherit. pybind11 would take it for their override, and recurse for ever."""

    def __init__(self, owner: type, original: Any, wrapper: Callable[..., Any]) -> None:
        self._owner, self._original, self._wrapper = owner, original, uncompiled(wraps(original)(wrapper))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is self._owner:
            return MethodType(self._wrapper, instance)
        return self._original if instance is None else MethodType(self._original, instance)


def install(context: Context) -> None:
    if not context.torch.distributed.is_available():
        return
    group_type = context.torch.distributed.ProcessGroup
    for owner, name, observe in (
        (torch_compat.WORK.get(), "wait", _observe_wait),
        (group_type, "monitored_barrier", _observe_monitored_barrier),
        (group_type, START_COALESCING.name, _observe_start_coalescing),
        (group_type, END_COALESCING.name, _observe_end_coalescing),
    ):
        original = getattr(owner, name)
        context.patches.replace(owner, name, _ForExactType(owner, original, guarded(context, original, observe)))
    original = BROADCAST_BUFFERS.get()
    broadcast = uncompiled(wraps(original)(guarded(context, original, _observe_buffer_broadcast)))
    context.patches.replace(BROADCAST_BUFFERS.owner, BROADCAST_BUFFERS.name, broadcast)


def install_stream_waits(context: Context) -> None:
    """FSDP runs its collectives on streams of its own, and makes the training stream wait for their events."""
    wait_event = context.torch.cuda.Stream.wait_event

    @uncompiled
    @wraps(wait_event)
    def wait(stream: Any, *args: Any, **kwargs: Any) -> Any:
        clock = context.recorder.part(DeviceClock) if context.recorder else None
        if clock and clock.timer.running and clock.timer.has_ops_elsewhere and stream.cuda_stream == clock.timer.stream:
            return _time_stream_wait(clock, lambda: wait_event(stream, *args, **kwargs), None)
        return wait_event(stream, *args, **kwargs)

    context.patches.replace(context.torch.cuda.Stream, "wait_event", wait)


def calls_of(context: Context) -> Calls | None:
    recorder = context.recorder
    return recorder.part(Calls) if recorder else None


def _thread_waits(tracker: Tracker, op: Op, since: float, wait: Callable[[], Any], timeout_seconds: float = 0) -> Any:
    """Runs `wait`, which blocks the calling thread until `op` is over."""
    if not tracker.called_from_loop():
        return wait()
    tracker.show_blocked(op, since, timeout_seconds)
    entered = tracker.recorder.enter_peers_phase()
    try:
        return wait()
    finally:
        tracker.show_unblocked()
        if entered:
            tracker.recorder.leave(monotonic())


def _stream_waits(tracker: Tracker, wait: Callable[[], Any], key: int | None) -> Any:
    """Runs `wait` on NCCL, where it returns at once and makes the current stream wait instead."""
    clock = tracker.recorder.part(DeviceClock)
    return _time_stream_wait(clock, wait, key) if clock and tracker.called_from_loop() else wait()


def _time_stream_wait(clock: DeviceClock, wait: Callable[[], Any], key: int | None) -> Any:
    """`key` is what `Timer.launched` was given for the awaited op, or None if we cannot tell which op that is."""
    began = clock.on_stream(clock.timer.begin_wait, key)
    try:
        return wait()
    finally:
        if began is not None:
            clock.on_stream(clock.timer.end_wait, began)


def _observe_wait(context: Context, call: Call) -> None:
    if (calls := calls_of(context)) is None:
        return
    tracker, work = calls.tracker, call.args[0]
    if (op := tracker.by_work.get(id(work))) is not None:
        try:
            # Gloo's timeout for a send or recv runs from the wait, and for a collective from the call.
            _thread_waits(tracker, op, monotonic() if op.kind >= SEND else op.began, call)
        except BaseException:
            if len(call.args) == 1 and not call.kwargs:  # if the caller gave a timeout and that ran out, the op goes on
                tracker.drop(op)
            raise
        op.waited = True
        tracker.finish(op, monotonic())
    elif (op := calls.device_ops.latest) is None:  # on NCCL no map leads from Work to op, so we take the latest
        return
    elif op.kind == BARRIER or not op.communicator.ends_visible:  # a barrier and blocking wait do block the thread
        _thread_waits(tracker, op, op.began, call)
    elif op.is_async or not is_in_distributed_api(sys._getframe(2)):  # any other op ran on this stream, and was timed
        _stream_waits(tracker, call, id(work))


def observe_tensor_wait(context: Context, call: Call) -> None:
    """The wait for a functional collective. Its tensor does not say which op made it, so on gloo we show the oldest."""
    if (calls := calls_of(context)) is None or calls.recorder.slots[COMPILING]:
        return
    tracker = calls.tracker
    ops = [op for op in list(tracker.by_work.values()) if op.from_loop and op.kind < SEND]
    if not ops:
        unwaited = torch_compat.UNWAITED_FUNCTIONAL_OPS
        _stream_waits(tracker, call, FUNCTIONAL if unwaited.exists() and unwaited.get()() == 1 else None)
        return
    _thread_waits(tracker, ops[0], ops[0].began, call)
    now = monotonic()
    tracker.finish_completed_work(now)
    for op in ops:
        if op.is_done is None:  # the op has just been finished, or only a wait can end it
            op.waited = True
            tracker.finish(op, now)


def _observe_monitored_barrier(context: Context, call: Call) -> None:
    """Gloo builds this barrier from its own sends and receives, so no hook or kernel sees it."""
    calls = calls_of(context)
    if calls is None or not (communicator := calls.tracker.communicators.find(call.args[0], "cpu")):
        return
    tracker, timeout = calls.tracker, _second_argument(call, "timeout")
    seconds = timeout.total_seconds() if timeout else 0.0
    op = tracker.enter(communicator, BARRIER, 0, -1, False)
    op.from_loop = tracker.called_from_loop()
    try:
        _thread_waits(tracker, op, op.began, call, seconds)
    except BaseException:
        tracker.drop(op)
        raise
    tracker.finish(op, monotonic())


def _second_argument(call: Call, name: str) -> Any:
    return call.args[1] if len(call.args) > 1 else call.kwargs.get(name)


def _coalescing(calls: Calls, call: Call) -> Communicator | None:
    """Finds the communicator that a call to start or end a coalescing block is for."""
    return calls.tracker.communicators.find(call.args[0], _second_argument(call, "device_type"))


def _observe_start_coalescing(context: Context, call: Call) -> None:
    call()
    if (calls := calls_of(context)) and (communicator := _coalescing(calls, call)) and communicator.on_gpu:
        communicator.coalesced = []


def _observe_end_coalescing(context: Context, call: Call) -> None:
    if (calls := calls_of(context)) is None or (communicator := _coalescing(calls, call)) is None:
        return
    ops, communicator.coalesced = communicator.coalesced, None
    if not ops:
        return
    if ops[0].from_loop:
        calls.tracker.show_blocked(ops[0], ops[0].began)  # NCCL may block here, to connect to the peers
    try:
        work = call()
    except BaseException:
        for op in ops:  # the backend accepted each call, so they keep their positions
            calls.tracker.drop(op)
        raise
    finally:
        if ops[0].from_loop:
            calls.tracker.show_unblocked()
    calls.device_ops.coalesced_launched(ops, work)


def _observe_buffer_broadcast(context: Context, call: Call) -> None:
    """DDP broadcasts a model's buffers before each forward pass, so such a model waits for a late peer there."""
    if (calls := calls_of(context)) is None:
        return
    entered = calls.recorder.enter_peers_phase()
    try:
        call()
    finally:
        now = monotonic()
        if entered:
            calls.recorder.leave(now)
        calls.tracker.finish_completed_work(now)
