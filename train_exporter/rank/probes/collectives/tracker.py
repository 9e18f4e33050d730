"""Keeps each op from its call to its completion. Only this module advances a communicator's positions.

An op leaves in one of three ways. `finish` counts it. `drop` forgets it and leaves its position entered, as after a
failed wait, when peers may still be in the op. `withdraw` takes its position back too, as when the call was refused.

Any thread may call in: the loop's, autograd's, a backend's, the script's others and ours. A lock could deadlock
training, and none is needed. CPython switches threads only at calls and loops, so a counter's update is never split.
Taking an op out of `pending` is atomic too, and only the thread that does so goes on to finish the op.
"""

import threading
from time import monotonic
from typing import Any

from train_exporter.board import layout
from train_exporter.board.layout import (
    GROUP_BYTES,
    GROUP_COMPLETED,
    GROUP_ENTERED,
    HISTOGRAM_SLOTS,
    HOST_HISTOGRAMS,
    OP_BYTES,
)
from train_exporter.model.vocabulary import OPS, RECV, SEND
from train_exporter.rank.context import Context
from train_exporter.rank.probes.collectives.communicators import Communicator, Communicators
from train_exporter.rank.probes.collectives.op import Op
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import CURRENT_GRAPH_TASK

_MOST_PENDING = 16384  # past this, the oldest is finished unseen, so that memory stays bounded
_DONE_ONLY_BY_WAIT = (SEND, RECV, OPS.index("reduce_scatter"))  # gloo's is_completed() stays false until wait()


class Tracker:
    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._context, self._graph_task = context, CURRENT_GRAPH_TASK.get()
        self.recorder, self.board, self.slots = recorder, recorder.board, recorder.slots
        self.communicators = Communicators(recorder.board, context.torch)
        self.pending: dict[Op, bool] = {}  # used as an ordered set, oldest first
        self.by_work: dict[int, Op] = {}  # the pending ops on gloo, by the id of their Work
        self.last_in_backward: Op | None = None  # the running backward pass's latest asynchronous op on gloo
        recorder.on_backward_ended.append(self._backward_ended)

    def called_from_loop(self) -> bool:
        """Whether the calling thread acts for the training loop, and is not a side thread of the script."""
        thread = threading.get_ident()
        if thread == self.recorder.training_thread or self._graph_task() != -1:
            return True
        # A DDP communication hook continues on one of the backend's threads. Python lists those as "Dummy-" at most.
        scripts_threads = (each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-"))
        return self.recorder.in_backward and thread not in scripts_threads

    def enter(self, communicator: Communicator, kind: int, size: int, peer: int, is_async: bool) -> Op:
        communicator.used_at = now = monotonic()
        if kind < SEND:
            position = communicator.entered + 1
            self.slots[communicator.first_slot + GROUP_ENTERED] = communicator.entered = position
            self.slots[communicator.first_slot + GROUP_BYTES] = size
        else:
            position = self.communicators.count_with_peer(communicator, peer, kind, 1)
        # Coalesced ops are waited for together. They share one start time, which is how the diagnosis can tell.
        began = communicator.coalesced[0].began if communicator.coalesced else now
        op = Op(communicator, kind, position, peer, size, began, is_async)
        self.pending[op] = True
        if len(self.pending) > _MOST_PENDING:
            self.finish(next(iter(self.pending)), now)
        return op

    def withdraw(self, op: Op) -> bool:
        """Takes back the position of an op that the backend refused, since no peer will see that op."""
        if not self.drop(op):
            return False
        communicator = op.communicator
        if op.kind >= SEND:
            self.communicators.count_with_peer(communicator, op.peer, op.kind, -1)
        elif communicator.entered == op.position:
            self.slots[communicator.first_slot + GROUP_ENTERED] = communicator.entered = op.position - 1
            self.slots[communicator.first_slot + GROUP_BYTES] = 0
        return True

    def keep_work(self, op: Op, work: Any) -> None:
        """Keeps the Work of an op that gloo has accepted, in order to ask it later whether the op is over."""
        if work is None:
            self.finish(op, monotonic())
            return
        op.work, self.by_work[id(work)] = work, op
        if op.kind not in _DONE_ONLY_BY_WAIT:
            op.is_done = work.is_completed
        if self.recorder.in_backward and op.is_async and op.kind < SEND:
            self.last_in_backward = op

    def show_blocked(self, op: Op, since: float, timeout_seconds: float = 0.0) -> None:
        """Shows on the board that the training thread is inside this op's call or wait, until `show_unblocked`."""
        row = op.communicator.row
        self.board.set_blocking(since, op.kind, row, op.position, op.peer, op.size, op.mark, timeout_seconds)

    def show_unblocked(self) -> None:
        self.slots[layout.BLOCKING_SERIAL] = 0.0

    def finish_completed_work(self, now: float) -> None:
        for op in list(self.by_work.values()):
            if (is_done := op.is_done) is not None and is_done():
                self.finish(op, now)

    def _backward_ended(self, now: float) -> None:
        """DDP waits for its buckets in C++, where no hook sees it, from its last launch to the end of the pass."""
        last, self.last_in_backward = self.last_in_backward, None
        if last is None:
            return
        try:
            for op in list(self.by_work.values()):
                if (is_done := op.is_done) is not None and (is_done() or _future_is_done(op)):
                    self.finish(op, now)
            if not last.waited and last not in self.pending:
                self.recorder.count_as_waiting(now - last.began, now)
        except Exception as error:
            self._context.failed("collectives", error)

    def drop(self, op: Op) -> bool:
        """Forgets an op without counting it. Returns False if another thread has already taken it."""
        if not self.pending.pop(op, False):
            return False
        work = op.weak_work() if op.weak_work else op.work
        op.work = op.weak_work = op.is_done = None
        if work is not None:
            self.by_work.pop(id(work), None)
        return True

    def finish(self, op: Op, now: float, completed: bool = True) -> None:
        """Counts an op's bytes and duration. Unless `completed`, its position stays open and it is no progress."""
        if not self.drop(op):
            return
        slots, communicator, kind = self.slots, op.communicator, op.kind
        slots[OP_BYTES + kind] += op.size
        self.board.observe(HOST_HISTOGRAMS + kind * HISTOGRAM_SLOTS, now - op.began if now > op.began else 0.0)
        self.board.add_event(kind, op.began, now, communicator.row, op.position, op.size)
        if completed and op.from_loop:
            slots[layout.COMMUNICATED_AT] = now
        if completed and kind < SEND and op.position > communicator.completed:
            slots[communicator.first_slot + GROUP_COMPLETED] = communicator.completed = op.position


def _future_is_done(op: Op) -> bool:
    """Gloo completes an op's future, which is what DDP waits for, a moment before it completes the Work."""
    try:
        return op.communicator.backend_name == "gloo" and (work := op.work) is not None and work.get_future().done()
    except RuntimeError:
        return False
