"""Follows one GPU: its load, time throttled, errors and whether it has failed.

Samples and Xid events have a thread each, since the Xid that explains a hung call arrives while that call hangs.
Each thread replaces whole values and never changes one in place, so readers need no lock.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from train_exporter.snapshot import Gpu
from train_exporter.watcher.nvml import THROTTLE_BITS, Device, GpuLost

# Those after which NVIDIA's Xid catalogue calls for a reset of the GPU or the machine. An application's own errors
# (13, 31, 43, 45) and events that the GPU recovers from (63, 92, 94) are only counted.
FATAL_XIDS = {
    48: "double-bit ECC error",
    62: "internal microcontroller halted",
    64: "memory remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained memory error",
    119: "GSP firmware timed out",
    120: "GSP firmware error",
    140: "unrecovered ECC error",
}
SAMPLES_PER_CONDITION = 10
MOST_XID_KINDS = 32


class ThrottleClock:
    """Seconds throttled by reason: by the driver's counter, which misses nothing, else by adding up samples."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}
        self._trusted: set[str] = set()  # counters seen to move: a driver may offer one and leave it at rest
        self._counted: dict[str, float] = {}
        self.seconds: dict[str, float] = {}

    def advance(self, elapsed: float, active: tuple[str, ...] | None, counters: Mapping[str, float]) -> None:
        seconds = dict.fromkeys((*THROTTLE_BITS, *active) if active is not None else (), 0.0) | self.seconds
        for reason, value in counters.items():
            growth = max(value - self._last.get(reason, value), 0.0)  # it restarts when the driver does
            self._last[reason] = value
            self._counted[reason] = counted = self._counted.get(reason, 0.0) + growth
            seconds[reason] = max(seconds.get(reason, 0.0), counted)
            if growth:
                self._trusted.add(reason)
        for reason in active or ():
            if reason not in self._trusted or reason not in counters:
                seconds[reason] += elapsed
        self.seconds = seconds


class GpuWatch:
    def __init__(self, device: Device, period_seconds: float, stopped: threading.Event) -> None:
        self._device = device
        self._period_seconds = period_seconds
        self._stopped = stopped
        self._blank = Gpu(device.identity.uuid or "", device.index, device.identity.name)
        self._sample = (self._blank, time.monotonic())
        self._throttled = ThrottleClock()
        self._condition: dict[str, Any] = {}
        self._lowest_counts: dict[str, int] = {}
        self._memory_fault: str | None = None
        self._xids: dict[str, int] = {}
        self._xid_fault: str | None = None
        self._condition_due = 0  # in samples
        self._sample_problem: str | None = None
        self._xid_problem: str | None = None
        for job in (self._keep_sampling, self._keep_listening):
            threading.Thread(target=job, name=f"train-exporter-gpu-{device.index}", daemon=True).start()

    @property
    def problem(self) -> str | None:
        return self._sample_problem or self._xid_problem

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._sample[1]

    def latest(self) -> Gpu:
        gpu, taken_at = self._sample
        lost = "lost: the driver can no longer reach it" if gpu.lost else None
        return replace(
            gpu,
            sample_age_seconds=time.monotonic() - taken_at,
            xids=self._xids,
            fault=self._xid_fault or lost or self._memory_fault,
        )

    def _keep_sampling(self) -> None:
        while not self._stopped.is_set():
            self._device.problem = None
            try:
                self._take_sample()
                self._sample_problem = self._device.problem
            except Exception as error:
                self._sample_problem = f"{type(error).__name__}: {error}"
            self._stopped.wait(self._period_seconds)

    def _take_sample(self) -> None:
        try:
            reasons = self._device.throttle_reasons()
            # What held during a gap in the samples is unknown.
            elapsed = min(self.age_seconds, self._period_seconds + 1)
            self._throttled.advance(elapsed, reasons, self._device.throttle_counters())
            now: dict[str, Any] = self._device.load() | {"throttle_reasons": reasons}
            self._condition_due -= 1
            if self._condition_due <= 0:
                self._condition_due = SAMPLES_PER_CONDITION
                self._condition = self._device.condition()
                self._check_memory()
        except GpuLost:
            now = {"lost": True}
        gpu = replace(self._blank, throttle_seconds=self._throttled.seconds, **self._condition, **now)
        self._sample = (gpu, time.monotonic())

    def _check_memory(self) -> None:
        """Errors from before the job show in the counts, but must not be blamed for what happens to it."""
        for fault, count in (
            ("uncorrectable ECC error", self._condition["ecc_errors"].get("uncorrected")),
            ("memory row remapping failed", self._condition["remapped_rows"].get("failed")),
        ):
            if count is not None:
                if count > self._lowest_counts.get(fault, count):
                    self._memory_fault = self._memory_fault or fault
                self._lowest_counts[fault] = min(count, self._lowest_counts.get(fault, count))

    def _keep_listening(self) -> None:
        wait = None
        while not self._stopped.is_set():
            began = time.monotonic()
            xid = None
            try:
                if wait is None and (wait := self._device.subscribe_to_xids()) is None:
                    return
                xid = wait(self._period_seconds)
                self._xid_problem = None
            except Exception as error:
                self._xid_problem = f"waiting for Xid events: {error}"
            if xid is not None:
                self._record(xid)
            # Neither a wait that fails at once nor a storm of events may cost a core.
            self._stopped.wait(0.002 if xid is not None else self._period_seconds - (time.monotonic() - began))

    def _record(self, xid: int) -> None:
        if str(xid) in self._xids or xid in FATAL_XIDS or len(self._xids) < MOST_XID_KINDS:
            self._xids = self._xids | {str(xid): self._xids.get(str(xid), 0) + 1}
        if xid in FATAL_XIDS and self._xid_fault is None:
            self._xid_fault = f"Xid {xid}: {FATAL_XIDS[xid]}"
        self._condition_due = 0
