"""Names what a blocked thread waits on: the file, pipe or remote address, and the process at its other end."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import replace

from train_exporter.model.snapshot import Thread
from train_exporter.sources.stacks.kernel_waits import COLUMN, descriptors_of, read_memory, system_call
from train_exporter.system import procfs, tcp

# On x86_64 and on aarch64: the calls whose first argument is a path, such as open and stat, and those whose second is.
_PATH_FIRST, _PATH_SECOND = ((2, 4, 6, 21, 82, 83, 87), ()), ((257, 262, 332, 437), (34, 35, 38, 48, 56, 79, 291, 437))
_WAIT4 = 61, 260
_STREAMS = {1: "its stdout", 2: "its stderr"}
_LONGEST_PATH = 512


def with_target(pid: int, thread: Thread) -> Thread:
    """This searches other processes' descriptors, so use it only for the few threads that a verdict may name."""
    task = f"/proc/{pid}/task/{thread.native_id}"
    number, first, second = system_call(task)
    if COLUMN is None or thread.blocked_on in (None, "futex", "lock", "sleep"):
        return thread
    if thread.blocked_on == "child":
        return replace(thread, other_end=first if number == _WAIT4[COLUMN] and 0 < first < 1 << 31 else None)
    if number in _PATH_FIRST[COLUMN] + _PATH_SECOND[COLUMN]:
        return replace(thread, target=_path_at(task, first if number in _PATH_FIRST[COLUMN] else second))
    for descriptor in descriptors_of(task)[:1]:
        with suppress(OSError):
            link = os.readlink(f"{task}/fd/{descriptor}")
            if link.startswith("pipe:"):
                other_end = _other_end_of_pipe(pid, link, f"{task}/fd/{descriptor}")
                return replace(thread, target=_STREAMS.get(descriptor), other_end=other_end)
            if link.startswith("socket:"):
                connection = tcp.connections().get(link)
                return replace(thread, target=connection.remote if connection else _STREAMS.get(descriptor))
            if link.startswith("/"):
                holder = _lock_holder(task, descriptor) if thread.blocked_on == "file_lock" else None
                return replace(thread, target=link[:_LONGEST_PATH], other_end=holder)
    return thread


def _path_at(task: str, address: int) -> str | None:
    for size in (_LONGEST_PATH, min(-address % 4096, _LONGEST_PATH)):  # the next page may not be mapped
        if path := read_memory(task, [address], size, 0.5).get(address, b"").partition(b"\0")[0]:
            with suppress(OSError):
                return os.path.join(os.readlink(f"{task}/cwd"), os.fsdecode(path))
    return None


def _other_end_of_pipe(pid: int, pipe: str, own_link: str) -> int | None:
    """Looks among the process's descendants, then its ancestors' other children, such as a `tee`, and its ancestors."""
    ancestors = procfs.ancestors(pid)[:4]
    relatives = [*procfs.descendants(pid), *(child for each in ancestors for child in procfs.children(each)[:32])]
    writes = os.lstat(own_link).st_mode & stat.S_IWUSR  # a descriptor's link shows its access mode
    found = []
    for other in dict.fromkeys(each for each in (*relatives, *ancestors) if each != pid):
        for link, target in procfs.descriptors(other).items():
            with suppress(OSError):
                if target == pipe and os.lstat(link).st_mode & stat.S_IWUSR != writes:
                    found.append(other)
    return found[0] if len(set(found)) == 1 else None  # forked workers all inherit each other's pipes


def _lock_holder(task: str, descriptor: int) -> int | None:
    """In /proc/locks, the lines of those who wait have an arrow."""
    inode = re.search(r"^ino:\s*(\d+)", procfs.read(f"{task}/fdinfo/{descriptor}"), re.M)
    locks = procfs.read_or_empty("/proc/locks")
    held = inode and re.search(rf"^\d+: [A-Z]+ +\w+ +\w+ +(\d+) \w+:\w+:{inode[1]} ", locks, re.M)
    return (int(held[1]) or None) if held else None
