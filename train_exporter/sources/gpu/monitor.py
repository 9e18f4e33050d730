"""The state of the GPU that each rank uses, from NVML, which is loaded and called only on threads of its own."""

from __future__ import annotations

import threading
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING

from train_exporter.model.snapshot import Gpu
from train_exporter.sources.gpu.choice import GpuChoice, chosen_uuid
from train_exporter.system.health import Health
from train_exporter.system.threads import UnlistedThread

if TYPE_CHECKING:  # these import pynvml, which is slow and so is left to the NVML thread
    from train_exporter.sources.gpu.nvml import Device
    from train_exporter.sources.gpu.watch import GpuWatch

COLLECTOR = "nvml"
RETRY_PERIODS = 30


class GpuMonitor:
    """Gives the latest sample of each rank's GPU. No method blocks. Without GPUs, nothing is reported to `health`."""

    def __init__(self, health: Health, period_seconds: float = 1.0, hung_after_seconds: float = 15.0) -> None:
        self._health = health
        self._period_seconds = period_seconds
        self._hung_after_seconds = hung_after_seconds
        self._stopped = threading.Event()
        self._requests: SimpleQueue[GpuChoice | None] = SimpleQueue()
        self._answers: dict[GpuChoice, GpuWatch | None] = {}
        self._watches: dict[str, GpuWatch] = {}
        self._busy_since: float | None = None
        self._open_problem: str | None = None
        self._failing = False
        self._thread: UnlistedThread | None = None

    def start(self) -> None:
        self._thread = self._thread or UnlistedThread(self._answer_requests)

    def stop(self) -> None:
        """Asks the threads to end. It neither waits for them nor closes NVML, since one may be stuck in a call."""
        self._stopped.set()
        self._requests.put(None)

    def for_rank(self, choice: GpuChoice) -> Gpu | None:
        """The latest sample, or None if the rank has no GPU, its GPU is unclear, or the first sample is not ready."""
        if choice.hides_all:
            return None
        if choice not in self._answers:
            self._answers[choice] = None
            self._requests.put(choice)
        self._report_health()
        watch = self._answers[choice]
        if watch is None:
            return None
        return watch.latest(any(other.failed for other in list(self._watches.values()) if other is not watch))

    def _report_health(self) -> None:
        """Runs on the caller's thread, because an NVML thread that hangs cannot report its own trouble."""
        problem, since = self._open_problem, self._busy_since
        if since is not None and time.monotonic() - since > self._hung_after_seconds:
            problem = "NVML does not answer, so there are no GPU metrics"
        for uuid, watch in list(self._watches.items()):
            if watch.age_seconds > self._hung_after_seconds:
                problem = f"NVML has stopped answering for {uuid}, so its metrics are stale"
            elif trouble := watch.problem:
                problem = problem or f"NVML failed for {uuid} ({trouble})"
        if problem and not self._failing:
            # Unlike other failures, this one does not say that training is unaffected: the GPU itself may have failed.
            self._health.failed(COLLECTOR, f"{problem}; check `nvidia-smi`")
        elif not problem and (self._watches or self._failing):
            self._health.worked(COLLECTOR)
        self._failing = problem is not None

    def _answer_requests(self) -> None:
        devices = None
        while (choice := self._requests.get()) is not None and not self._stopped.is_set():
            self._busy_since = time.monotonic()
            try:
                from train_exporter.sources.gpu import nvml

                if devices is None:
                    devices = nvml.open_devices()
                self._answers[choice] = self._watch(choice, devices)
                unreadable = (f"NVML cannot read GPU {d.index} ({d.problem})" for d in devices if not d.identity.uuid)
                self._open_problem = None if all(self._answers.copy().values()) else next(unreadable, None)
                self._busy_since = None
            except Exception as error:
                self._open_problem = f"NVML failed ({error}), so there are no GPU metrics"
                self._busy_since = None
                self._requests.put(choice)
                self._stopped.wait(RETRY_PERIODS * self._period_seconds)

    def _watch(self, choice: GpuChoice, devices: list[Device]) -> GpuWatch | None:
        from train_exporter.sources.gpu import nvml, watch

        uuid = chosen_uuid(choice, [device.identity for device in devices]) if devices else None
        if uuid and uuid.startswith("MIG-"):
            uuid = nvml.parent_uuid(uuid)  # clocks, heat and faults belong to the whole GPU
        device = next((device for device in devices if device.identity.uuid == uuid), None)
        if uuid is None or device is None:
            return None
        if uuid not in self._watches:
            self._watches[uuid] = watch.GpuWatch(device, self._period_seconds, self._stopped)
        return self._watches[uuid]
