"""Copies single numbers from a GPU without waiting for them, into the part of the marks' page that marks leave free.

Each place is first filled with a pattern that no arithmetic gives, so its number has arrived once that has changed.
Finding that out takes no CUDA call.
"""

import ctypes
from collections.abc import Callable

from train_exporter.board import layout
from train_exporter.rank.probes.cuda.runtime import Runtime

_PLACE_SIZE = 8
_FIRST_PLACE = layout.MARKS + _PLACE_SIZE  # behind the marks and the ping's byte
_PLACES = (layout.MARKS_SIZE - _FIRST_PLACE) // _PLACE_SIZE
_EMPTY = 0xFFF5_FFA5_FFA5_FFA5  # its first 2, 4 or 8 bytes are a NaN with an unusual payload
_DEVICE_TO_HOST = 2


class Copy:
    def __init__(self, address: int, read: Callable[[int], float]) -> None:
        self._address, self._read = address, read
        self._bits = ctypes.c_uint64.from_address(address)
        self._bits.value = _EMPTY
        self.value: float | None = None

    def has_arrived(self) -> bool:
        if self.value is None and self._bits.value != _EMPTY:
            self.value = self._read(self._address)
        return self.value is not None


class Copies:
    def __init__(self, runtime: Runtime, page_address: int) -> None:
        self._runtime, self._address = runtime, page_address + _FIRST_PLACE
        self._latest: list[Copy | None] = [None] * _PLACES
        self._next = 0

    def start(self, stream: int, source: int, size: int, read: Callable[[int], float]) -> Copy | None:
        """Returns None if the GPU is so far behind that no place is free.

        The source may be freed at once, since torch hands its memory only to work that comes later on the stream.
        """
        place = self._next
        if (earlier := self._latest[place]) is not None and not earlier.has_arrived():
            return None
        address = self._address + place * _PLACE_SIZE
        copy = Copy(address, read)
        if code := self._runtime.copy(address, source, size, _DEVICE_TO_HOST, stream):
            self._runtime.check("cudaMemcpyAsync", code)
        self._latest[place], self._next = copy, (place + 1) % _PLACES
        return copy
