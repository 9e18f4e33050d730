"""Asks the kernel what one thread is waiting for.

The thread's system call and its descriptors tell most, but reading them needs the right to ptrace. The wait channel
(`wchan`, the kernel function in which the thread sleeps) is readable even under Yama, and the thread's state always is.
"""

import os
import platform
import re
import stat
import struct
from collections.abc import Sequence
from contextlib import suppress

from train_exporter.model.snapshot import Blocker
from train_exporter.system import procfs
from train_exporter.system.deadline import within

# Each entry has a kind of system call, then its numbers on x86_64 and on aarch64. These name the wait by themselves.
_EVIDENT_CALLS: tuple[tuple[Blocker, tuple[int, ...], tuple[int, ...]], ...] = (
    # connect, accept, sendto, recvfrom, sendmsg, recvmsg, accept4, recvmmsg, sendmmsg
    ("socket", (42, 43, 44, 45, 46, 47, 288, 299, 307), (203, 202, 206, 207, 211, 212, 242, 243, 269)),
    ("disk", (26, 74, 75, 162, 277, 306), (227, 82, 83, 81, 84, 267)),  # msync and the rest of the sync family
    ("futex", (202, 449, 455), (98, 449, 455)),  # futex, futex_waitv, futex_wait
    ("sleep", (34, 35, 230), (101, 115)),  # pause, nanosleep, clock_nanosleep
    ("child", (61, 247), (260, 95)),  # wait4, waitid
    ("file_lock", (73,), (32,)),  # flock
    ("poll", (232, 281, 441), (22, 441)),  # the epoll_wait family
)
# What these calls wait for depends on their arguments.
_OTHER_CALLS = (
    # read, write, pread64, pwrite64, readv, writev, sendfile, preadv, pwritev
    ("transfer", (0, 1, 17, 18, 19, 20, 40, 295, 296), (63, 64, 67, 68, 65, 66, 71, 69, 70)),
    ("open", (2, 257, 437), (56, 437)),  # open, openat, openat2
    ("fcntl", (72,), (25,)),
    ("poll", (7, 271), (73,)),  # poll, ppoll
    ("select", (23, 270), (72,)),  # select, pselect6
    ("ioctl", (16,), (29,)),
)
COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_EVIDENT = {} if COLUMN is None else {number: kind for kind, *both in _EVIDENT_CALLS for number in both[COLUMN]}
_KINDS = {} if COLUMN is None else {number: kind for kind, *both in _OTHER_CALLS for number in both[COLUMN]}
# Without a wait channel, the state tells what `open` waits for: a FIFO is interruptible, and storage is not.
_OPENING: dict[str, Blocker] = {"S": "pipe", "D": "disk"}
_WAITING_LOCK_COMMANDS = (7, 38)  # F_SETLKW, F_OFD_SETLKW
_MOST_DESCRIPTORS = 64

# Names of kernel functions, which vary with its release and with inlining. The first match counts.
_CHANNELS: tuple[tuple[str, Blocker], ...] = (
    (r"futex", "futex"),
    (r"pipe_(read|write|wait)|fifo_open|wait_for_partner", "pipe"),
    (r"locks_lock_|flock|fcntl_setlk|posix_lock", "file_lock"),
    (r"nanosleep", "sleep"),
    (r"^(do_wait|kernel_wait4|kernel_waitid)\b", "child"),
    (r"tty", "terminal"),
    (r"^_*(sk_|skb_|sock_|tcp_|inet_|unix_)", "socket"),
    (r"poll|do_select", "poll"),
    (
        r"nfs|rpc_wait|fuse|request_wait_answer|folio|on_page|lock_page|io_schedule|dirty_pages|writeback|jbd2|ext4"
        r"|xfs|xlog|btrfs|ceph|cifs|ptlrpc|cl_sync_io|osc_|blk_|bio_|rq_qos|wait_on_buffer|d_alloc_parallel",
        "disk",
    ),
)


def wait_by_channel(task: str) -> Blocker | None:
    """A rougher answer than `wait_of`, which never blocks."""
    channel = procfs.read(f"{task}/wchan").strip()
    return next((blocker for pattern, blocker in _CHANNELS if re.search(pattern, channel)), None)


