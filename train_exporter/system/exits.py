"""Learns at once that a process has ended, and how, though it is not our child."""

from __future__ import annotations

import ctypes
import fcntl
import os
import struct
from contextlib import suppress

_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # Linux 6.15


def open_pidfd(pid: int) -> int | None:
    """Readable once the process has ended. None before Linux 5.3, or where seccomp denies it."""
    fd = int(ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0))  # os.pidfd_open is missing from Conda's Python
    return fd if fd >= 0 else None


def _stat(pid: int) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
    return []


def has_ended(pid: int) -> bool:
    stat = _stat(pid)
    return not stat or (stat[0] in b"ZXx" and int(stat[17]) <= 1)


def exit_status(pid: int, pidfd: int | None) -> int | None:
    """The exit code, or minus the signal. On older kernels it is lost once the parent has reaped the process."""
    stat = _stat(pid)
    if len(stat) > 49 and stat[0] == b"Z":
        return os.waitstatus_to_exitcode(int(stat[49]))
    if pidfd is not None:
        with suppress(OSError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None
