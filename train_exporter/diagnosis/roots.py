"""Living ranks that wait for nobody, and so hold up the rest."""

from __future__ import annotations

from collections.abc import Sequence

from train_exporter.diagnosis.endings import is_victim
from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.diagnosis.status import NEAR_TIMEOUT_SHARE
from train_exporter.diagnosis.waits import collectives_over
from train_exporter.model.snapshot import Rank
from train_exporter.model.verdict import Cause
from train_exporter.model.wording import name_ranks

_GRAVEST_FIRST: tuple[Cause, ...] = ("gpu", "frozen", "rendezvous", "dataloader", "checkpoint", "user_code")
# Ranks that stop in the same step reach their limits a moment apart, and belong in one verdict.
_TOGETHER_SECONDS = 1.0
_HELD_SECONDS = 3.0


def free_ranks(graph: WaitGraph) -> list[Rank]:
    busy = graph.waits.keys() | graph.unsure
    return [rank for rank in graph.snapshot.ranks if rank.live and rank.rank not in busy and not is_victim(rank)]


def cause_of(graph: WaitGraph, ranks: Sequence[Rank], stalled: bool = True) -> Cause:
    expected = {rank for side in graph.sides if side.wait.op == "init_process_group" for rank in side.awaited}

    def cause(rank: Rank) -> Cause:
        if rank.gpu_failed or rank.rank in graph.stuck_devices:
            return "gpu"
        if rank.suspended or (stalled and rank.frozen):
            return "frozen"
        if rank.rank in expected:
            return "rendezvous"
        phase = rank.phase
        if not stalled and rank.recent_intervals and (lately := rank.recent_intervals[-1].phase_seconds):
            phase = max(lately, key=lately.__getitem__)  # a rank that moves is in another phase at each look
        return "dataloader" if phase == "input" else "checkpoint" if phase == "checkpoint" else "user_code"

    return min(map(cause, ranks), key=_GRAVEST_FIRST.index)


def stall_of(graph: WaitGraph, roots: Sequence[Rank]) -> Finding:
    lasted = max(max(rank.overdue_seconds for rank in roots), 0.0)
    return Finding("stall", cause_of(graph, roots), [rank.rank for rank in roots], lasted)


def overdue_roots(graph: WaitGraph) -> Finding | None:
    # A rank whose GPU has failed seems to wait, like its peers, in an op that never completes.
    if faulty := [r for r in graph.snapshot.ranks if r.live and r.gpu_failed and r.overdue]:
        return stall_of(graph, faulty)
    free = free_ranks(graph) or _by_elimination(graph)
    if not any(rank.overdue for rank in free):
        return None
    roots = [rank for rank in free if rank.overdue_seconds > -_TOGETHER_SECONDS]
    roots = [rank for rank in roots if rank.rank in graph.awaited] or list(_hindmost(graph, roots))
    # A stuck GPU may be in a library's own communication kernel, which waits for peers and passes no process group.
    if on_host := [rank for rank in roots if rank.rank not in graph.stuck_devices]:
        return stall_of(graph, on_host)
    if any(rank.rank not in graph.stuck_devices and rank.rank in graph.awaited for rank in free):
        return None
    if len(roots) > 1 and len(roots) == sum(rank.live for rank in graph.snapshot.ranks):
        claim = "every rank's GPU is in a kernel that does not end, outside torch's collectives"
        lasted = min(rank.overdue_seconds for rank in roots)
        return Finding("stall", "gpu", (), max(lasted, 0.0), claim, conclusive=graph.snapshot.complete)
    return stall_of(graph, roots)


def _hindmost(graph: WaitGraph, roots: Sequence[Rank]) -> Sequence[Rank]:
    """A rank whose collectives run on a helper thread shows no wait, but has entered an op that the culprit has not."""

    def is_ahead(rank: Rank) -> bool:
        entered = graph.positions.entered
        return any(g.completed < g.entered > entered[g.name, g.members] for g in rank.groups if not g.runs_ahead)

    return [rank for rank in roots if not is_ahead(rank)] or roots


def _by_elimination(graph: WaitGraph) -> list[Rank]:
    """The records may not show that a rank's sends and receives are over. They are, if all waits lead to it."""
    candidates = [rank for number in graph.unsure if not (rank := graph.ranks[number]).left_group]
    if len(candidates) != 1 or not graph.snapshot.complete or not collectives_over(candidates[0], graph.positions):
        return []
    if any((peer := graph.ranks.get(link.peer)) and peer.frozen for link in candidates[0].links):
        return []  # a broken link between the two would look the same
    for knot in graph.knots():
        if not any(candidates[0].rank in side.absent for side in knot):
            return []
    return candidates if candidates[0].rank in graph.awaited else []


def near_timeout(graph: WaitGraph) -> Finding | None:
    timed = [
        wait
        for rank, wait in graph.waits.items()
        # An op is old too when the CPU has issued it far ahead of a GPU that is getting on with its work.
        if wait.timeout_seconds
        and (graph.ranks[rank].progress_age_seconds > _HELD_SECONDS if wait.group.runs_ahead else wait.firm)
    ]
    past_half = max((w.age_seconds - NEAR_TIMEOUT_SHARE * (w.timeout_seconds or 0) for w in timed), default=0.0)
    if past_half <= 0:
        return None
    if roots := [rank for rank in free_ranks(graph) if rank.rank in graph.awaited]:
        return Finding("near_timeout", cause_of(graph, roots, stalled=False), [r.rank for r in roots], past_half)
    if absent := [rank for rank in graph.snapshot.absent_ranks if rank not in graph.ranks]:
        return Finding("near_timeout", "rendezvous", absent, past_half, f"{name_ranks(absent)} has yet to join")
    claim = "ranks have used half of a timeout, and it does not show for whom they wait"
    return Finding("near_timeout", "unknown", (), past_half, claim, conclusive=graph.snapshot.complete)