def system_call(task: str) -> tuple[int, int, int]:
    """The number of the call that the thread is in, or -1, and its first two arguments."""
    call = procfs.read(f"{task}/syscall").split()
    return (int(call[0]), int(call[1], 16), int(call[2], 16)) if len(call) >= 7 else (-1, 0, 0)


def descriptors_of(task: str) -> list[int]:
    """The descriptors of a thread that is blocked on pipes, sockets or a file."""
    number, first, second = system_call(task)
    kind = _KINDS.get(number) or _EVIDENT.get(number)
    if kind in ("poll", "select"):
        return _watched(task, kind, first, second) if number in _KINDS else []
    return [first] if kind in ("transfer", "fcntl", "socket", "disk", "file_lock") else []


def wait_of(task: str) -> Blocker | None:
    """What the thread with this folder in /proc waits for. None means unknown, or that it may be a device."""
    by_channel, (number, first, second) = wait_by_channel(task), system_call(task)
    if number not in _KINDS:
        return _EVIDENT.get(number, by_channel)
    kind = _KINDS[number]
    if kind == "fcntl":
        return "file_lock" if second in _WAITING_LOCK_COMMANDS else by_channel
    if kind == "transfer":
        return _kind_of(task, first, by_channel)
    if kind == "open":
        state = procfs.stat(task) if procfs.read(f"{task}/wchan").strip() in ("", "0") else None
        return by_channel or (_OPENING.get(state.state) if state else None)
    if kind == "ioctl":
        return "terminal" if by_channel == "terminal" else None
    if (second if kind == "poll" else first) == 0:
        return "sleep"  # nothing to watch, which is how Python 3.10 sleeps
    kinds = {_kind_of(task, descriptor, None) for descriptor in _watched(task, kind, first, second)}
    only = kinds.pop() if len(kinds) == 1 else None
    return "poll" if only is None or only == "disk" else only


def _watched(task: str, kind: str, first: int, second: int) -> list[int]:
    """The descriptors that a poll or select watches. A Python socket with a timeout waits in such a call."""
    if kind == "poll" and second <= _MOST_DESCRIPTORS:  # poll(array, count)
        entries = read_memory(task, [first], 8 * second, 0.5).get(first, b"")
        return [descriptor for descriptor, _ in struct.iter_unpack("ii", entries) if descriptor >= 0]
    if kind == "select" and second and first <= 1024:  # select(count, bits of the descriptors to read)
        bits = int.from_bytes(read_memory(task, [second], (first + 7) // 8, 0.5).get(second, b""), "little")
        return [descriptor for descriptor in range(first) if bits >> descriptor & 1]
    return []


def read_memory(folder: str, addresses: Sequence[int], size: int, seconds: float) -> dict[int, bytes]:
    """`size` bytes at each readable address of the process or thread with this folder in /proc, within `seconds`."""

    def read() -> dict[int, bytes]:
        found = {}
        with open(f"{folder}/mem", "rb", buffering=0) as memory:
            for address in addresses:
                with suppress(OSError, OverflowError):
                    found[address] = os.pread(memory.fileno(), size, address)
        return {address: data for address, data in found.items() if len(data) == size}

    try:
        return within(seconds, ("memory", folder.partition("/task/")[0]), read)
    except OSError:
        return {}


def _kind_of(task: str, descriptor: int, by_channel: Blocker | None) -> Blocker | None:
    link = f"{task}/fd/{descriptor}"
    try:
        target = os.readlink(link)
        if target.startswith(("pipe:", "socket:")):
            return "pipe" if target.startswith("pipe:") else "socket"
        if target.startswith(("/dev/pts/", "/dev/tty", "/dev/ptmx", "/dev/console")):
            return "terminal"
        if not target.startswith("/") or (target.startswith("/dev/") and not target.startswith("/dev/shm/")):
            return None  # a device or an event counter
        if by_channel in ("pipe", "disk"):
            return by_channel
        return "pipe" if stat.S_ISFIFO(within(0.5, ("file", target), lambda: os.stat(link)).st_mode) else "disk"
    except TimeoutError:
        return "disk"  # the file system does not answer us either
    except OSError:
        return by_channel
