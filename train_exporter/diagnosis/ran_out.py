"""Did a rank die for lack of memory or disk space? Of a leak, one large request, fragmentation or another process?"""

import re
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from train_exporter.diagnosis import running_out
from train_exporter.model.causes import CAUSES
from train_exporter.model.snapshot import Failure, Node, Rank, Snapshot
from train_exporter.model.usage import Growth, Memory, Usage
from train_exporter.model.wording import capitalised, duration, size

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_SIZE = r"(\d{1,12}(?:\.\d{1,6})?) (bytes|[KMG]iB)"
_HOST_REQUEST = re.compile(r"DefaultCPUAllocator: .{0,40}tried to allocate (\d{1,20}) bytes")
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")
_WRITE_FAILED = re.compile(r"PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+")  # torch.save hides errno
_LARGE_SHARE = 0.2  # of a limit
_CONTEXT_BYTES = 2 << 30  # what CUDA and NCCL may take on a GPU for themselves

_SPLIT_REQUEST = "Find that request: an unusually long batch, an evaluation, or a checkpoint that is gathered whole."
_TOO_LARGE = "Raise the memory limit, or lower the batch size, num_workers or prefetch_factor."
_TOO_LARGE_FOR_GPU = "Lower the batch size, or use activation checkpointing or sharding."
_DEFRAGMENT = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes."
_FREE_GPU = "See with nvidia-smi what else uses that GPU, such as an old job or ranks that all call device 0."
_FREE_HOST = "See what else takes memory under that limit: other processes (ps aux --sort=-rss) and files in /dev/shm."


class Account(NamedTuple):
    lines: Sequence[str] = ()
    advice: str = ""


def what_ran_out(snapshot: Snapshot, rank: Rank) -> Account:
    """With no sign that anything has run out, it still tells of what is short, which may explain a stall."""
    node = next((node for node in snapshot.nodes if node.host == rank.host), Node(""))
    failure, account = rank.failure, None
    if failure is not None and "out of memory" in failure.message and "Tried to allocate" in failure.message:
        account = _of_gpu(failure.message, rank.memory.device if rank.memory else None)
    elif failure is not None and not failure.lost_worker:
        account = _of_disk(failure, node)
    if account is None and rank.memory is not None:
        account = _of_host([each for each in snapshot.ranks if each.host == rank.host], rank, rank.memory)
    return account or Account(list(_shortages(node)))


def _shortages(node: Node) -> Iterator[str]:
    for name, free, total in (
        ("/dev/shm", node.shm_free_bytes, node.shm_total_bytes),
        ("Memory", node.memory_available_bytes, node.memory_total_bytes),
    ):
        if free is not None and total and (free < 0.05 * total or free < 70 << 20):
            yield f"{name} on {node.host} is short: {free >> 20} of {total >> 20} MiB are free."


def _rise(growth: Growth) -> str:
    return f"had grown steadily for {duration(growth.seconds)}, by {size(growth.bytes)}"


def _of_host(ranks: Sequence[Rank], rank: Rank, memory: Memory) -> Account | None:
    failure, ended, own, node = rank.failure, rank.exit, memory.own, memory.node
    request = _HOST_REQUEST.search(failure.message) if failure else None
    if failure is not None:
        killed = "Killed" in (failure.lost_worker or "")
        certain = bool(request) or failure.type == "MemoryError" or (killed and memory.after_oom_kill)
    else:
        killed = ended is not None and ended.status in (-signal.SIGKILL, None) and not rank.returned
        certain = ended is not None and ended.oom_killed
    if own is None or not (killed or certain):
        return None
    held = f"Rank {rank.rank} last held {size(own.used_bytes)}"
    of_node = f", and {size(node.used_bytes)} of {size(node.limit_bytes or 0)} were in use on its host" if node else ""
    lines = [f"{held}{of_node}."]
    if request and (node is None or int(request[1]) > _LARGE_SHARE * (node.limit_bytes or 0)):
        return Account([*lines, f"It was one large request, for {size(int(request[1]))}."], _SPLIT_REQUEST)
    # The kernel kills the largest process, which need not be the one that grew. Any other killer is only suspected.
    if leak := _leak(ranks if certain else [rank], certain):
        return Account([*lines, *leak.lines], leak.advice)
    if not certain:
        return None
    reason = _other_reason(ranks, node) if node and node.limit_bytes else Account()
    return Account([*lines, *reason.lines], reason.advice)


