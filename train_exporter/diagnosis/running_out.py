"""Will memory or the disk of the checkpoints run out soon, and who fills it?

`tracking/forecast.py` has decided what is soon, and this puts it into words.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from train_exporter.diagnosis.finding import Finding
from train_exporter.model.causes import Cause
from train_exporter.model.snapshot import Node, Rank, Snapshot
from train_exporter.model.usage import Disk, Growth, Usage
from train_exporter.model.wording import capitalised, duration, name_hosts, name_ranks, size

SAVED_TO = "Checkpoints go to:"  # opens a line that only those who may see stacks get
_EXPLAINED_SHARE = 0.5
_CULPRITS_SHARE = 0.25  # of the fastest process's rate

FIND_LEAK = "Find what the loop keeps from each step, such as outputs or losses that were not reduced with .item()."
FIND_WORKER_LEAK = (
    "Find what the dataset keeps from each sample. Until then, persistent_workers=False frees it each epoch."
)
FIND_GPU_LEAK = (
    "Find the tensors that the loop keeps from each step; torch.cuda.memory._record_memory_history() shows them."
)
FIND_STRANGER = "Look on that host for the process that grows (ps aux --sort=-rss), and for files in /dev/shm."
_COPIED_PAGES = "Loader workers that read a large Python list or dict copy its pages, which no process's size shows."


class Grower(NamedTuple):
    rank: int
    is_loader: bool
    used_bytes: int
    growth: Growth


def running_out(snapshot: Snapshot) -> Finding | None:
    ranks = [rank for rank in snapshot.ranks if rank.state == "running"]
    found = list(_of_devices(ranks))
    for node in snapshot.nodes:
        host_memory = node.memory if _is_near(node.memory) else None
        disks = [disk for disk in node.disks if _is_near(disk.usage)]
        if (host_memory or disks) and (here := [rank for rank in ranks if rank.host == node.host]):
            found += _of_host(node.host, host_memory, here) if host_memory else []
            found += [_of_disk(node, disk) for disk in disks]
    if not found:
        return None
    first, *rest = sorted(found, key=lambda finding: finding.remaining_seconds or 0.0)
    also = [f"Also: {each.lead}: {each.claim}." for each in rest[:1]]
    # The same code leaks on all nodes.
    alike = {rank for each in found if each.advice == first.advice for rank in each.culprits}
    return replace(first, culprits=sorted(alike), notes=[*first.notes, *also])


def growers(ranks: Iterable[Rank]) -> list[Grower]:
    """The ranks, and the ranks' loaders, whose host memory grows steadily. The fastest comes first."""
    found = [
        Grower(rank.rank, is_loader, usage.used_bytes, usage.growth)
        for rank in ranks
        if rank.memory
        for is_loader, usage in ((False, rank.memory.own), (True, rank.memory.workers))
        if usage and usage.growth
    ]
    return sorted(found, key=lambda grower: -grower.growth.bytes_per_second)


def is_explained(whole: Growth, parts: Sequence[Growth]) -> bool:
    return sum(part.bytes_per_second for part in parts) >= _EXPLAINED_SHARE * whole.bytes_per_second


def name_growers(ranks: Sequence[int], is_loader: bool) -> str:
    return f"{'the DataLoader workers of ' * is_loader}{name_ranks(ranks)}"


def per_minute(growth: Growth) -> str:
    return f"{size(60 * growth.bytes_per_second)} a minute"


def _is_near(usage: Usage | None) -> bool:
    return usage is not None and usage.near_seconds is not None


def _finding(cause: Cause, what: str, usage: Usage, claim: str, notes: Sequence[str], advice: str = "") -> Finding:
    seconds = usage.remaining_seconds or 0.0
    lead = f"Out of {what} in about {duration(max(seconds, 1.0))}"
    lasted = usage.near_seconds or 0.0
    return Finding("near_limit", cause, (), lasted, claim, notes, advice=advice, lead=lead, remaining_seconds=seconds)


