"""CUDA graphs. A replay runs no Python and no hook, so the ops seen during its capture are counted at each replay."""

from __future__ import annotations

from functools import wraps
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from train_exporter.board.layout import PROGRESS_AT
from train_exporter.rank.probes.compiling import uncompiled

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter
    from train_exporter.rank.probes.collectives.op import Captured


def install(exporter: Exporter, torch: Any) -> None:
    graph_type = torch.cuda.CUDAGraph
    begin, end, replay_graph = graph_type.capture_begin, graph_type.capture_end, graph_type.replay
    ops_of: WeakKeyDictionary[Any, list[Captured]] = WeakKeyDictionary()

    @wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := exporter.recorder) is not None:
            ops_of[graph] = recorder.captured = []
            if recorder.device is not None:
                recorder.device.capture_began()
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            capture_over()
            raise

    def capture_over() -> None:
        if (recorder := exporter.recorder) is not None:
            recorder.captured = None
            if recorder.device is not None:
                recorder.device.capture_ended()

    @wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            capture_over()

    @uncompiled
    @wraps(replay_graph)
    def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := exporter.recorder) is None:
            return replay_graph(graph, *args, **kwargs)
        recorder.slots[PROGRESS_AT] = recorder.worked = now = monotonic()
        ledger, ops = recorder.ledger, []
        if ledger is not None and (captured := ops_of.get(graph)):
            with exporter.guard("collectives"):
                ops = ledger.replaying(captured)
        is_done = None
        try:
            result = replay_graph(graph, *args, **kwargs)
            is_done = recorder.device.replayed(now) if recorder.device else None
        finally:
            if ledger is not None and ops:
                with exporter.guard("collectives"):
                    ledger.follow(ops, is_done)
        return result

    exporter.patches.replace(graph_type, "capture_begin", capture_begin)
    exporter.patches.replace(graph_type, "capture_end", capture_end)
    exporter.patches.replace(graph_type, "replay", replay)
