"""Follows one GPU: its load, time throttled, errors and whether it has failed.

Samples and Xid events have a thread each, since the Xid that explains a hung call arrives while that call hangs.
Each thread replaces whole values and never changes one in place, so readers need no lock.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from train_exporter.model.snapshot import Gpu
from train_exporter.model.throttling import THROTTLE_BITS
from train_exporter.sources.gpu.nvml import RESET_REQUIRED, Device, GpuLost
from train_exporter.system.threads import UnlistedThread

# An Xid is the number of an error that the NVIDIA driver reports. After these, NVIDIA's catalogue calls for a reset of
# the GPU or the machine: https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
# An application's own errors (13, 31, 43, 45) and events that the GPU recovers from (63, 92, 94) are only counted. So
# is 154, which says that the driver's recovery action has changed but not to what.
FATAL_XIDS = {
    46: "GPU stopped processing",
    48: "double-bit ECC error",
    62: "internal microcontroller halted",
    64: "memory remapping failed",
    79: "fallen off the bus",
    95: "uncontained memory error",
    109: "context switch timed out",
    110: "security fault",
    119: "GSP firmware timed out",
    120: "GSP firmware error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "GPU failed to initialise",
    151: "key rotation failed",
    155: "software-defined NVLink error",
    156: "resource retired",
    158: "fatal timeout",
}
# Only the kernel log says whether an NVLink Xid is fatal, so the driver's recovery action decides instead.
NVLINK_XIDS = (74, *range(144, 151))
NVLINK_XID_EXPLAINS_SECONDS = 60

NO_ACTION, RESET, REBOOT, DRAIN_P2P, DRAIN_AND_RESET, RECOVER_IMEX, BUS_RESET, SYSTEM_REBOOT = range(8)
RECOVERY_ACTIONS = {
    RESET: "a GPU reset",
    REBOOT: "a node reboot",
    DRAIN_P2P: "a stop to peer-to-peer traffic",
    DRAIN_AND_RESET: "a GPU reset once work has drained",
    RECOVER_IMEX: "recovery of the IMEX domain",
    BUS_RESET: "a bus reset",
    SYSTEM_REBOOT: "a system reboot",
}
SAMPLES_PER_CONDITION = 10  # error counts and limits seldom change, so they are read less often
MOST_XID_KINDS = 32


class ThrottleClock:
    """Adds up the seconds throttled by reason: from the driver's counter where it works, else from our samples."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}
        self._trusted: set[str] = set()  # counters seen to move: a driver may offer one and leave it at rest
        self._counted: dict[str, float] = {}
        self.seconds: dict[str, float] = {}

    def advance(self, elapsed: float, active: tuple[str, ...] | None, counters: Mapping[str, float]) -> None:
        seconds = dict.fromkeys((*THROTTLE_BITS, *active) if active is not None else (), 0.0) | self.seconds
        for reason, value in counters.items():
            growth = max(value - self._last.get(reason, value), 0.0)  # a counter restarts with the driver
            self._last[reason] = value
            self._counted[reason] = counted = self._counted.get(reason, 0.0) + growth
            seconds[reason] = max(seconds.get(reason, 0.0), counted)
            if growth:
                self._trusted.add(reason)
        for reason in active or ():
            if reason not in self._trusted or reason not in counters:
                seconds[reason] += elapsed
        self.seconds = seconds


