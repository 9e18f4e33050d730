"""The few CUDA runtime calls that we make. None of them synchronises the device.

They go through ctypes because torch has no call that writes to host memory in stream order, and because its Event and
Stream objects cost several times as much as the calls that they wrap. ctypes releases the GIL for each call, which
matters when CUDA's launch queue is full and a call has to wait for room.
"""

import ctypes
from ctypes import byref, c_float, c_int, c_void_p
from typing import Any

_NOT_READY = 600
_PORTABLE_AND_MAPPED = 3
_RELAXED_CAPTURE = 2
# Errors that a kernel or the hardware has caused, after which every call in the process fails.
_DEVICE_FAILURES = {214, 220, 702, 709, 710, 700, *range(714, 720)}


class CudaError(RuntimeError):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(f"{call} returned CUDA error {code}")
        self.device_failed = code in _DEVICE_FAILURES


class _PointerAttributes(ctypes.Structure):
    _fields_ = (("type", c_int), ("device", c_int), ("on_device", c_void_p), ("rest", c_void_p * 32))


class Runtime:
    """The calls act on the thread's current device."""

    def __init__(self) -> None:
        # torch loads its CUDA runtime into the global namespace, so this is the one that torch itself uses.
        self._library = library = ctypes.CDLL(None)
        # The calls of the hot path are used directly, and a result other than 0 is passed to `check`.
        self.memset: Any = library.cudaMemsetAsync
        self.memset.argtypes = c_void_p, c_int, ctypes.c_size_t, c_void_p
        self.copy: Any = library.cudaMemcpyAsync
        self.copy.argtypes = c_void_p, c_void_p, ctypes.c_size_t, c_int, c_void_p
        self.record: Any = library.cudaEventRecord
        self.record.argtypes = c_void_p, c_void_p
        self._elapsed = library.cudaEventElapsedTime
        self._elapsed.argtypes = c_void_p, c_void_p, c_void_p
        self._milliseconds = c_float()
        self._milliseconds_address = ctypes.addressof(self._milliseconds)

    def check(self, call: str, code: int) -> None:
        if code:
            self._library.cudaGetLastError()  # clears the error, which torch would blame on its next kernel
            raise CudaError(call, code)

    def share(self, address: int, size: int) -> int:
        """Lets the device write to this host memory, and returns the address by which the device knows it."""
        memory, facts = c_void_p(address), _PointerAttributes()
        code = self._library.cudaHostRegister(memory, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
        self.check("cudaHostRegister", code)
        self.check("cudaPointerGetAttributes", self._library.cudaPointerGetAttributes(byref(facts), memory))
        return int(facts.on_device)

    def new_event(self) -> int:
        event = c_void_p()
        self.check("cudaEventCreate", self._library.cudaEventCreateWithFlags(byref(event), 0))
        return event.value or 0

    def seconds_between(self, start: int, end: int) -> float | None:
        """Returns None until the device has passed both events."""
        code = self._elapsed(self._milliseconds_address, start, end)
        if not code:
            return self._milliseconds.value / 1000
        if code == _NOT_READY:
            self._library.cudaGetLastError()
        else:
            self.check("cudaEventElapsedTime", code)
        return None

    def prepare_side_thread(self, device: int) -> None:
        """In relaxed mode, this thread's calls cannot invalidate a graph capture on another thread."""
        code = self._library.cudaThreadExchangeStreamCaptureMode(byref(c_int(_RELAXED_CAPTURE)))
        self.check("cudaThreadExchangeStreamCaptureMode", code)
        self.check("cudaSetDevice", self._library.cudaSetDevice(device))
