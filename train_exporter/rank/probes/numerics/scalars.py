"""Finds the one number of a tensor in memory.

The number is then read by its address. `item()` would be an op, which the job's dispatch modes and profiler would see,
and which waits for a GPU and may communicate for a DTensor.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

from train_exporter.rank import torch_compat
from train_exporter.rank.signals import raised_by_handler

CPU = -1
Read = Callable[[int], float]  # takes an address in host memory
Location = tuple[int, int, int, Read]  # the index of its GPU or else CPU, its address, and its size in bytes

# Points at the float with the address 4. Indexing from there is faster than making a ctypes object for each read.
_FLOATS = ctypes.cast(4, ctypes.POINTER(ctypes.c_float))


def _read_float(address: int) -> float:
    return ctypes.c_float.from_address(address).value


def _read_double(address: int) -> float:
    return ctypes.c_double.from_address(address).value


def _read_half(address: int) -> float:
    return float(struct.unpack("e", ctypes.string_at(address, 2))[0])


def _read_bfloat(address: int) -> float:
    """A bfloat16 is the upper half of a float32."""
    return float(struct.unpack("f", struct.pack("I", ctypes.c_uint16.from_address(address).value << 16))[0])


class Scalars:
    def __init__(self, torch: Any) -> None:
        self.tensor_type: Any = torch.Tensor
        self._is_intercepted = torch.overrides.has_torch_function_unary
        self._unintercepted = torch_compat.DISABLE_TORCH_FUNCTION.get()
        self._formats: dict[object, tuple[int, Read]] = {
            torch.float32: (4, _read_float),
            torch.float64: (8, _read_double),
            torch.float16: (2, _read_half),
            torch.bfloat16: (2, _read_bfloat),
        }
        self._float32, self._is_view = torch.float32, torch_compat.IS_VIEW.get()

    def read_usual(self, tensor: Any) -> float | None:
        """Reads the usual loss of a job on the CPU, with fewer calls than `locate` takes. None for any other tensor."""
        if type(tensor) is not self.tensor_type or self._is_intercepted(tensor) or not tensor.is_cpu:
            return None
        if tensor.dtype is not self._float32 or tensor.dim() or self._is_view(tensor):
            return None
        try:
            address = tensor.data_ptr()
        except RuntimeError as error:
            if raised_by_handler(error):
                raise
            return None
        return _FLOATS[(address >> 2) - 1] if address and not address & 3 else None

    def locate(self, tensor: Any) -> Location | None:
        """None unless it is one real number in the memory of the CPU or a GPU. For a DTensor, that is the local one."""
        try:
            if type(tensor) is self.tensor_type and not self._is_intercepted(tensor):
                return self._locate_plain(tensor)
            if not isinstance(tensor, self.tensor_type):
                return None
            with self._unintercepted():
                local = torch_compat.plain_tensor(tensor)
                return None if local is None or tensor.numel() != 1 else self._locate_plain(local)
        except RuntimeError as error:  # it has no storage, as when it is sparse or wrapped by functorch
            if raised_by_handler(error):
                raise
            return None

    def _locate_plain(self, tensor: Any) -> Location | None:
        stored_as = self._formats.get(tensor.dtype)
        if stored_as is None or tensor.numel() != 1 or tensor.is_neg():
            return None
        if tensor.is_cpu:
            device = CPU
        elif tensor.is_cuda:
            device = tensor.get_device()
        else:
            return None
        address = tensor.data_ptr()
        # A view of a storage that has been freed, as FSDP frees them, has its offset for an address.
        if not address or (tensor.storage_offset() and not tensor.untyped_storage().nbytes()):
            return None
        return device, address, stored_as[0], stored_as[1]

    def is_whole(self, tensor: Any) -> bool:
        """False for a DTensor whose value only a collective would give."""
        return type(tensor) is self.tensor_type or not torch_compat.is_partial(tensor)

    def has_dimensions(self, tensor: Any) -> bool:
        if not self._is_intercepted(tensor):
            return bool(tensor.dim())
        with self._unintercepted():
            return bool(tensor.dim())