def _leak(ranks: Sequence[Rank], certain: bool) -> Account | None:
    found = running_out.growers(ranks)
    grown = sum(each.growth.bytes for each in found)
    if not found or grown < _LARGE_SHARE * _held_by(ranks):
        return None
    first = max(found, key=lambda each: each.growth.bytes)
    who = f"the memory of {running_out.name_growers([first.rank], first.is_loader)}"
    line = f"It {'was' if certain else 'looks like'} a leak: {who} {_rise(first.growth)}."
    return Account([line], running_out.FIND_WORKER_LEAK if first.is_loader else running_out.FIND_LEAK)


def _held_by(ranks: Sequence[Rank]) -> int:
    return sum(each.used_bytes for r in ranks if r.memory for each in (r.memory.own, r.memory.workers) if each)


def _other_reason(ranks: Sequence[Rank], node: Usage) -> Account:
    limit, outside = node.limit_bytes or 0, node.used_bytes - _held_by(ranks)
    if node.growth and node.growth.bytes > _LARGE_SHARE * limit and outside > node.growth.bytes / 2:
        return Account([f"Something other than the ranks {_rise(node.growth)}."], running_out.FIND_STRANGER)
    if outside > limit / 2:
        return Account([f"Other processes, or files in memory, held {size(outside)} of that."], _FREE_HOST)
    if node.earlier_bytes is None:
        return Account(["It had not begun to train, so this was no leak in the loop."], _TOO_LARGE)
    if (free := limit - node.earlier_bytes) > _LARGE_SHARE * limit:
        line = f"It was one large request or a burst, and no steady leak: {size(free)} were free seconds before."
        return Account([line], _SPLIT_REQUEST)
    return Account(["No steady leak shows: the job needs about as much as it may have."], _TOO_LARGE)


def _quoted(message: str, pattern: str) -> float | None:
    found = re.search(pattern.format(_SIZE), message)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _of_gpu(message: str, device: Usage | None) -> Account | None:
    """The allocator's message has its figures from the moment of the failure, which no later reading can give."""
    asked, total = _quoted(message, "Tried to allocate {}"), _quoted(message, "total capa(?:ci)?ty of {}")
    free, allocated = _quoted(message, "of which {} is free"), _quoted(message, "{} is allocated by PyTorch")
    if asked is None or total is None or free is None or allocated is None:
        return None
    cached = _quoted(message, "{} is reserved by PyTorch but unallocated") or 0.0
    limit = _quoted(message, "{} allowed") or total
    outside, room = total - free - allocated - cached, min(free, limit - allocated - cached)
    used = f"It asked for {size(asked)} on its GPU, where its tensors held {size(allocated)} of {size(limit)}."
    growth = device.growth if device else None
    if growth and growth.bytes > max(asked - room, _LARGE_SHARE * allocated):
        reason, advice = f"It was a leak: the tensors kept between steps {_rise(growth)}.", running_out.FIND_GPU_LEAK
    elif outside > max(asked - free, 0.1 * total, _CONTEXT_BYTES) and allocated + cached + asked <= limit:
        reason, advice = f"Another process, or a library other than torch, held {size(outside)} there.", _FREE_GPU
    elif cached > max(asked - room, 0.05 * limit):
        reason, advice = f"It was fragmentation: torch held {size(cached)} more, in pieces too small.", _DEFRAGMENT
    elif asked > _LARGE_SHARE * limit:
        reason, advice = "It was one large request, and no steady leak shows.", _SPLIT_REQUEST
    else:
        reason, advice = "No steady leak shows: a step needs more than that GPU has.", _TOO_LARGE_FOR_GPU
    return Account([used, reason], advice)


def _of_disk(failure: Failure, node: Node) -> Account | None:
    said_full, disk = bool(_DISK_FULL.search(failure.message)), node.disks[-1] if node.disks else None
    if not (said_full or _WRITE_FAILED.search(failure.message)):
        return None
    # The last reading may be from before the save that filled the disk.
    if disk and disk.usage.free_bytes < max(2 * (disk.save_bytes or 0), 0.02 * (disk.usage.limit_bytes or 0)):
        first, *rest = running_out.disk_facts(disk)
        return Account([f"The disk of the checkpoints is full. {capitalised(first)}", *rest], CAUSES["disk"].advice)
    if said_full:
        return None  # it may be any file system, such as /dev/shm
    return Account(running_out.disk_facts(disk) if disk else (), "Check that disk's free space (df) and your quota.")
