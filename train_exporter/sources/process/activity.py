"""Tells from the kernel's counters whether a process is visibly working, or only waiting in some busy way.

A wrong "working" delays a page; a wrong "not working" can abort a healthy job. So where counters cannot decide, as
for a loop that spins in Python, the answer is "working".
"""

from __future__ import annotations

from typing import NamedTuple

from train_exporter.model.snapshot import Blocker

# Input and output count as work above both of these. Logging is slower, and comes a line at a time.
REAL_BYTES_PER_SECOND = 100_000
REAL_BYTES_PER_CALL = 1024
# A monitor's thread may read megabytes from /proc, but gets at most a page from each call.
REAL_BYTES_PER_HELPERS_READ = 6000
TRANSFER_BYTES_PER_SECOND = 16384  # the least for a checkpoint to count as moving; well above what logging writes
# A loop that polls or retries uses a smaller share of a core than this, or uses it in shorter time slices.
LEAST_CORE_SHARE = 0.05
LEAST_SLICE_SECONDS = 0.0004
# A loop around sched_yield, ioctl or a failing lock call spends more of its time than this in the kernel.
MOST_SYSTEM_SHARE = 0.3
FILLING_FAULTS_PER_SECOND = 500  # this many page faults mean that a thread is filling memory
LEAST_HEARTBEATS_PER_SECOND = 4  # a rank's housekeeping thread takes the GIL five times a second
# Idle threads of gloo, NCCL and experiment trackers stay far below this.
LEAST_HELPER_CORES = 0.25


class Counters(NamedTuple):
    """A process's counters at one moment, or their growth between two moments."""

    seconds: float
    # The thread that trains, or that loads data in a DataLoader worker.
    cpu_seconds: float = 0.0
    run_queue_seconds: float = 0.0
    time_slices: float = 0  # how many times the scheduler put it on a core
    user_seconds: float = 0.0
    system_seconds: float = 0.0
    faults: float = 0
    sleeps: float = 0  # voluntary context switches, counted only in a process that uses CUDA
    moved_bytes: float = 0
    io_calls: float = 0
    # The other threads.
    others_user_seconds: float = 0.0
    others_system_seconds: float = 0.0
    others_faults: float = 0
    # Processes that the training thread started, such as a pool or a compiler.
    children_user_seconds: float = 0.0
    # The other threads and those processes together.
    helpers_read_bytes: float = 0
    helpers_reads: float = 0
    helpers_written_bytes: float = 0  # or fetched from storage, which no monitor does
    helpers_writes: float = 0
    # The TCP connections of all of them, counted only while the process is looked at closely.
    socket_bytes: float = 0

    def since(self, earlier: Counters) -> Counters:
        return Counters(*(max(now - then, 0) for now, then in zip(self, earlier, strict=True)))


def is_working(growth: Counters, uses_cuda: bool) -> bool:
    own_bytes = growth.moved_bytes * (growth.moved_bytes >= REAL_BYTES_PER_CALL * growth.io_calls)
    moves_data = own_bytes + _helpers_bytes(growth) + growth.socket_bytes >= REAL_BYTES_PER_SECOND * growth.seconds
    return moves_data or _computes(growth, uses_cuda) or _helpers_compute(growth, uses_cuda)


def is_transferring(growth: Counters, blocked_on: Blocker | None) -> bool:
    """Whether the training thread moves bytes. Those of other threads and of sockets count if it waits for them."""
    moved = growth.moved_bytes
    if blocked_on not in ("pipe", "disk", "file_lock", "terminal"):
        moved += growth.socket_bytes
    if blocked_on in ("futex", "child"):
        moved += _helpers_bytes(growth)
    return moved > TRANSFER_BYTES_PER_SECOND * growth.seconds


def _helpers_bytes(growth: Counters) -> float:
    read = growth.helpers_read_bytes >= REAL_BYTES_PER_HELPERS_READ * growth.helpers_reads
    written = growth.helpers_written_bytes >= REAL_BYTES_PER_CALL * growth.helpers_writes
    return growth.helpers_read_bytes * read + growth.helpers_written_bytes * written


def _computes(growth: Counters, uses_cuda: bool) -> bool:
    # Time spent waiting for a core is left out, or a crowded node would make work look like idling.
    share = growth.cpu_seconds / max(growth.seconds - growth.run_queue_seconds, growth.seconds / 100)
    if share < LEAST_CORE_SHARE or (share < 0.5 and growth.cpu_seconds < LEAST_SLICE_SECONDS * growth.time_slices):
        return False
    if growth.faults >= FILLING_FAULTS_PER_SECOND * growth.seconds:
        return True  # filling memory is work, though the kernel does most of it
    # A thread that waits for CUDA can spin in user space with the GIL released. Python code differs in that it leaves
    # its core whenever our heartbeat takes the GIL. On a crowded core both leave it, and the spin passes for work.
    undisturbed = not growth.sleeps and growth.time_slices < LEAST_HEARTBEATS_PER_SECOND * growth.seconds
    if uses_cuda and undisturbed and not growth.faults:
        return False
    return _mostly_user(growth.user_seconds, growth.system_seconds)


def _helpers_compute(growth: Counters, uses_cuda: bool) -> bool:
    enough = LEAST_HELPER_CORES * growth.seconds
    if growth.children_user_seconds >= enough:
        return True
    if uses_cuda and growth.others_faults < growth.seconds:
        return False  # NCCL's proxy and autograd's device threads spin for as long as they wait
    user_seconds = growth.others_user_seconds
    return user_seconds >= enough and _mostly_user(user_seconds, growth.others_system_seconds)


def _mostly_user(user_seconds: float, system_seconds: float) -> bool:
    return system_seconds <= MOST_SYSTEM_SHARE * (user_seconds + system_seconds)
