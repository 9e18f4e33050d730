"""Reads the memory that a process holds and the kernel cannot drop. Mapped files are left out: they look like leaks."""

import re

from train_exporter.system import procfs

_HELD = re.compile(r"\n(?:RssAnon|RssShmem|VmSwap):\s*(\d+) kB")


def held_bytes(pid: int) -> int | None:
    """None once the process has begun to die. Unlike `smaps`, this file takes no lock of the process."""
    sizes = _HELD.findall(procfs.read(f"/proc/{pid}/status"))
    return sum(map(int, sizes)) << 10 if sizes else None
