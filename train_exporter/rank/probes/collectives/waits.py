"""Where the training thread, or its CUDA stream, waits for ops that have been launched."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from time import monotonic
from types import MethodType
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import BLOCKING_SERIAL
from train_exporter.model.vocabulary import BARRIER, SEND
from train_exporter.rank.frames import is_in_distributed_api
from train_exporter.rank.probes.collectives.op import Op
from train_exporter.rank.probes.compiling import uncompiled
from train_exporter.rank.probes.cuda.clock import FUNCTIONAL

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter
    from train_exporter.rank.probes.collectives.ledger import Ledger


class _ForExactType:
    """A method that subclasses do not see: pybind11 would take it for their override, and call it without end."""

    def __init__(self, owner: type, original: Any, wrapper: Callable[..., Any]) -> None:
        self._owner, self._original, self._wrapper = owner, original, uncompiled(wraps(original)(wrapper))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if type(instance) is self._owner:
            return MethodType(self._wrapper, instance)
        return self._original if instance is None else MethodType(self._original, instance)


def install(exporter: Exporter, torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    native = torch._C._distributed_c10d
    for owner, name, make in (
        (native.Work, "wait", _waiting),
        (native.ProcessGroup, "monitored_barrier", _monitored_barrier),
        (native.ProcessGroup, "_start_coalescing", _opening_batch),
        (native.ProcessGroup, "_end_coalescing", _launching_batch),
    ):
        original = getattr(owner, name)
        exporter.patches.replace(owner, name, _ForExactType(owner, original, make(exporter, original)))
    _watch_buffer_broadcasts(exporter, torch.distributed)


def _blocked_in(ledger: Ledger, op: Op, since: float, wait: Callable[[], Any], timeout_seconds: float = 0.0) -> Any:
    if not ledger.in_foreground():
        return wait()
    ledger.show_blocked(op, since, timeout_seconds)
    entered = ledger.enter_peers_phase()
    try:
        return wait()
    finally:
        ledger.slots[BLOCKING_SERIAL] = 0.0
        if entered:
            ledger.recorder.leave(monotonic())


def _stream_waits(ledger: Ledger, wait: Callable[[], Any], key: int | None) -> Any:
    """On NCCL a wait returns at once, and holds up the current stream instead."""
    clock = ledger.recorder.device
    if clock is None or not ledger.in_foreground() or (began := clock.wait_began(key)) is None:
        return wait()
    try:
        return wait()
    finally:
        clock.wait_ended(began)


def _waiting(exporter: Exporter, original: Any) -> Any:
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = exporter.recorder
        if recorder is None or (ledger := recorder.ledger) is None:
            return original(work, *args, **kwargs)
        if (op := ledger.by_work.get(id(work))) is not None:
            try:
                # Gloo's clock for a send or receive starts here, not at the call.
                since = monotonic() if op.kind >= SEND else op.began
                result = _blocked_in(ledger, op, since, lambda: original(work, *args, **kwargs))
            except BaseException:
                if not args and not kwargs:  # after a timeout of the caller's own, the op goes on
                    ledger.drop(op)
                raise
            op.waited = True
            ledger.finish(op, monotonic())
            return result
        # The Work of an op on a device is seldom held, so the op cannot be looked up. It is most often the latest.
        if (op := ledger.last_on_device) is None:
            return original(work, *args, **kwargs)
        if op.kind == BARRIER or not op.channel.readable:  # only then can wait() hold up the thread
            return _blocked_in(ledger, op, op.began, lambda: original(work, *args, **kwargs))
        if not op.is_async and is_in_distributed_api(sys._getframe(1)):  # the op itself ran on this stream
            return original(work, *args, **kwargs)
        return _stream_waits(ledger, lambda: original(work, *args, **kwargs), id(work))

    return wait


def wait_for_tensor(exporter: Exporter, ledger: Ledger, wait: Callable[[], Any]) -> Any:
    """The tensor of a functional collective does not say which op made it. The oldest is the one that holds it up."""
    ops = [op for op in list(ledger.by_work.values()) if op.foreground and op.kind < SEND] if ledger.by_work else None
    if not ops:
        unwaited = getattr(exporter.torch._C._distributed_c10d, "_get_work_registry_size", int)()
        return _stream_waits(ledger, wait, FUNCTIONAL if unwaited == 1 else None)
    result = _blocked_in(ledger, ops[0], ops[0].began, wait)
    with exporter.guard("collectives"):
        ledger.sweep(now := monotonic())
        for op in ops:
            if op.is_done is None:  # it is over, or only a wait can tell
                op.waited = True
                ledger.finish(op, now)
    return result


def _monitored_barrier(exporter: Exporter, original: Any) -> Any:
    """It is made of sends and receives inside gloo, and passes no hook."""

    def monitored_barrier(group: Any, *args: Any, **kwargs: Any) -> Any:
        op, ledger, seconds = None, exporter.recorder and exporter.recorder.ledger, 0.0
        with exporter.guard("collectives"):
            if ledger and (channel := ledger.channels.find(group, "cpu")):
                op = ledger.enter(channel, BARRIER, 0, -1, False)
                op.foreground = ledger.in_foreground()
                timeout = args[0] if args else kwargs.get("timeout")
                seconds = timeout.total_seconds() if timeout else 0.0
        if not ledger or op is None:
            return original(group, *args, **kwargs)
        try:
            result = _blocked_in(ledger, op, op.began, lambda: original(group, *args, **kwargs), seconds)
        except BaseException:
            ledger.drop(op)
            raise
        ledger.finish(op, monotonic())
        return result

    return monitored_barrier


def _opening_batch(exporter: Exporter, original: Any) -> Any:
    def start_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(group, *args, **kwargs)
        if (recorder := exporter.recorder) is not None and recorder.ledger is not None:
            with exporter.guard("collectives"):
                channel = recorder.ledger.channels.find(group, args[0] if args else kwargs.get("device_type"))
                if channel is not None and channel.runs_ahead:
                    channel.batch = []
        return result

    return start_coalescing


def _launching_batch(exporter: Exporter, original: Any) -> Any:
    def end_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
        ops, ledger = None, exporter.recorder.ledger if exporter.recorder else None
        if ledger is not None:
            with exporter.guard("collectives"):
                if channel := ledger.channels.find(group, args[0] if args else kwargs.get("device_type")):
                    ops, channel.batch = channel.batch, None
        if ledger is None or not ops:
            return original(group, *args, **kwargs)
        first = ops[0]
        if first.foreground:
            ledger.show_blocked(first, first.began)  # NCCL connects to the peers now
        try:
            work = original(group, *args, **kwargs)
        except BaseException:
            for op in ops:
                ledger.drop(op)
            raise
        finally:
            if first.foreground:
                ledger.slots[BLOCKING_SERIAL] = 0.0
        with exporter.guard("collectives"):
            ledger.batch_launched(ops, work)
        return work

    return end_coalescing


def _watch_buffer_broadcasts(exporter: Exporter, distributed: Any) -> None:
    """A DDP model with buffers waits for a late peer here, before its forward pass, and not in its all_reduce."""
    broadcast = distributed._broadcast_coalesced

    @uncompiled
    @wraps(broadcast)
    def _broadcast_coalesced(*args: Any, **kwargs: Any) -> Any:
        recorder = exporter.recorder
        if recorder is None or (ledger := recorder.ledger) is None:
            return broadcast(*args, **kwargs)
        entered = ledger.enter_peers_phase()
        try:
            return broadcast(*args, **kwargs)
        finally:
            now = monotonic()
            if entered:
                recorder.leave(now)
            if ledger.by_work:
                with exporter.guard("collectives"):
                    ledger.sweep(now)

    exporter.patches.replace(distributed, "_broadcast_coalesced", _broadcast_coalesced)
