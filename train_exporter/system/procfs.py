"""Reads the files of /proc that the kernel answers from counters alone.

None of these takes a process's memory lock, which a rank wedged in a driver or on a dead mount can hold for ever.
`cmdline`, `environ`, `maps`, `smaps` and `mem` do, and must be read only under a deadline.
"""

from __future__ import annotations

import os
from typing import NamedTuple

_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    state: str  # the kernel's letter
    faults: int
    user_seconds: float
    system_seconds: float
    reaped_user_seconds: float  # of children that it has waited for
    threads: int
    started: int  # in ticks since boot; with the pid, it identifies a process


def read(path: str) -> str:
    """Empty if the file is missing or refused."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 8192).decode(errors="replace")
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""  # anything else, such as running out of descriptors, must not pass for a process's death


def stat(folder: str) -> Stat | None:
    """Of the process or thread with this folder in /proc, or None if it is gone."""
    fields = read(f"{folder}/stat").rpartition(")")[2].split(None, 20)  # the name before it may hold anything
    if len(fields) < 20:
        return None
    return Stat(
        fields[0],
        int(fields[7]) + int(fields[9]),
        int(fields[11]) * _TICK_SECONDS,
        int(fields[12]) * _TICK_SECONDS,
        int(fields[13]) * _TICK_SECONDS,
        int(fields[17]),
        int(fields[19]),
    )


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
