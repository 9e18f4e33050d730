"""Each op from its call to its completion.

The training thread, the autograd thread and the housekeeping thread all come here, with no lock: whoever takes an op
out of `pending`, which is one atomic step, is the one that finishes it.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import (
    BLOCKING_SERIAL,
    GROUP_COMPLETED,
    GROUP_ENTERED,
    HISTOGRAM_SLOTS,
    HOST_HISTOGRAMS,
    OP_BYTES,
    PROGRESS_AT,
)
from train_exporter.model.vocabulary import BARRIER, OPS, PEERS, SEND, STARTUP
from train_exporter.rank.frames import Issuer, IssuerFinder
from train_exporter.rank.probes.collectives import hooks
from train_exporter.rank.probes.collectives.channels import Channel, Channels
from train_exporter.rank.probes.collectives.kernels import Kernels
from train_exporter.rank.probes.collectives.op import Captured, Op
from train_exporter.rank.probes.collectives.polling import Poller
from train_exporter.rank.probes.cuda import clock as device_clock
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

_MOST_PENDING = 16384
_DONE_ONLY_BY_WAIT = (SEND, SEND + 1, OPS.index("reduce_scatter"))  # on gloo, is_completed() is false until then


class Ledger:
    def __init__(self, exporter: Exporter, recorder: Recorder) -> None:
        self._exporter, torch = exporter, exporter.torch
        self.recorder, self.board, self.slots = recorder, recorder.board, recorder.slots
        self.channels = Channels(recorder.board, torch)
        self.pending: dict[Op, bool] = {}  # oldest first
        self.by_work: dict[int, Op] = {}  # the ops on the host
        self.calling: dict[int, Op] = {}  # by thread, the op whose call has not returned
        self.last_on_device: Op | None = None  # of the training loop
        self.last_in_backward: Op | None = None
        self.has_side_threads = False
        self._in_peers_phase = False  # a barrier's call has entered it
        # Not -1 on the autograd engine's threads, whose pass no hook has seen if the engine was called directly.
        self._graph_task = torch._C._current_graph_task_id
        self.find_issuer = IssuerFinder(torch).find
        self.backward_issuer: Issuer = ()  # the autograd thread's stack does not show who called `backward`
        self.hooks = hooks.Hooks(exporter, self) if hooks.are_offered(torch) else None
        self._kernels: Kernels | None = None
        with exporter.guard("collectives"):
            self._kernels = Kernels(exporter, self, for_ops=self.hooks is None)
        self._poller = Poller(torch, self)
        recorder.tasks.append(("collectives", self._poller.poll))

    def watch(self, group: Any) -> None:
        if self.hooks is not None and self.channels.is_native(group):
            self.hooks.add(group)

    def in_foreground(self) -> bool:
        """Whether a call from this thread is the training loop's own."""
        if (thread := get_ident()) == self.recorder.thread or self._graph_task() != -1:
            return True
        # A DDP hook's callback runs on a backend's thread, of which Python knows nothing or keeps a dummy.
        started = (each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-"))
        return self.recorder.backward_depth > 0 and thread not in started

    # The call.

    def begin(self, channel: Channel, kind: int, size: int, peer: int, is_async: bool, tensor: Any) -> None:
        """Follow it with `launched` or `call_failed`, for the op that this puts in `calling`."""
        recorder, thread = self.recorder, get_ident()
        if thread in self.calling:
            self.call_failed(thread)
        if recorder.captured is not None and channel.runs_ahead:
            channel.captured = True
            recorder.captured.append((channel, kind, size, peer))
            return
        self.calling[thread] = op = self.enter(channel, kind, size, peer, is_async)
        if thread != recorder.thread and not self.in_foreground():
            op.foreground, self.has_side_threads = False, True
        elif channel.runs_ahead:
            self._begin_on_device(op, tensor)
        elif self.by_work:
            self.sweep(op.began)
        if kind >= SEND and op.foreground:
            recorder.worked = op.began

    def enter(self, channel: Channel, kind: int, size: int, peer: int, is_async: bool) -> Op:
        channel.used_at = now = monotonic()
        if kind < SEND:
            self.slots[channel.base + GROUP_ENTERED] = channel.entered = position = channel.entered + 1
        else:
            position = self.channels.count_link(channel, peer, kind, 1)
        # The ops of a batch are waited for together, which the diagnosis knows by their equal ages.
        op = Op(channel, kind, position, peer, size, channel.batch[0].began if channel.batch else now, is_async)
        self.pending[op] = True
        if len(self.pending) > _MOST_PENDING:
            self.finish(next(iter(self.pending)), now)
        return op

    def _begin_on_device(self, op: Op, tensor: Any) -> None:
        recorder, channel = self.recorder, op.channel
        op.issuer = self.find_issuer(3)
        if channel.device_index is None and tensor is not None and tensor.is_cuda:
            channel.device_index = tensor.get_device()
            device_clock.start(self._exporter, recorder, channel.device_index)
        # A call to gloo only queues the op. NCCL's may block: in a barrier, or to set up a communicator.
        if op.kind == BARRIER:
            self._in_peers_phase = self.enter_peers_phase()
        if (clock := recorder.device) is not None and channel.device_index in (clock.index, None):
            clock.op_began(op, op.is_async or channel.batch is not None)
        if not op.issuer and recorder.backward_depth:
            op.issuer = self.backward_issuer
        self.show_blocked(op, op.began)

    def launched(self, op: Op, work: Any) -> None:
        if (channel := op.channel).runs_ahead:
            if op.foreground:
                is_timed_async = op.is_async and op.end_timing is not None
                self._returned_on_device(op, work, sys._getframe(1).f_back if is_timed_async else None)
            if channel.batch is not None:
                channel.batch.append(op)
            else:
                self._follow_on_device((op,), work)
        elif work is None:
            self.finish(op, monotonic())
        else:
            op.work, self.by_work[id(work)] = work, op
            if op.kind not in _DONE_ONLY_BY_WAIT:
                op.is_done = work.is_completed
            if self.recorder.backward_depth and op.is_async and op.kind < SEND:
                self.last_in_backward = op

    def _returned_on_device(self, op: Op, work: Any, caller: FrameType | None = None) -> None:
        self.slots[BLOCKING_SERIAL] = 0.0
        self.last_on_device = op
        if op.end_timing is not None and (clock := self.recorder.device) is not None:
            clock.op_launched(op, work, caller)
        if self._in_peers_phase:
            self._in_peers_phase = False
            self.recorder.leave(monotonic())

    def batch_launched(self, ops: Sequence[Op], work: Any) -> None:
        """A coalesced batch is one launch, with one Work."""
        if ops[0].foreground and (clock := self.recorder.device) is not None:
            clock.batch_launched(ops, work)
        self._follow_on_device(ops, work)

    def _follow_on_device(self, ops: Sequence[Op], work: Any) -> None:
        """Finds a way to learn of their completion that does not hold the Work, which keeps GPU memory in use."""
        first, clock = ops[0], self.recorder.device
        channel = first.channel
        is_done: Callable[[], bool] | None = None
        if channel.readable:
            if work is not None and channel.has_result_futures:
                try:
                    is_done = partial(_has_succeeded, work.get_future_result())
                except (AttributeError, RuntimeError):  # before torch 2.6, and on other backends
                    channel.has_result_futures = False
            if is_done is None and first.mark and clock is not None and (work is None or not first.is_async):
                is_done = clock.mark()  # the op is on the current stream
            is_done = is_done or self._poller.follow_by_status(channel)
        self.follow(ops, is_done)

    def follow(self, ops: Sequence[Op], is_done: Callable[[], bool] | None) -> None:
        for op in ops:
            if is_done is not None and op.channel.readable:
                op.is_done = is_done
            else:
                self.channels.give_up_on(op.channel)
                self.finish(op, monotonic())

    def replaying(self, captured: Sequence[Captured]) -> list[Op]:
        """Enters a CUDA graph's ops. Pass them to `follow` once it has been launched."""
        ops, issuer = [self.enter(*op, False) for op in captured if op[0].backend is not None], self.find_issuer(2)
        for op in ops:
            op.issuer = issuer
        if (clock := self.recorder.device) is not None:
            clock.replaying(ops)
        return ops

    def call_failed(self, thread: int) -> None:
        """The backend refused the op, or failed to launch it, so it takes no position."""
        if (op := self.calling.pop(thread, None)) is None or not self.drop(op):
            return
        channel = op.channel
        if op.kind >= SEND:
            self.channels.count_link(channel, op.peer, op.kind, -1)
        elif channel.entered == op.position:
            self.slots[channel.base + GROUP_ENTERED] = channel.entered = op.position - 1
        if op.foreground and channel.runs_ahead:
            self.slots[BLOCKING_SERIAL] = 0.0
            if thread == get_ident():
                self._returned_on_device(op, None)

    # Waiting.

    def show_blocked(self, op: Op, since: float, timeout_seconds: float = 0.0) -> None:
        """Shows that the training thread is held up in `op`, until BLOCKING_SERIAL is cleared."""
        self.board.set_blocking(
            since, op.kind, op.channel.slot, op.position, op.peer, op.size, op.mark, timeout_seconds
        )

    def enter_peers_phase(self) -> bool:
        return self.recorder.base != STARTUP and self.recorder.enter(PEERS, monotonic())

    def backward_ended(self, now: float) -> None:
        """DDP's reducer waits for its buckets in C++, from its last launch to the end of the pass."""
        last, self.last_in_backward = self.last_in_backward, None
        if last is None:
            return
        for op in list(self.by_work.values()):
            if op.is_done is None or (work := op.work) is None:
                continue
            # Gloo completes the future, which is what DDP waits for, a moment before the Work.
            if work.is_completed() or (op.channel.backend_name == "gloo" and _future_is_done(work)):
                self.finish(op, now)
        if not last.waited and last not in self.pending:
            self.recorder.count_as_waiting(now - last.began, now)

    # The end.

    def drop(self, op: Op) -> bool:
        """False if it was no longer pending."""
        if not self.pending.pop(op, False):
            return False
        work = op.weak_work() if op.weak_work else op.work
        op.work = op.weak_work = op.is_done = None
        if work is not None:
            self.by_work.pop(id(work), None)
        return True

    def finish(self, op: Op, now: float, completed: bool = True) -> None:
        if not self.drop(op):
            return
        slots, channel, kind = self.slots, op.channel, op.kind
        slots[OP_BYTES + kind] += op.size
        self.board.observe(HOST_HISTOGRAMS + kind * HISTOGRAM_SLOTS, now - op.began if now > op.began else 0.0)
        self.board.add_event(kind, op.began, now, channel.slot, op.position, op.size)
        if completed:
            if op.foreground:
                slots[PROGRESS_AT] = now
            if kind < SEND and op.position > channel.completed:
                slots[channel.base + GROUP_COMPLETED] = channel.completed = op.position

    def sweep(self, now: float) -> None:
        """Finishes the ops on the host whose Work has completed."""
        for op in list(self.by_work.values()):
            if (is_done := op.is_done) is not None and is_done():
                self.finish(op, now)

    def forget(self, group: Any) -> None:
        """`group`, or with None every group, is about to be destroyed."""
        self._poller.settle(monotonic())
        if (clock := self.recorder.device) is not None:
            clock.flush(True)
        if self.hooks is not None:
            self.hooks.remove(group)
        self.let_go(group)

    def let_go(self, group: Any) -> None:
        """The part of `forget` that touches neither the GPU nor torch, for a group that has been aborted."""
        self.channels.remove(None if group is None else id(group))
        self.last_on_device = self.last_in_backward = None
        for op in list(self.pending):
            if op.channel.backend is None:
                # NCCL finishes what it has launched before it goes. The position stays open, as that may never happen.
                self.finish(op, monotonic(), completed=False) if op.channel.runs_ahead and op.is_done else self.drop(op)
        self._poller.publish(monotonic())

    def close(self) -> None:
        self.forget(None)
        self._close_kernels()

    def abandon(self) -> None:
        """In a forked child. Destroying a backend there would wait for threads that the fork did not copy."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._close_kernels()

    def _close_kernels(self) -> None:
        kernels, self._kernels = self._kernels, None
        if kernels is not None:
            kernels.close()


def _has_succeeded(future: Any) -> bool:
    """An op that has timed out or lost its peer has a result too. It stays open, which marks the rank as a victim."""
    return bool(future.done() and future.value() == 0)


def _future_is_done(work: Any) -> bool:
    with suppress(RuntimeError):
        return bool(work.get_future().done())
    return False


def ledger_of(exporter: Exporter, recorder: Recorder) -> Ledger:
    if recorder.ledger is None:
        recorder.ledger = Ledger(exporter, recorder)
    return recorder.ledger
