"""CUDA graphs. A replay runs no Python and no hook, so the ops seen during the capture are entered at each replay."""

from functools import partial, wraps
from time import monotonic
from typing import Any

from train_exporter.board.layout import PROGRESS_AT
from train_exporter.rank.context import Context
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.cuda.clock import Capture, DeviceClock
from train_exporter.rank.torch_compat import uncompiled
from train_exporter.rank.weak_table import WeakTable


def install(context: Context) -> None:
    graph_type = context.torch.cuda.CUDAGraph
    begin, end, replay_graph = graph_type.capture_begin, graph_type.capture_end, graph_type.replay
    captures: WeakTable[Capture] = WeakTable()

    def capture_over() -> None:
        if recorder := context.recorder:
            recorder.parts.pop(Capture, None)
            if clock := recorder.part(DeviceClock):
                clock.capture_ended()

    @wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder := context.recorder:
            recorder.parts[Capture] = capture = Capture()
            captures.put(graph, capture)
            if clock := recorder.part(DeviceClock):
                clock.capture_began()
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            capture_over()
            raise

    @wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            capture_over()

    @uncompiled
    @wraps(replay_graph)
    def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := context.recorder) is None:
            return replay_graph(graph, *args, **kwargs)
        recorder.slots[PROGRESS_AT] = recorder.worked_at = now = monotonic()
        calls, clock, capture = recorder.part(Calls), recorder.part(DeviceClock), captures.get(graph)
        ops, is_done = [], None
        if calls and capture:
            with context.guard("collectives"):
                ops = calls.device_ops.enter_graph(capture)
        try:
            result = replay_graph(graph, *args, **kwargs)
            # The graph's ops are over when the GPU reaches a mark queued behind it.
            if clock and (mark := clock.on_stream(clock.mark_progress, now)):
                is_done = partial(clock.marks.is_reached, mark)
            return result
        finally:
            if calls and ops:
                with context.guard("collectives"):
                    calls.device_ops.await_end(ops, is_done)

    context.patches.replace(graph_type, "capture_begin", capture_begin)
    context.patches.replace(graph_type, "capture_end", capture_end)
    context.patches.replace(graph_type, "replay", replay)
