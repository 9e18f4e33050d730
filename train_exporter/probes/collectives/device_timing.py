"""With `device_timing`: the durations that NCCL's watchdog has taken from CUDA events, with no synchronisation."""

from __future__ import annotations

from time import monotonic
from typing import Any

from train_exporter.board.board import Board
from train_exporter.board.layout import HISTOGRAM_SLOTS, OP_SLOTS, OP_TOTALS
from train_exporter.board.vocabulary import OPS
from train_exporter.probes.collectives import flight_recorder

_LEAST_PERIOD_SECONDS = 1.0
_GIL_SHARE = 0.005  # a dump holds the GIL, so the dearer it is the rarer we make it


class DeviceTimer:
    def __init__(self, torch: Any, board: Board) -> None:
        self._torch, self._board = torch, board
        self._due_at = 0.0
        self._counted: set[int] = set()

    def poll(self, now: float) -> None:
        if now < self._due_at:
            return
        began = monotonic()
        timed = [
            entry for entry in flight_recorder.entries(self._torch, "nccl") if entry.get("duration_ms") is not None
        ]
        for entry in timed:
            if entry["record_id"] not in self._counted:
                totals = OP_TOTALS + OPS.index(flight_recorder.op_name(entry)) * OP_SLOTS
                self._board.observe(totals + 1 + HISTOGRAM_SLOTS, entry["duration_ms"] / 1000)
        self._counted = {entry["record_id"] for entry in timed}
        self._due_at = now + max(_LEAST_PERIOD_SECONDS, (monotonic() - began) / _GIL_SHARE)
