"""Why did ranks call different collectives? The usual reasons leave traces in what the ranks did just before."""

import signal
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from train_exporter.diagnosis.endings import failed_ranks, failure_age
from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.diagnosis.positions import P2P
from train_exporter.diagnosis.where import training_thread
from train_exporter.model.snapshot import Rank
from train_exporter.model.wording import capitalised, name_ranks

# Every rank must pass the same size to these. NCCL lets a list of tensors differ in all_gather, but few do that.
EQUAL_SIZED = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
_SIZES = "Pad the tensors to one shape and dtype on all ranks, or use all_gather_object."
_UNUSED = (
    "Use every parameter in each forward pass, or pass find_unused_parameters=True to DDP. "
    "If there are no unused ones, check that all ranks use no_sync() alike."
)
_THREADS = "Give the background thread a process group of its own (new_group), or wait for it before the next op."
_GROUPS = "Call each new_group on every rank and in the same order, also on ranks that are not its members."
_BUFFERS = "Call model.module, and not the DDP wrapper, in code that only some ranks run."


def minority(parts: Sequence[Sequence[int]]) -> list[int]:
    *smaller, largest = sorted(parts, key=len)
    return sorted(rank for part in smaller for rank in part) if len(largest) > len(smaller[-1]) else []


def of_sizes(by_size: Mapping[int, Sequence[int]], op: str, position: int, group: str, lasted: float) -> Finding:
    parts = sorted(by_size.items(), key=lambda part: len(part[1]))
    sizes = "; ".join(f"{size} bytes on {name_ranks(ranks)}" for size, ranks in parts[:3])
    claim = f"ranks passed different sizes to {op} #{position} of group {group}"
    culprits = minority(list(by_size.values()))
    return Finding("stall", "collective_mismatch", culprits, lasted, claim, [f"{sizes}."], advice=_SIZES)


def fatal_sizes(graph: WaitGraph) -> Finding | None:
    """Gloo aborts the rank that receives more bytes than it expects, which is not the one that sent them."""
    first = max(failed_ranks(graph), key=failure_age, default=None)
    if first is None or first.exit is None or first.failure or first.exit.status not in (-signal.SIGABRT, None):
        return None
    known = {rank.rank: _known_ops(rank) for rank in graph.snapshot.ranks}
    # The abort may come before the rank waits for the op. Only its group shows the op's size then.
    sizes = {(group.name, group.entered): group.open_bytes for group in first.groups if group.open_bytes}
    sizes |= {(op.group, op.position): op.bytes for op in first.pending if op.op not in P2P}
    for place, size in sizes.items():
        ops = {number: own[place] for number, own in known.items() if place in own}
        if len(names := {name for name, _ in ops.values()}) != 1 or names.isdisjoint(EQUAL_SIZED):
            continue
        name, by_size = names.pop(), defaultdict(list)
        for number, (_, each) in sorted({**ops, first.rank: (name, size)}.items()):
            by_size[each].append(number)
        if len(by_size) > 1:
            finding = of_sizes(by_size, name, place[1], place[0], first.exit.age_seconds)
            return replace(
                finding, kind="dead", notes=[*finding.notes, f"The backend aborted rank {first.rank} for it."]
            )
    return None


def _known_ops(rank: Rank) -> dict[tuple[str, int], tuple[str, int]]:
    """The name and size of the rank's latest collectives, by group and position."""
    ops = (rank.last_awaited, *rank.last_ops, *rank.pending)
    return {(op.group, op.position): (op.op, op.bytes) for op in ops if op and op.op not in P2P}


def with_reason(graph: WaitGraph, finding: Finding) -> Finding:
    """Adds to a mismatch what led to it, if that shows."""
    ranks = [graph.ranks[number] for number in graph.waits]
    if skipped := of_skipped_group(graph, finding.lasted_seconds):
        return skipped
    if unreduced := _unreduced(graph, ranks):
        note = f"{capitalised(name_ranks(unreduced))} ended that backward pass without reducing all gradients"
        return _told(replace(finding, culprits=unreduced), f"{note}, as happens with unused parameters.", _UNUSED)
    if shared := [rank.rank for rank in ranks if any(group.side_position > group.completed for group in rank.groups)]:
        note = f"On {name_ranks(shared)}, a second thread has an op open on the same group, so the order is by chance."
        return _told(finding, note, _THREADS)
    if syncing := [rank.rank for rank in ranks if _broadcasts_buffers(rank)]:
        note = f"The broadcast of {name_ranks(syncing)} comes from DDP's forward pass, which sends the model's buffers."
        return _told(finding, note, _BUFFERS if len(syncing) * 2 <= len(ranks) else finding.advice)
    return finding


def of_skipped_group(graph: WaitGraph, lasted: float) -> Finding | None:
    """Groups are named by counting, so ranks that once skipped a new_group meet their peers in no later one."""
    by_count = defaultdict(list)
    for rank in graph.snapshot.ranks:
        by_count[rank.rendezvous_calls].append(rank.rank)
    if len(by_count) != 2 or not any(wait.op == "new_group" for wait in graph.waits.values()):
        return None
    (fewer, behind), (more, ahead) = sorted(by_count.items())
    note = f"{capitalised(name_ranks(behind))} made {fewer} process groups in all, and {name_ranks(ahead)} made {more}."
    claim = "ranks have not all made the same calls of new_group"
    return Finding("stall", "collective_mismatch", minority([behind, ahead]), lasted, claim, [note], advice=_GROUPS)


def _told(finding: Finding, note: str, advice: str) -> Finding:
    return replace(finding, notes=[*finding.notes, note], advice=advice)


def _unreduced(graph: WaitGraph, ranks: Sequence[Rank]) -> list[int]:
    """The ranks that have finished the very backward pass whose all_reduce the others still wait in."""

    def waits_in_pass(rank: Rank) -> int:
        wait = graph.waits[rank.rank]
        if not wait.group.runs_ahead:
            return rank.backward_passes if rank.in_backward else 0
        here = wait.group.name, wait.position
        return next((op.backward_pass for op in rank.pending if (op.group, op.position) == here), 0)

    passes = {waits_in_pass(rank) for rank in ranks if graph.waits[rank.rank].op == "all_reduce"} - {0}
    return sorted(rank.rank for rank in ranks if {rank.backward_passes} == passes and not waits_in_pass(rank))


def _broadcasts_buffers(rank: Rank) -> bool:
    thread = training_thread(rank)
    return thread is not None and any(frame.function == "_sync_module_buffers" for frame in thread.frames)
