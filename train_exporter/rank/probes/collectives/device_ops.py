"""Ops that are queued on a GPU, as NCCL's are. The call returns at once, and the CPU may run many ops ahead.

So the stack of a hung rank does not show the op that is stuck. Each op therefore gets its call site, and a mark just
before it in the stream, which shows whether the GPU has reached it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

from train_exporter.model.vocabulary import BARRIER
from train_exporter.rank.context import Context
from train_exporter.rank.frames import CallSite, CallSiteFinder
from train_exporter.rank.probes.collectives import device_timing
from train_exporter.rank.probes.collectives.flight_recorder import FlightRecorder
from train_exporter.rank.probes.collectives.op import Op
from train_exporter.rank.probes.collectives.tracker import Tracker
from train_exporter.rank.probes.cuda.allocator import follow_allocator
from train_exporter.rank.probes.cuda.clock import Capture, DeviceClock, start_clock


class DeviceOps:
    def __init__(self, context: Context, tracker: Tracker) -> None:
        self._context, self._tracker, self._recorder = context, tracker, tracker.recorder
        self.flight_recorder = FlightRecorder()
        self.latest: Op | None = None  # of the training loop
        self._find_call_site = CallSiteFinder(context.torch).find
        self._backward_call_site: CallSite = ()
        self._entered_peers_phase = False

    def _backward_began(self) -> None:
        """Autograd runs a GPU's backward pass on another thread, whose stack does not show who called `backward`."""
        self._backward_call_site = self._find_call_site(1)

    def began(self, op: Op, tensor: Any) -> None:
        recorder, communicator = self._recorder, op.communicator
        op.call_site = self._find_call_site(3)
        if self.latest is None and self._backward_began not in recorder.on_backward_began:
            recorder.on_backward_began.append(self._backward_began)  # not sooner, so that gloo does not pay for it
        if communicator.device_index is None and tensor is not None and tensor.is_cuda:
            communicator.device_index = tensor.get_device()
            start_clock(self._context, recorder, communicator.device_index)
            follow_allocator(self._context, recorder)
        if op.kind == BARRIER:
            self._entered_peers_phase = recorder.enter_peers_phase()
        clock = recorder.part(DeviceClock)
        if clock is not None and communicator.device_index in (clock.index, None):
            clock.on_stream(device_timing.begin, clock, op, recorder.in_backward)
        if not op.call_site and recorder.in_backward:
            op.call_site = self._backward_call_site
        # NCCL's call can block the CPU: in a barrier, or while it connects to peers for the first time.
        self._tracker.show_blocked(op, op.began)

    def returned(self, op: Op, work: Any, caller: FrameType | None) -> None:
        if op.from_loop:
            self.leave_call(op, work, caller)
        if op.communicator.coalesced is not None:
            op.communicator.coalesced.append(op)
        else:
            self.await_end((op,), self._completion_check(op, work))

    def leave_call(self, op: Op, work: Any, caller: FrameType | None) -> None:
        self._tracker.show_unblocked()
        self.latest = op
        if op.end_timing is not None and (clock := self._recorder.part(DeviceClock)):
            clock.on_stream(device_timing.end, clock, op, work, caller)
        if self._entered_peers_phase:
            self._entered_peers_phase = False
            self._recorder.leave(monotonic())

    def coalesced_launched(self, ops: Sequence[Op], work: Any) -> None:
        """Coalesced ops are launched together when their block ends, and share one Work."""
        if ops[0].from_loop and (clock := self._recorder.part(DeviceClock)):
            clock.on_stream(device_timing.coalesced_launched, clock, ops, work)
        self.await_end(ops, self._completion_check(ops[0], work))

    def _completion_check(self, op: Op, work: Any) -> Callable[[], bool] | None:
        """Returns a function that tells whether the op is over, or None if there is no way to know.

        The function must not hold the Work, which would keep the op's tensors in GPU memory until our next poll.
        """
        communicator = op.communicator
        if not communicator.ends_visible:
            return None
        if work is not None and communicator.has_result_futures:
            try:
                return partial(_has_succeeded, work.get_future_result())
            except (AttributeError, RuntimeError):  # before torch 2.6, and on some other backends
                communicator.has_result_futures = False
        # A synchronous op runs on the current stream, so it is over when the GPU reaches a mark queued behind it.
        clock = self._recorder.part(DeviceClock)
        ran_on_this_stream = work is None or not op.is_async
        if clock and op.mark and ran_on_this_stream and (mark := clock.on_stream(clock.marks.add, monotonic())):
            return partial(clock.marks.is_reached, mark)
        return self.flight_recorder.completion_check(communicator)

    def await_end(self, ops: Sequence[Op], is_done: Callable[[], bool] | None) -> None:
        """An op whose end we cannot see is counted at once, since it would otherwise look like a stall."""
        for op in ops:
            if is_done is not None and op.communicator.ends_visible:
                op.is_done = is_done
            else:
                self._tracker.communicators.mark_ends_invisible(op.communicator)
                self._tracker.finish(op, monotonic())

    def enter_graph(self, capture: Capture) -> list[Op]:
        """Enters the ops of a CUDA graph that is about to be replayed. Pass them to `await_end` afterwards."""
        ops = [
            self._tracker.enter(communicator, kind, size, peer, is_async=False)
            for communicator, kind, size, peer in capture
            if communicator.backend is not None
        ]
        call_site = self._find_call_site(2)
        for op in ops:
            op.call_site = call_site
        if clock := self._recorder.part(DeviceClock):
            clock.on_stream(device_timing.begin_graph, clock, ops)
        return ops


def _has_succeeded(future: Any) -> bool:
    """An op that timed out or lost a peer has a result other than 0. It stays pending, which shows a victim."""
    return bool(future.done() and future.value() == 0)
