"""Queues a mark before each op on a GPU, and has the timer (`cuda/timer.py`) record the events that measure it.

The public functions call CUDA, so they are run through `DeviceClock.on_stream`, which passes the current stream.
"""

from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

from train_exporter.model.vocabulary import ALL_REDUCE, SEND
from train_exporter.rank.frames import is_in_distributed_api
from train_exporter.rank.probes.collectives.op import Op
from train_exporter.rank.probes.cuda.clock import DeviceClock
from train_exporter.rank.probes.cuda.timer import FUNCTIONAL, WAITING, Timer


def begin(stream: int, clock: DeviceClock, op: Op, in_backward: bool) -> None:
    """Runs before the backend gets the op. It leaves in `op.end_timing` what `end` must do after the call."""
    _mark(stream, clock, op)
    timer, is_coalesced = clock.timer, op.communicator.coalesced is not None
    if not is_coalesced:
        clock.end_window_if_long(op.began)  # a loop with no steps must publish its times too
    if not timer.running:  # this step is not among those that are timed
        return
    if op.is_async or is_coalesced:
        # The op runs on the backend's own stream, and is timed from its launch to the end of the wait for it.
        timer.has_ops_elsewhere = True
        if stream == timer.stream and not is_coalesced:
            op.end_timing = partial(_launched_async, timer, op, in_backward, not op.call_site)
    elif stream == timer.stream:
        # The op runs on the training stream. Each `switch` records an event there, one before it and one after.
        activity = timer.switch(WAITING)
        op.end_timing = lambda work, caller: timer.switch(activity, (op,))
    else:
        # The op runs on another stream that the script has made current, and gets its two events there.
        timer.has_ops_elsewhere = True
        start = timer.record(stream)
        op.end_timing = lambda work, caller: timer.ran_on_side_stream(op, start, stream)


def end(stream: int, clock: DeviceClock, op: Op, work: Any, caller: FrameType | None) -> None:
    """`caller` is the innermost Python frame that called the backend, or None if C++ did on a thread of its own."""
    end_timing, op.end_timing = op.end_timing, None
    if end_timing is not None and clock.timer.running:
        end_timing(work, caller)


def coalesced_launched(stream: int, clock: DeviceClock, ops: Sequence[Op], work: Any) -> None:
    if clock.timer.running and stream == clock.timer.stream:
        _expect_wait(clock.timer, ops, work, python_gets_work=True)


def begin_graph(stream: int, clock: DeviceClock, ops: Sequence[Op]) -> None:
    """Nothing of ours can go inside a graph, so its ops are not timed, and count as reached when it starts."""
    clock.timer.has_unseen_waits = True
    marks: dict[object, int] = {}  # the first op in each sequence of positions gets a mark, which the rest share
    for op in ops:
        sequence = op.communicator, op.peer, op.kind if op.peer >= 0 else None
        if sequence not in marks:
            _mark(stream, clock, op)
        op.mark = marks.setdefault(sequence, op.mark)


def _mark(stream: int, clock: DeviceClock, op: Op) -> None:
    op.mark = clock.marks.add(stream, op.began, op.kind, op.communicator.row, op.position, op.peer, op.size)


def _launched_async(
    timer: Timer, op: Op, in_backward: bool, only_torch_on_stack: bool, work: Any, caller: FrameType | None
) -> None:
    python_gets_work = is_in_distributed_api(caller)
    if in_backward and op.kind < SEND:
        # DDP's reducer calls the backend from C++, and its stock communication hooks through `dist.all_reduce`.
        is_bucket = op.kind == ALL_REDUCE and only_torch_on_stack and (python_gets_work or caller is None)
        timer.launched_in_backward((op,) if is_bucket else ())
        if is_bucket:
            return
    _expect_wait(timer, (op,), work, python_gets_work)


def _expect_wait(timer: Timer, ops: Sequence[Op], work: Any, python_gets_work: bool) -> None:
    """This is the one case in which we hold an NCCL Work, so that its id identifies the wait for it.

    We let go at that wait, and NCCL itself keeps an asynchronous op's tensors until then, so it costs no GPU memory.
    """
    if work is not None:
        timer.launched(id(work) if python_gets_work else FUNCTIONAL, ops)
        ops[0].work = work if python_gets_work else None
