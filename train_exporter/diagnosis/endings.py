"""Ranks that crashed, were killed or left: which of them was first, and which only followed."""

from __future__ import annotations

from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.model.snapshot import Rank
from train_exporter.model.wording import capitalised, name_ranks

TERMINATED = (-1, -2, -15, 129, 130, 143)  # by SIGHUP, SIGINT or SIGTERM, directly or as a shell reports it
_ABORTED = -6
# A dying process closes its sockets, and so fails its peers, before its exit shows.
_EXIT_LAG_SECONDS = 1.0
# A peer's last collective may still be completing when a rank has already gone.
_PARTING_SECONDS = 3.0


def is_victim(rank: Rank) -> bool:
    if rank.gpu_failed:
        return False
    if rank.failure is not None:
        return rank.failure.from_peer
    if rank.exit is None or rank.exit.status != _ABORTED:
        return False
    # NCCL's watchdog aborts a rank whose op has timed out or lost its peer.
    devices = {group.name: group for group in rank.groups if group.runs_ahead}
    idle_seconds = rank.progress_age_seconds - rank.exit.age_seconds
    if any(not g.readable and g.timeout_seconds and idle_seconds > 0.9 * g.timeout_seconds for g in devices.values()):
        return True
    # It aborts a rank whose own kernel has failed or hangs too, but that rank's GPU has not reached the op.
    waited = (op.age_seconds - rank.exit.age_seconds for op in rank.pending if op.group in devices and not op.queued)
    return min(max(waited, default=0.0), idle_seconds) > _PARTING_SECONDS


def _broken(graph: WaitGraph) -> list[Rank]:
    return [rank for rank in graph.snapshot.ranks if rank.state == "failed" or (rank.live and rank.failure)]


def _age(rank: Rank) -> float:
    if rank.failure is not None:
        return rank.failure.age_seconds
    return rank.exit.age_seconds + _EXIT_LAG_SECONDS if rank.exit else 0.0


def _cancelled_before(graph: WaitGraph, age_seconds: float) -> list[Rank]:
    cancelled = (rank for rank in graph.snapshot.ranks if rank.state == "cancelled" and rank.exit)
    return [rank for rank in cancelled if rank.exit and rank.exit.age_seconds > age_seconds]


def first_failure(graph: WaitGraph) -> Finding | None:
    """A healthy finding means that a rank has raised and is still on its way out: nobody else is to blame."""
    broken = _broken(graph)
    first = max((rank for rank in broken if not is_victim(rank)), key=_age, default=None)
    if first is None or _cancelled_before(graph, _age(first)):
        return None
    followers = [rank.rank for rank in broken if rank is not first]
    notes = [f"{capitalised(name_ranks(followers))} failed after it."] if followers else []
    if first.exit is not None:
        left = first.failure is not None or first.returned or (first.exit.status or 0) > 0
        cause = "gpu" if first.gpu_failed else "exited_early" if left else "dead"
        return Finding("dead", cause, [first.rank], first.exit.age_seconds, notes=notes)  # type: ignore[arg-type]
    if first.overdue:
        return Finding("stall", "exited_early", [first.rank], first.overdue_seconds, notes=notes)
    return Finding("healthy", "none")


def missed_rank(graph: WaitGraph) -> Finding | None:
    """A rank that ended in peace, or was terminated alone, while its peers still need it."""
    gone: dict[int, float] = {}
    alive: dict[int, float] = {}
    for side in graph.sides:
        # On NCCL a victim may run ahead to the end of its script, having launched all that its peers need.
        left = [rank for number in side.awaited if not (rank := graph.ranks[number]).live]
        left += [rank for number in side.absent if (rank := graph.ranks[number]).live and _has_left(rank)]
        if not left or not side.wait.firm:
            continue
        overdue = max(graph.ranks[number].overdue_seconds for number in side.ranks)
        for rank in left:
            waited = min(side.wait.age_seconds, rank.exit.age_seconds if rank.exit else 0.0)
            if is_victim(rank):
                continue
            if rank.state == "finished" and waited > _PARTING_SECONDS:
                gone[rank.rank] = waited
            elif overdue > 0:
                (alive if rank.live else gone)[rank.rank] = overdue
    if not (found := gone or alive):
        return None
    terminated = all(graph.ranks[number].state in ("cancelled", "failed") for number in found)
    return Finding(
        "dead" if gone else "stall", "dead" if terminated else "exited_early", sorted(found), max(found.values())
    )


def _has_left(rank: Rank) -> bool:
    return rank.returned or rank.left_group


def _left_too_soon(graph: WaitGraph, rank: Rank) -> bool:
    if not (_has_left(rank) or rank.state == "finished") or rank.failure is not None:
        return False
    devices = [group for group in rank.groups if group.runs_ahead]
    return not devices or any(group.entered < graph.positions.furthest[group.name, group.members] for group in devices)


def victims_only(graph: WaitGraph) -> Finding | None:
    """Ranks have died of a failed collective, and none of its own error."""
    victims = [rank for rank in _broken(graph) if is_victim(rank)]
    exits = [rank.exit for rank in victims if rank.exit is not None]
    if not exits:
        return None
    first_age, lasted = max(map(_age, victims)), max(each.age_seconds for each in exits)
    note = f"{capitalised(name_ranks([rank.rank for rank in victims]))} then failed in a collective."
    if cancelled := _cancelled_before(graph, first_age - _EXIT_LAG_SECONDS):
        if len(cancelled) == 1 and graph.snapshot.complete and all(each.status == 1 for each in exits):
            return Finding("dead", "dead", [cancelled[0].rank], lasted, notes=[note])
        if len(cancelled) > 1 or all(each.status in (*TERMINATED, None) for each in exits):
            return None
    if left := [rank.rank for rank in graph.snapshot.ranks if _left_too_soon(graph, rank)]:
        return Finding("dead", "exited_early", left, lasted, notes=[note])
    claim = f"{name_ranks([rank.rank for rank in victims])} failed in a collective, and no rank failed before that"
    return Finding("dead", "unknown", (), lasted, claim, conclusive=graph.snapshot.complete)
