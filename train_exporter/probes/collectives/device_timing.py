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
        self._owed = False  # ops have completed since the last dump
        self._counted: set[int] = set()

    def poll(self, now: float, moving: bool, idle: bool, last_time: bool) -> None:
        """A dump queries the events of open ops, which may block for as long as the device is wedged."""
        self._owed |= moving
        if not self._owed or not (idle if last_time else now >= self._due_at and (moving or idle)):
            return
        began, counted, self._counted, self._owed = monotonic(), self._counted, set(), False
        names: dict[int, str] = {}  # of each group's last entry
        for entry in flight_recorder.entries(self._torch, "nccl"):
            # A batch has an untimed entry for each op, and then one that is timed and names no op.
            if not entry["profiling_name"].endswith(":coalesced"):
                names[entry["pg_id"]] = flight_recorder.op_name(entry)
            if entry.get("duration_ms") is not None:
                self._counted.add(entry["record_id"])
                if entry["record_id"] not in counted:
                    totals = OP_TOTALS + OPS.index(names.get(entry["pg_id"], "unknown")) * OP_SLOTS
                    self._board.observe(totals + 1 + HISTOGRAM_SLOTS, entry["duration_ms"] / 1000)
        self._due_at = now + max(_LEAST_PERIOD_SECONDS, (monotonic() - began) / _GIL_SHARE)
