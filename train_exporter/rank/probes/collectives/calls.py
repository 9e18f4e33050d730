"""The three moments of a call to a backend: it begins, and then it returns or raises."""

import sys
from threading import get_ident
from typing import Any

from train_exporter.board.layout import BACKWARD_PASSES, GROUP_SIDE
from train_exporter.model.vocabulary import SEND
from train_exporter.rank.context import Context
from train_exporter.rank.probes.collectives.communicators import Communicator
from train_exporter.rank.probes.collectives.device_ops import DeviceOps
from train_exporter.rank.probes.collectives.op import Op
from train_exporter.rank.probes.collectives.tracker import Tracker
from train_exporter.rank.probes.cuda.clock import Capture
from train_exporter.rank.recorder import Recorder


class Calls:
    """`began` and `returned` must be called straight from the hook or kernel, since they look at the frames above."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tracker = Tracker(context, recorder)
        self.device_ops = DeviceOps(context, self.tracker)
        self.running: dict[int, Op] = {}  # for each thread, the op whose call has not returned
        self.has_side_threads = False

    def began(self, communicator: Communicator, kind: int, size: int, peer: int, is_async: bool, tensor: Any) -> None:
        recorder, tracker, thread = self.recorder, self.tracker, get_ident()
        if thread in self.running:  # the last call raised, for which torch skips the hook that follows it
            self.raised(thread)
        if communicator.on_gpu and (capture := recorder.part(Capture)) is not None:
            communicator.in_graph = True  # a captured op does not run now; graphs.py enters it at each replay
            capture.append((communicator, kind, size, peer))
            return
        self.running[thread] = op = tracker.enter(communicator, kind, size, peer, is_async)
        if tracker.by_work and not communicator.on_gpu:  # a Work that we keep holds on to its tensors
            tracker.finish_completed_work(op.began)
        if thread != recorder.training_thread and not tracker.called_from_loop():
            op.from_loop, self.has_side_threads = False, True
            if kind < SEND:
                recorder.slots[communicator.first_slot + GROUP_SIDE] = op.position
            return
        if communicator.on_gpu:
            if recorder.in_backward:
                op.backward_pass = recorder.slots[BACKWARD_PASSES]
            self.device_ops.began(op, tensor)
        if kind >= SEND:  # for a pipeline stage with no loader, a send or recv is what begins a step
            recorder.worked_at = op.began

    def returned(self, work: Any) -> None:
        op = self.running.pop(get_ident(), None)
        if op is None:
            return
        if op.communicator.on_gpu:
            needs_caller = op.is_async and op.end_timing is not None
            self.device_ops.returned(op, work, sys._getframe(1).f_back if needs_caller else None)
        else:
            self.tracker.keep_work(op, work)

    def raised(self, thread: int) -> None:
        """The backend refused the op, or failed to launch it. The housekeeping thread may be the one to find out."""
        op = self.running.pop(thread, None)
        if op is not None and self.tracker.withdraw(op) and op.from_loop and op.communicator.on_gpu:
            self.tracker.show_unblocked()
            if thread == get_ident():
                self.device_ops.leave_call(op, None, None)
