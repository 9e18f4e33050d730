"""Tells that a process has ended, and how, although it is not our child and so we cannot wait for it."""

import ctypes
import fcntl
import os
import struct
from contextlib import suppress

from train_exporter.system import procfs

_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8


def open_pidfd(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends. Returns None before Linux 5.3, or if denied."""
    fd = int(ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0))  # os.pidfd_open is missing from Conda's Python
    return fd if fd >= 0 else None


def has_ended(pid: int) -> bool:
    try:
        stat = procfs.stat(f"/proc/{pid}")
    except OSError:
        return False  # we may be out of descriptors, which says nothing about the process
    return stat is None or (stat.dead and stat.threads <= 1)  # other threads can outlive the main one


def exit_status(pid: int, pidfd: int | None) -> int | None:
    """The exit code, or minus the signal. Before Linux 6.15 it is lost once the parent has reaped the process."""
    stat = procfs.stat_or_none(pid)
    if stat and stat.wait_status is not None:
        return os.waitstatus_to_exitcode(stat.wait_status)
    if pidfd is not None:
        with suppress(OSError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None
