"""A file that lives only in memory. It needs no room in /dev/shm or /tmp, and leaves nothing behind."""

import ctypes
import os


def memfd() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("train-exporter")
    # Conda's Python is built against a glibc without this call, though the machine's own glibc has it.
    fd = int(ctypes.CDLL(None, use_errno=True).memfd_create(b"train-exporter", 1))  # 1 is MFD_CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