def _history(usage: Usage, what: str) -> str:
    text = f"{size(usage.used_bytes)} of {size(usage.limit_bytes or 0)} {what}"
    if (growth := usage.growth) is None:
        return f"{text}."
    return f"{text}, after a steady rise of {size(growth.bytes)} in {duration(growth.seconds)}."


def _of_host(host: str, usage: Usage, ranks: Sequence[Rank]) -> list[Finding]:
    if usage.growth is None:
        return []
    found, notes = growers(ranks), [_history(usage, "are in use, not counting the page cache")]
    if not (found and is_explained(usage.growth, [grower.growth for grower in found])):
        seen, has_workers = name_ranks([rank.rank for rank in ranks]), any(rank.workers for rank in ranks)
        claim = f"memory on {host} fills by {per_minute(usage.growth)}, mostly outside {seen}"
        return [_finding("memory", "memory", usage, claim, notes + [_COPIED_PAGES] * has_workers, FIND_STRANGER)]
    first = found[0]
    fast = [each for each in found if each.growth.bytes_per_second >= _CULPRITS_SHARE * first.growth.bytes_per_second]
    alike = [each for each in fast if each.is_loader == first.is_loader]
    together = Growth(bytes_per_second=sum(each.growth.bytes_per_second for each in alike))
    who = name_growers([each.rank for each in alike], first.is_loader)
    claim = f"{who} on {host} grow{'s' * (len(alike) == 1 and not first.is_loader)} by {per_minute(together)}"
    if not first.is_loader:
        notes.append(f"Rank {first.rank} holds {size(first.used_bytes)}.")
    if others := [each.rank for each in fast if each.is_loader != first.is_loader]:
        notes.append(f"Also growing: {name_growers(others, not first.is_loader)}.")
    finding = _finding("memory", "memory", usage, claim, notes, FIND_WORKER_LEAK if first.is_loader else FIND_LEAK)
    return [replace(finding, culprits=sorted({each.rank for each in fast}))]


def _of_devices(ranks: Sequence[Rank]) -> Iterator[Finding]:
    devices = [(rank, rank.memory.device) for rank in ranks if rank.memory and rank.memory.device]
    near = [(rank, usage, usage.growth) for rank, usage in devices if _is_near(usage) and usage.growth]
    if not near:
        return
    first, usage, growth = min(near, key=lambda each: each[1].remaining_seconds or 0.0)
    culprits, hosts = [rank.rank for rank, *_ in near], name_hosts(rank.host for rank, *_ in near)
    claim = f"the tensors of {name_ranks(culprits)} on {hosts} grow by {per_minute(growth)}"
    notes = [f"Between steps, rank {first.rank} holds {_history(usage, 'that torch may take on its GPU')}"]
    if (swing := growth.peak_bytes - usage.used_bytes) > 0.01 * (usage.limit_bytes or 0):
        notes.append(f"A step needs {size(swing)} more.")
    yield replace(_finding("memory", "GPU memory", usage, claim, notes, FIND_GPU_LEAK), culprits=culprits)


def _of_disk(node: Node, disk: Disk) -> Finding:
    usage = disk.usage
    if usage.growth is None or usage.free_bytes < (disk.save_bytes or 0):
        claim = f"the next checkpoint on {node.host} will not fit"
    else:
        claim = f"the disk of the checkpoints on {node.host} fills by {per_minute(usage.growth)}"
    return _finding("disk", "disk space", usage, claim, disk_facts(disk))


def disk_facts(disk: Disk) -> list[str]:
    lines = [capitalised(_history(disk.usage, "of the disk are in use"))]
    if disk.save_bytes:
        lines.append(f"The last checkpoint added {size(disk.save_bytes)}, and {size(disk.usage.free_bytes)} are free.")
    return lines + [f"{SAVED_TO} {disk.folder}"] * bool(disk.folder)
