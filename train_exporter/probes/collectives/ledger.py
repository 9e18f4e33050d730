"""Each op from its call to its completion.

The training thread, the autograd thread and the housekeeping thread all come here, with no lock: whoever takes an op
out of `pending`, which is one atomic step, is the one that finishes it.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from contextlib import suppress
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import (
    BLOCKING_SERIAL,
    ESTIMATED,
    GROUP_COMPLETED,
    GROUP_ENTERED,
    OP_SLOTS,
    OP_TOTALS,
    PENDING,
    PROGRESS_AT,
)
from train_exporter.board.vocabulary import BARRIER, OPS, PEERS, SEND, STARTUP
from train_exporter.probes.collectives.channels import Channel, Channels
from train_exporter.probes.collectives.op import Op
from train_exporter.probes.collectives.polling import Poller
from train_exporter.probes.collectives.sampler import Sampler
from train_exporter.probes.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.probes.exporter import Exporter

_MOST_PENDING = 16384
_NEVER_POLLS_TRUE = (SEND, SEND + 1, OPS.index("reduce_scatter"))  # on gloo, until wait() is called


class Ledger:
    def __init__(self, exporter: Exporter, recorder: Recorder) -> None:
        self.recorder, self.board, self.slots = recorder, recorder.board, recorder.slots
        self.channels = Channels(recorder.board, exporter.torch)
        self.pending: dict[Op, bool] = {}  # oldest first
        self.by_work: dict[int, Op] = {}
        self.unwritten: deque[tuple[int, float, float, float, int, int]] = deque()  # events of untimed ops
        self.calling: set[int] = set()  # the threads inside a call from Python, which the kernel must not count again
        # Not -1 on the autograd engine's threads, whose pass no hook has seen if the engine was called directly.
        self._graph_task = getattr(exporter.torch._C, "_current_graph_task_id", lambda: -1)
        self.sampler = Sampler(exporter, self)
        self.poller = Poller(exporter, self)
        recorder.tasks.append(("collectives", self.poller.poll))

    def in_foreground(self) -> bool:
        """Whether a call from this thread is the training loop's own."""
        recorder = self.recorder
        return recorder.backward_depth > 0 or get_ident() == recorder.thread or self._graph_task() != -1

    def begin(self, channel: Channel, kind: int, size: int, peer: int = -1) -> Op:
        recorder = self.recorder
        channel.used_at = now = monotonic()
        channel.calls += 1
        sequence = channel.sequence()
        channel.unseen += sequence - channel.seen
        channel.seen = sequence
        foreground = self.in_foreground()
        if kind >= SEND:
            position = self.channels.count_link(channel, peer, kind) if peer >= 0 else 0
            if foreground:
                recorder.worked = now
        else:
            self.slots[channel.base + GROUP_ENTERED] = position = sequence - channel.offset + 1
        op = Op(channel, kind, position, peer, size, now, sequence, foreground)
        if channel.batch:
            op.began = channel.batch[0].began  # the ops of a batch are waited for together
        if not foreground:
            channel.background = True
        self.pending[op] = True
        if len(self.pending) > _MOST_PENDING:
            self.finish(next(iter(self.pending)), now)
        return op

    def returned(self, op: Op, counts_once: bool = False) -> None:
        """The call is over, by an exception or not. `counts_once` is for an op that is made of sends and receives."""
        channel = op.channel
        channel.calls -= 1
        if op.kind < SEND:
            channel.counted += 1
        channel.seen = sequence = channel.sequence()
        if op.kind >= SEND or counts_once:
            channel.offset += sequence - op.sequence - counts_once
        op.sequences, op.sequence = sequence - op.sequence, sequence
        self.slots[channel.base + GROUP_ENTERED] = op.last_position = sequence - channel.offset

    def launched(self, op: Op, work: Any, from_python: bool) -> None:
        channel = op.channel
        if channel.batch is not None:
            channel.batch.append(op)
        elif channel.runs_ahead:
            self.launched_on_device([op], work)
        elif work is None:
            self.finish(op, monotonic())
        else:
            if op.kind not in _NEVER_POLLS_TRUE:
                op.work = work
                self.by_work[id(work)] = op
            elif from_python:
                self._follow_weakly(op, work)
            op.launched = True
            if self.recorder.backward_depth and op.kind < SEND:
                self.sampler.backward_ops.append(op)

    def launched_on_device(self, ops: list[Op], work: Any) -> None:
        """Never holds the Work, which would keep device memory in use."""
        channel = ops[0].channel
        if ops[0].kind >= SEND:
            channel.p2p_sequence += 1
            for op in ops:
                op.sequence = channel.p2p_sequence
        for op in ops:
            op.launched = True
            if not channel.readable:
                self.finish(op, monotonic())
        if work is not None and (ops[0].kind == BARRIER or not channel.readable):  # only then can wait() block
            self._follow_weakly(ops[0], work)

    def _follow_weakly(self, op: Op, work: Any) -> None:
        key = id(work)

        def dropped(_: object) -> None:
            self.by_work.pop(key, None)
            if not op.channel.runs_ahead:
                self.finish(op, monotonic())

        op.watching = weakref.ref(work, dropped)
        self.by_work[key] = op

    def block(self, op: Op, since: float, waits: bool, timeout_seconds: float = 0.0) -> bool:
        """Shows that the training thread is held up in `op`. Pass the result to `unblock`."""
        self.board.set_blocking(op.kind, op.channel.slot, op.position, op.peer, op.size, since, timeout_seconds)
        return waits and self.recorder.base != STARTUP and self.recorder.enter(PEERS, monotonic())

    def unblock(self, entered: bool) -> None:
        self.slots[BLOCKING_SERIAL] = 0.0
        if entered:
            self.recorder.leave(monotonic())

    def drop(self, op: Op) -> bool:
        """False if it was no longer pending."""
        if not self.pending.pop(op, False):
            return False
        if (work := op.work) is not None:
            self.by_work.pop(id(work), None)
            op.work = None
        return True

    def finish(self, op: Op, now: float) -> None:
        if self.drop(op):
            op.seconds = max(now - op.began, 0.0)
            if op.foreground:
                self.slots[PROGRESS_AT] = now
            position = op.last_position if op.kind < SEND else op.position
            self.count(op.channel, op.kind, position, op.size, op.began, now, op.mark)

    def count(
        self, channel: Channel, kind: int, position: int, size: int, began: float, ended: float, mark: float = 0.0
    ) -> None:
        totals = OP_TOTALS + kind * OP_SLOTS
        self.slots[totals] += size
        self.board.observe(totals + 1, ended - began if ended > began else 0.0)
        event = kind, began, ended, channel.slot + mark, position, size
        if mark == ESTIMATED and not self.recorder.tracing:  # a trace needs it written in its own step
            self.unwritten.append(event)
        else:
            if self.unwritten:
                self.write_events()
            self.board.add_event(*event)
        if kind < SEND and position > channel.completed:
            self.slots[channel.base + GROUP_COMPLETED] = channel.completed = position

    def write_events(self) -> None:
        """Writing them in one go, with warm caches, costs a fraction of writing each inside its step."""
        with suppress(IndexError):
            while True:
                self.board.add_event(*self.unwritten.popleft())

    def sweep(self, now: float) -> None:
        """Finishes the host ops whose Work has completed."""
        for op in list(self.by_work.values()):
            if (work := op.work) is not None and work.is_completed():
                self.finish(op, now)

    def forget(self, group: Any) -> None:
        """`group`, or with None every group, is about to be destroyed."""
        self.poller.settle(monotonic())
        self.channels.remove(None if group is None else id(group))
        for op in list(self.pending):
            # NCCL finishes what it has launched before it goes. The position stays open, as that may never happen.
            if op.channel.backend is None and self.drop(op) and op.launched and op.channel.runs_ahead:
                self.count(op.channel, op.kind, 0, op.size, op.began, monotonic())
        self.sampler.forget_released()
        self.board.write(PENDING, [])

    def close(self) -> None:
        self.forget(None)
        self.sampler.close()

    def abandon(self) -> None:
        """In a forked child. Destroying a backend there would wait for threads that the fork did not copy."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.sampler.close()


def ledger_of(exporter: Exporter, recorder: Recorder) -> Ledger:
    if recorder.ledger is None:
        recorder.ledger = Ledger(exporter, recorder)
    return recorder.ledger
