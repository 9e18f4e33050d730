"""Sees the collectives that Python calls, by wrapping the methods of ProcessGroup and Work."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from time import monotonic
from types import MethodType
from typing import TYPE_CHECKING, Any

from train_exporter.board.vocabulary import BARRIER, OPS, PEERS, SEND, STARTUP
from train_exporter.probes.collectives.ledger import Ledger
from train_exporter.probes.collectives.op import Op, payload
from train_exporter.probes.compiling import uncompiled

if TYPE_CHECKING:
    from train_exporter.probes.exporter import Exporter

# By op: the argument that holds this rank's data, and the methods. A release has only some of the names.
_METHODS = {
    "all_reduce": (0, "allreduce allreduce_coalesced"),
    "all_gather": (
        1,
        "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced "
        "all_gather_single all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        1,
        "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced "
        "reduce_scatter_single reduce_scatter_single_coalesced",
    ),
    "broadcast": (0, "broadcast"),
    "barrier": (0, "barrier monitored_barrier"),
    "all_to_all": (1, "alltoall alltoall_base all_to_all_single"),
    "reduce": (0, "reduce"),
    "gather": (1, "gather"),
    "scatter": (0, "scatter"),
    "send": (0, "send"),
    "recv": (0, "recv recv_anysource"),
}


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
    group_type, work_type = torch._C._distributed_c10d.ProcessGroup, torch._C._distributed_c10d.Work

    def wrap(owner: type, name: str, make: Callable[..., Any], *details: Any) -> None:
        original = getattr(owner, name)
        exporter.patches.replace(owner, name, _ForExactType(owner, original, make(exporter, original, *details)))

    for op, (data_index, names) in _METHODS.items():
        for name in names.split():
            if hasattr(group_type, name):
                wrap(group_type, name, _recording_call, name, OPS.index(op), data_index)
    wrap(work_type, "wait", _recording_wait)
    wrap(group_type, "_start_coalescing", _opening_batch)
    wrap(group_type, "_end_coalescing", _launching_batch)
    _watch_captures(exporter, torch.cuda.CUDAGraph)
    _watch_buffer_broadcasts(exporter, torch.distributed)


def _recording_call(exporter: Exporter, original: Any, name: str, kind: int, data_index: int) -> Any:
    monitored, names_peer = name == "monitored_barrier", name in ("send", "recv")

    def begin(ledger: Ledger, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None:
        if kind == BARRIER:
            size, device = 0, None if monitored else args[0] if args else kwargs.get("opts")
        else:
            size, device = payload(args[data_index]) if len(args) > data_index else (0, None)
        if (channel := ledger.channels.find(group, device)) is None or getattr(device, "is_meta", False):
            return None
        return ledger.begin(channel, kind, size, channel.global_rank(args[1]) if names_peer and args[1:] else -1)

    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = exporter.recorder
        if recorder is None or (ledger := recorder.ledger) is None:
            return original(group, *args, **kwargs)
        thread, op, entered = get_ident(), None, False
        try:
            op = begin(ledger, group, args, kwargs)
            # A call to gloo only queues the op. NCCL's may block, to set up a communicator.
            if op is not None and op.foreground and (op.channel.runs_ahead or monitored):
                timeout = (args[0] if args else kwargs.get("timeout")) if monitored else None
                entered = ledger.block(op, op.began, kind == BARRIER, timeout.total_seconds() if timeout else 0.0)
        except Exception as error:
            exporter.failed("collectives", error)
        ledger.calling.add(thread)
        work, succeeded = None, False
        try:
            work = original(group, *args, **kwargs)
            succeeded = True
            return work
        finally:
            ledger.calling.discard(thread)
            if op is not None:
                try:
                    if op.foreground:
                        ledger.unblock(entered)
                    ledger.returned(op, monitored)
                    ledger.launched(op, work, from_python=True) if succeeded else ledger.drop(op)
                except Exception as error:
                    exporter.failed("collectives", error)

    return call


def _recording_wait(exporter: Exporter, original: Any) -> Any:
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = exporter.recorder
        if recorder is None or (ledger := recorder.ledger) is None or (op := ledger.by_work.get(id(work))) is None:
            return original(work, *args, **kwargs)
        foreground = ledger.in_foreground()
        # Gloo's clock for a send or receive starts here, not at the call.
        entered = foreground and ledger.block(op, monotonic() if op.kind >= SEND else op.began, True)
        try:
            result = original(work, *args, **kwargs)
        except BaseException:
            if not args and not kwargs:  # after a timeout of the caller's own, the op goes on
                ledger.drop(op)
            raise
        finally:
            if foreground:
                ledger.unblock(entered)
        op.waited, op.watching = True, None  # a weak reference's callback could swallow a signal's exception
        ledger.by_work.pop(id(work), None)
        if not op.channel.runs_ahead:
            ledger.finish(op, monotonic())
        return result

    return wait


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
        first, work = ops[0], None
        if first.foreground:
            ledger.block(first, first.began, False)  # NCCL connects to the peers now
        try:
            work = original(group, *args, **kwargs)
            return work
        finally:
            with exporter.guard("collectives"):
                if first.foreground:
                    ledger.unblock(False)
                if first.kind >= SEND:  # some releases number such a batch as a collective
                    first.channel.seen = first.channel.sequence()
                    first.channel.offset = first.channel.seen - first.last_position
                ledger.launched_on_device(ops, work)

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
        entered = recorder.base != STARTUP and recorder.enter(PEERS, monotonic())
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


def _watch_captures(exporter: Exporter, graph_type: Any) -> None:
    capture_begin, capture_end = graph_type.capture_begin, graph_type.capture_end

    @wraps(capture_begin)
    def begin(*args: Any, **kwargs: Any) -> Any:
        if (recorder := exporter.recorder) is not None and recorder.ledger is not None:
            with exporter.guard("collectives"):
                recorder.ledger.poller.capture_began()
        try:
            return capture_begin(*args, **kwargs)
        except BaseException:
            capture_over()
            raise

    def capture_over() -> None:
        if (recorder := exporter.recorder) is not None and recorder.ledger is not None:
            with exporter.guard("collectives"):
                recorder.ledger.poller.capture_ended()

    @wraps(capture_end)
    def end(*args: Any, **kwargs: Any) -> Any:
        try:
            return capture_end(*args, **kwargs)
        finally:
            capture_over()

    exporter.patches.replace(graph_type, "capture_begin", begin)
    exporter.patches.replace(graph_type, "capture_end", end)
