"""Every call into NVML. Any of them can hang for ever, so this runs only on threads that nothing waits for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from train_exporter.model.throttling import THROTTLE_BITS
from train_exporter.sources.gpu.choice import Installed

# What `Device.problem` says when the only error was NVML's "reset required".
RESET_REQUIRED = "NVML says that the GPU is unusable until it is reset"
_RECOVERY_ACTION_FIELD = 230
_XID_EVENTS = 0x8
_UNSIGNED_64_BIT_TYPES = (2, 3)
_INTEGER_MEMBERS = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "uiVal"}  # of a field's value, by its type

_NO_GPU = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_NO_EVENT = (pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_GPU_IS_LOST)
_NOT_OFFERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    25,  # ARGUMENT_VERSION_MISMATCH, which old bindings do not name
)


class GpuLost(Exception):
    """The GPU has fallen off the bus, or is otherwise out of the driver's reach."""


def open_devices() -> list[Device]:
    """The node's GPUs in NVML's order, or none on a machine without the NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _NO_GPU:
            return []
        raise
    throttle_fields = _throttle_fields()
    return [Device(index, throttle_fields) for index in range(pynvml.nvmlDeviceGetCount())]


def _throttle_fields() -> dict[str, int]:
    """The ids of the fields that count nanoseconds throttled, by reason.

    NVIDIA moved three of them from 251-253 to 269-271, and in each layout the other ids are power smoothing settings.
    The bounds are those of the nvidia-ml-py releases 12.575.51, 13.580.65 and 13.580.82. Older drivers lack these
    counters, and for a driver between the two layouts we read neither.
    """
    driver: tuple[int, ...] = ()  # (580, 82) for NVML 13.580.82.07; the loaded library decides what an id means
    with suppress(pynvml.NVMLError, ValueError):
        driver = tuple(int(part) for part in _text(pynvml.nvmlSystemGetNVMLVersion()).split(".")[1:3])
    fields = {"sw_power_cap": 74, "sync_boost": 76}
    if driver >= (580, 82):
        fields |= {"sw_thermal": 269, "hw_thermal": 270, "hw_power_brake": 271}
    elif (575,) <= driver <= (580, 65):
        fields |= {"sw_thermal": 251, "hw_thermal": 252, "hw_power_brake": 253}
    return fields


def parent_uuid(mig_uuid: str) -> str | None:
    try:
        instance = pynvml.nvmlDeviceGetHandleByUUID(mig_uuid.encode())
        return _text(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)))
    except (pynvml.NVMLError, UnicodeError):
        return None


class Device:
    """Reads one GPU. A value that NVML does not give is None or left out. `problem` is the latest unexpected error."""

    def __init__(self, index: int, throttle_fields: dict[str, int]) -> None:
        self.index = index
        self.needs_reset = False  # stays true once any call has answered "reset required"
        self._throttle_fields = throttle_fields
        self.problem: str | None = None
        try:
            # The handle is kept, since a later look-up can fail when any other GPU of the node is lost.
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, name = _text(pynvml.nvmlDeviceGetUUID(self._handle)), _text(self._get("Name") or "")
            self.identity = Installed(uuid, name, partitioned=bool((self._get("MigMode") or [0])[0]))
        except (pynvml.NVMLError, GpuLost) as error:
            self.identity = Installed(None)
            self.problem = str(error)

    def load(self) -> dict[str, Any]:
        """Fields of `snapshot.Gpu` that change from second to second."""
        memory = self._get("MemoryInfo", getattr(pynvml, "nvmlMemory_v2", None)) or self._get("MemoryInfo")
        utilization = self._get("UtilizationRates")
        temperature = self._get("TemperatureV", pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = self._get("Temperature", pynvml.NVML_TEMPERATURE_GPU)
        return {
            "utilization_ratio": utilization.gpu / 100 if utilization else None,
            "memory_used_bytes": memory.used if memory else None,
            "memory_total_bytes": memory.total if memory else None,
            "sm_clock_hertz": _scaled(self._get("ClockInfo", pynvml.NVML_CLOCK_SM), 1e6),
            "memory_clock_hertz": _scaled(self._get("ClockInfo", pynvml.NVML_CLOCK_MEM), 1e6),
            "power_watts": _scaled(self._get("PowerUsage"), 1e-3),
            "temperature_celsius": _scaled(temperature, 1),
        }

    def condition(self) -> dict[str, Any]:
        """Fields of `snapshot.Gpu` that seldom change."""
        ecc = {
            kind: self._get("TotalEccErrors", number, pynvml.NVML_VOLATILE_ECC)
            for number, kind in enumerate(("corrected", "uncorrected"))
        }
        rows = self._get("RemappedRows") or ()
        return {
            "max_sm_clock_hertz": _scaled(self._get("MaxClockInfo", pynvml.NVML_CLOCK_SM), 1e6),
            "power_limit_watts": _scaled(self._get("EnforcedPowerLimit"), 1e-3),
            "ecc_errors": {kind: count for kind, count in ecc.items() if count is not None},
            "remapped_rows": dict(zip(("correctable", "uncorrectable", "pending", "failed"), rows, strict=False)),
        }

    def throttle_reasons(self) -> tuple[str, ...] | None:
        mask = self._get("CurrentClocksEventReasons")
        if mask is None:
            mask = self._get("CurrentClocksThrottleReasons")  # the same call, under its name in older drivers
        if mask is None:
            return None
        named = tuple(reason for reason, bit in THROTTLE_BITS.items() if mask & bit)
        return (*named, "unknown") if mask & ~sum(THROTTLE_BITS.values()) else named

    def throttle_counters(self) -> dict[str, float]:
        """The driver's counters of seconds throttled, by reason. Only their growth means anything."""
        fields = self._fields(list(self._throttle_fields.values()))
        return {
            reason: fields[number].value.ullVal / 1e9
            for reason, number in self._throttle_fields.items()
            if number in fields and fields[number].valueType in _UNSIGNED_64_BIT_TYPES
        }

    def recovery_action(self) -> int | None:
        """What the driver wants done to the GPU, as an NVML_GPU_RECOVERY_ACTION number, or None if unknown."""
        field = self._fields([_RECOVERY_ACTION_FIELD]).get(_RECOVERY_ACTION_FIELD)
        if field is None or field.valueType not in _INTEGER_MEMBERS:
            return None
        return int(getattr(field.value, _INTEGER_MEMBERS[field.valueType]))

    def subscribe_to_xids(self) -> Callable[[float], int | None] | None:
        """Returns a function that waits for the driver's next error number (Xid), or None if that is unsupported."""
        events = pynvml.nvmlEventSetCreate()
        try:
            pynvml.nvmlDeviceRegisterEvents(self._handle, _XID_EVENTS, events)
        except pynvml.NVMLError as error:
            pynvml.nvmlEventSetFree(events)
            if self._note_reset(error.value) or error.value in _NOT_OFFERED:
                return None
            raise

        def wait(seconds: float) -> int | None:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, int(seconds * 1000))
            except pynvml.NVMLError as error:
                if self._note_reset(error.value) or error.value in _NO_EVENT:
                    return None
                raise
            return int(event.eventData) if event.eventType == _XID_EVENTS else None

        return wait

    def _fields(self, ids: list[int]) -> dict[int, Any]:
        """The fields that could be read, by id. Each has a return code of its own, for which pynvml does not raise."""
        fields = self._get("FieldValues", ids) or ()
        for field in fields:
            self._note_reset(field.nvmlReturn)
        return {field.fieldId: field for field in fields if field.nvmlReturn == pynvml.NVML_SUCCESS}

    def _note_reset(self, code: int) -> bool:
        """Whether this return code is "reset required", which is a fault of the GPU and not of the call."""
        if code != pynvml.NVML_ERROR_RESET_REQUIRED:
            return False
        self.needs_reset = True
        return True

    def _get(self, what: str, *arguments: object) -> Any:
        function = getattr(pynvml, f"nvmlDeviceGet{what}", None)
        if function is None or None in arguments:  # this pynvml is too old to have the call or its argument
            return None
        try:
            return function(self._handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise GpuLost(str(error)) from None
            if self._note_reset(error.value):
                self.problem = self.problem or RESET_REQUIRED
            elif error.value not in _NOT_OFFERED:
                self.problem = f"nvmlDeviceGet{what}: {error}"
            return None


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else round(float(value) * factor, 3)