class Recovery:
    """Follows the recovery action that the driver asks for, and decides whether the GPU or the node has failed."""

    def __init__(self) -> None:
        self._action: int | None = None
        self._is_new = False  # the action has changed since the first reading, so it is not from before the job
        self.request: str | None = None  # the latest action, in words
        self.cause: str | None = None  # the NVLink error that led to the action
        self.gpu_failed = False
        self.node_failed = False

    def advance(self, action: int | None, recent_nvlink_xid: int | None) -> None:
        if action is None:
            return
        self._is_new = self._is_new or self._action not in (None, action)
        self._action = action
        if action == NO_ACTION:
            if not (self.gpu_failed or self.node_failed):
                self.request = None
            return
        self.request = f"the driver asks for {RECOVERY_ACTIONS.get(action, f'recovery action {action}')}"
        # DRAIN_AND_RESET alone lets running work go on, and RECOVER_IMEX concerns a whole group of nodes.
        if self._is_new and recent_nvlink_xid and action in RECOVERY_ACTIONS and action != RECOVER_IMEX:
            self.cause = self.cause or f"Xid {recent_nvlink_xid}: NVLink error"
            self.gpu_failed = True
        elif action in (RESET, BUS_RESET) or (action == DRAIN_P2P and self._is_new):
            self.gpu_failed = True
        elif action in (REBOOT, SYSTEM_REBOOT):
            self.node_failed = True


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
        self._nvlink_xid: tuple[int | None, float] = (None, 0.0)  # the latest NVLink Xid, and when it came
        self._xid_arrived = threading.Event()
        self._recovery = Recovery()
        self._condition_due = 0  # how many samples are left until `Device.condition` is read again
        self._sample_problem: str | None = None
        self._xid_problem: str | None = None
        for job in (self._keep_sampling, self._keep_listening):
            UnlistedThread(job)

    @property
    def problem(self) -> str | None:
        return self._sample_problem or self._xid_problem

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._sample[1]

    @property
    def failed(self) -> bool:
        """Whether this GPU has a fault of its own, as opposed to one of its node."""
        return self._recovery.gpu_failed or self._symptom(self._sample[0]) is not None

    def latest(self, other_gpu_failed: bool) -> Gpu:
        gpu, taken_at = self._sample
        symptom, recovery = self._symptom(gpu), self._recovery
        # When one GPU fails so that the node needs a reboot, the driver says so for the healthy GPUs too.
        faulty = symptom or recovery.gpu_failed or (recovery.node_failed and not other_gpu_failed)
        return replace(
            gpu,
            sample_age_seconds=time.monotonic() - taken_at,
            xids=self._xids,
            fault="; ".join(filter(None, (symptom, recovery.request))) if faulty else None,
        )

    def _symptom(self, gpu: Gpu) -> str | None:
        lost = "lost: the driver can no longer reach it" if gpu.lost else None
        unusable = RESET_REQUIRED if self._device.needs_reset else None
        return self._xid_fault or lost or self._recovery.cause or self._memory_fault or unusable

    def _keep_sampling(self) -> None:
        while not self._stopped.is_set():
            self._device.problem = None
            try:
                self._take_sample()
                # A GPU that needs a reset is reported as a fault. Reading it has not failed.
                self._sample_problem = None if self._device.problem == RESET_REQUIRED else self._device.problem
                self._answer_xids_until(time.monotonic() + self._period_seconds)
            except Exception as error:
                self._sample_problem = f"{type(error).__name__}: {error}"
                self._stopped.wait(self._period_seconds)

    def _answer_xids_until(self, deadline: float) -> None:
        """Between samples, asks for the recovery action as soon as an Xid comes.

        The sampling thread does this because the call may hang, and the Xid thread must go on listening.
        """
        while (left := deadline - time.monotonic()) > 0 and self._xid_arrived.wait(left) and not self._stopped.is_set():
            self._xid_arrived.clear()
            with suppress(GpuLost):  # the next sample reports it
                self._check_recovery()
            self._stopped.wait(self._period_seconds / 10)  # a storm of Xids must not become a storm of calls

    def _check_recovery(self) -> None:
        action = self._device.recovery_action()
        xid, came_at = self._nvlink_xid
        self._recovery.advance(action, xid if time.monotonic() - came_at < NVLINK_XID_EXPLAINS_SECONDS else None)

    def _take_sample(self) -> None:
        try:
            reasons = self._device.throttle_reasons()
            # Nothing is known about a long gap between samples, so the gap is not counted as throttled.
            elapsed = min(self.age_seconds, self._period_seconds + 1)
            self._throttled.advance(elapsed, reasons, self._device.throttle_counters())
            now: dict[str, Any] = self._device.load() | {"throttle_reasons": reasons}
            self._condition_due -= 1
            if self._condition_due <= 0:
                self._condition_due = SAMPLES_PER_CONDITION
                self._check_recovery()
                self._condition = self._device.condition()
                self._check_memory()
        except GpuLost:
            now = {"lost": True}
        gpu = replace(self._blank, throttle_seconds=self._throttled.seconds, **self._condition, **now)
        self._sample = (gpu, time.monotonic())

    def _check_memory(self) -> None:
        """Only errors that are new since the first sample make a fault, since the counts include earlier jobs."""
        for fault, count in (
            ("uncorrectable ECC error", self._condition["ecc_errors"].get("uncorrected")),
            ("memory row remapping failed", self._condition["remapped_rows"].get("failed")),
        ):
            if count is not None:
                lowest = self._lowest_counts[fault] = min(count, self._lowest_counts.get(fault, count))
                if count > lowest:
                    self._memory_fault = self._memory_fault or fault

    def _keep_listening(self) -> None:
        wait = None
        while not self._stopped.is_set():
            began = time.monotonic()
            xid = None
            try:
                wait = wait or self._device.subscribe_to_xids()
                if wait is None:
                    return
                xid = wait(self._period_seconds)
                self._xid_problem = None
            except Exception as error:
                self._xid_problem = f"waiting for Xid events: {error}"
            if xid is not None:
                self._record(xid)
            # Without this pause, a wait that fails at once or a storm of events would use a whole core.
            self._stopped.wait(0.002 if xid is not None else self._period_seconds - (time.monotonic() - began))

    def _record(self, xid: int) -> None:
        if str(xid) in self._xids or xid in FATAL_XIDS or len(self._xids) < MOST_XID_KINDS:
            self._xids = self._xids | {str(xid): self._xids.get(str(xid), 0) + 1}
        if xid in FATAL_XIDS and self._xid_fault is None:
            self._xid_fault = f"Xid {xid}: {FATAL_XIDS[xid]}"
        if xid in NVLINK_XIDS:
            self._nvlink_xid = (xid, time.monotonic())
        self._condition_due = 0
        self._xid_arrived.set()
