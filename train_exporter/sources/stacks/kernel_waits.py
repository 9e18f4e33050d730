"""What the kernel has one thread waiting for.

The system call and its descriptors tell most, but need the right to ptrace. The wait channel needs less (Yama allows
it), and the thread's state needs nothing.
"""

from __future__ import annotations

import os
import platform
import re
import stat
import struct
from collections.abc import Sequence

from train_exporter.model.snapshot import Blocker
from train_exporter.system import procfs
from train_exporter.system.deadline import within

# For each kind of call, its numbers on x86_64 and on aarch64.
_CALLS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    # read, write, pread64, pwrite64, readv, writev, sendfile, preadv, pwritev
    "transfer": ((0, 1, 17, 18, 19, 20, 40, 295, 296), (63, 64, 67, 68, 65, 66, 71, 69, 70)),
    # connect, accept, sendto, recvfrom, sendmsg, recvmsg, accept4, recvmmsg, sendmmsg
    "socket": ((42, 43, 44, 45, 46, 47, 288, 299, 307), (203, 202, 206, 207, 211, 212, 242, 243, 269)),
    "open": ((2, 257, 437), (56, 437)),  # open, openat, openat2
    "disk": ((26, 74, 75, 162, 277, 306), (227, 82, 83, 81, 84, 267)),  # msync and the rest of the sync family
    "futex": ((202, 449, 455), (98, 449, 455)),  # futex, futex_waitv, futex_wait
    "sleep": ((34, 35, 230), (101, 115)),  # pause, nanosleep, clock_nanosleep
    "child": ((61, 247), (260, 95)),  # wait4, waitid
    "flock": ((73,), (32,)),
    "fcntl": ((72,), (25,)),
    "poll": ((7, 271), (73,)),  # poll, ppoll
    "select": ((23, 270), (72,)),  # select, pselect6
    "epoll": ((232, 281, 441), (22, 441)),
    "ioctl": ((16,), (29,)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_KINDS = {} if _COLUMN is None else {number: kind for kind, both in _CALLS.items() for number in both[_COLUMN]}
_EVIDENT: dict[str, Blocker] = {
    "socket": "socket",
    "disk": "disk",
    "futex": "futex",
    "sleep": "sleep",
    "child": "child",
    "flock": "file_lock",
    "epoll": "poll",
}
# By state, where there is no wait channel: opening a FIFO is interruptible, and waiting for storage is not.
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


def wait_of(task: str) -> Blocker | None:
    """`task` is the thread's folder in /proc. None if the kernel does not tell, or the wait may be for a device."""
    channel = procfs.read(f"{task}/wchan").strip()
    by_channel = next((blocker for pattern, blocker in _CHANNELS if re.search(pattern, channel)), None)
    call = procfs.read(f"{task}/syscall").split()
    if len(call) < 7 or (kind := _KINDS.get(int(call[0]))) is None:
        return by_channel
    first, second = int(call[1], 16), int(call[2], 16)
    if kind in _EVIDENT:
        return _EVIDENT[kind]
    if kind == "fcntl":
        return "file_lock" if second in _WAITING_LOCK_COMMANDS else by_channel
    if kind == "transfer":
        return _kind_of(task, first, by_channel)
    if kind == "open":
        state = procfs.stat(task) if channel in ("", "0") else None
        return by_channel or (_OPENING.get(state.state) if state else None)
    if kind == "ioctl":
        return "terminal" if by_channel == "terminal" else None
    if (second if kind == "poll" else first) == 0:
        return "sleep"  # nothing to watch, which is how Python 3.10 sleeps
    kinds = {_kind_of(task, descriptor, None) for descriptor in _watched(task, kind, first, second)}
    return (kinds.pop() or "poll") if len(kinds) == 1 and "disk" not in kinds else "poll"


def _watched(task: str, kind: str, first: int, second: int) -> Sequence[int]:
    """The descriptors of a poll or select. A Python socket with a timeout waits in one."""
    if kind == "poll":
        entries = _memory(task, first, 8 * second) if second <= _MOST_DESCRIPTORS else b""
        return [descriptor for descriptor, _ in struct.iter_unpack("ii", entries) if descriptor >= 0]
    to_read = int.from_bytes(_memory(task, second, (first + 7) // 8), "little") if second and first <= 1024 else 0
    return [descriptor for descriptor in range(min(first, 1024)) if to_read >> descriptor & 1]


def _memory(task: str, address: int, size: int) -> bytes:
    def read() -> bytes:
        with open(f"{task}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    try:
        data = within(0.5, ("memory", os.path.dirname(task)), read)
    except (OSError, OverflowError):
        return b""
    return data if len(data) == size else b""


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
        return "disk"  # its file system does not answer us either
    except OSError:
        return by_channel
