"""Has a rank crashed, been killed or left, and which was first?

When one rank goes, its peers soon fail in their collectives. Those are victims. The culprit is the earliest rank that
ended for a reason of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from train_exporter.diagnosis.finding import Finding
from train_exporter.diagnosis.graph import WaitGraph
from train_exporter.diagnosis.where import where_stopped
from train_exporter.model.causes import SAME_ERROR, Cause
from train_exporter.model.snapshot import Exit, Rank
from train_exporter.model.wording import capitalised, name_ranks

TERMINATED = (-1, -2, -15, 129, 130, 143)  # by SIGHUP, SIGINT or SIGTERM, directly or as a shell reports it
_ABORTED = -6  # by SIGABRT
# A dying process closes its sockets, and so fails its peers, before its exit shows.
_EXIT_LAG_SECONDS = 1.0
SAME_LOOK_SECONDS = 0.005  # exits that were noted this close together may have happened in either order
# A peer's last collective may still be completing when a rank has already gone.
_PARTING_SECONDS = 3.0


def is_victim(rank: Rank) -> bool:
    """The rank failed only because a collective did."""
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
    # It also aborts a rank whose own kernel has failed or hangs, but that rank's GPU has not reached the op.
    for op in rank.pending:
        if op.group in devices and not op.queued:
            waited, timeout = op.age_seconds - rank.exit.age_seconds, devices[op.group].timeout_seconds
            # Aborting the op releases the GPU, so a rank that timed out may make progress just before it dies.
            if (timeout and waited > timeout) or min(waited, idle_seconds) > _PARTING_SECONDS:
                return True
    return False


def failed_ranks(graph: WaitGraph) -> list[Rank]:
    return [rank for rank in graph.snapshot.ranks if rank.state == "failed" or (rank.live and rank.failure)]


def failure_age(rank: Rank) -> float:
    if rank.failure is not None:
        return rank.failure.age_seconds
    return rank.exit.age_seconds + _EXIT_LAG_SECONDS if rank.exit else 0.0


def _cancelled_before(graph: WaitGraph, age_seconds: float) -> list[Rank]:
    cancelled = (rank for rank in graph.snapshot.ranks if rank.state == "cancelled")
    return [rank for rank in cancelled if rank.exit and rank.exit.age_seconds > age_seconds]


def first_failure(graph: WaitGraph) -> Finding | None:
    failed = failed_ranks(graph)
    own = [rank for rank in failed if not is_victim(rank)]
    first = max(own, key=lambda rank: (_signalled_alone(rank), failure_age(rank)), default=None)
    if first is None or (_cancelled_before(graph, failure_age(first)) and not _signalled_alone(first)):
        return None
    alike = {rank.rank: rank for rank in own if rank is first or _same_error(rank, first)}
    followers = [rank.rank for rank in failed if rank.rank not in alike]
    notes = [f"{capitalised(name_ranks(followers))} failed after {'it' if len(alike) == 1 else 'them'}."]
    finding = Finding("dead", _cause_of_end(first), sorted(alike), notes=notes if followers else ())
    if exits := [rank.exit.age_seconds for rank in alike.values() if rank.exit]:
        finding = replace(finding, lasted_seconds=max(exits))
    elif first.overdue:
        finding = replace(finding, kind="stall", lasted_seconds=first.overdue_seconds)
    elif first.told_to_stop and first.state != "failed":  # Its signal handler has raised, to end a cancelled job.
        return Finding("healthy", "none")
    else:
        finding = replace(finding, provisional=True)
    if first.failure is None or len(alike) == 1:
        return finding
    if len(alike) < graph.snapshot.world_size:
        return replace(finding, raised_by=finding.culprits)
    claim = f"all {len(alike)} ranks raised the same {first.failure.type}"
    return replace(finding, raised_by=finding.culprits, culprits=(), claim=claim, advice=SAME_ERROR)


def _signalled_alone(rank: Rank) -> bool:
    return rank.exit is not None and rank.exit.signalled_alone


def _same_error(one: Rank, other: Rank) -> bool:
    """Messages are not compared, since they differ in numbers such as sizes, and not every caller may see them."""
    if one.failure is None or other.failure is None or one.gpu_failed or other.gpu_failed or _signalled_alone(other):
        return False
    line = where_stopped(one)
    return one.failure.type == other.failure.type and line is not None and line == where_stopped(other)


def _cause_of_end(rank: Rank) -> Cause:
    if rank.exit is None:
        return "exited_early"
    if rank.gpu_failed:
        return "gpu"
    left = rank.failure is not None or rank.returned or (rank.exit.status or 0) > 0
    return "exited_early" if left and not rank.exit.signalled_alone else "dead"


def missed_rank(graph: WaitGraph) -> Finding | None:
    """Finds ranks that ended without an error, or were terminated alone, while their peers still need them."""
    gone: dict[int, float] = {}  # by rank, how long it has been missed
    alive: dict[int, float] = {}  # the same, for ranks that have left training but not exited
    for point in graph.points:
        # On NCCL a victim may run ahead to the end of its script, having launched all that its peers need.
        left = [graph.ranks[number] for number in point.awaited if not graph.ranks[number].live]
        absent = [rank for rank in map(graph.ranks.__getitem__, point.absent) if rank.live and not rank.frozen]
        # A rank must destroy one default group before it can make the next, so there that is no sign of leaving.
        between_groups = point.wait.op == "init_process_group"
        left += [rank for rank in absent if rank.returned or (rank.left_group and not between_groups)]
        if not left or not point.wait.certain:
            continue
        overdue = max(graph.ranks[number].overdue_seconds for number in point.ranks)
        for rank in left:
            waited = min(point.wait.age_seconds, rank.exit.age_seconds if rank.exit else 0.0)
            if is_victim(rank):
                continue
            if rank.state == "finished" and waited > _PARTING_SECONDS:
                gone[rank.rank] = waited
            elif overdue > 0:
                (alive if rank.live else gone)[rank.rank] = overdue
    found = gone or alive
    if not found:
        return None
    terminated = all(graph.ranks[number].state in ("cancelled", "failed") for number in found)
    cause: Cause = "dead" if terminated else "exited_early"
    return Finding("dead" if gone else "stall", cause, sorted(found), max(found.values()))


def _left_too_soon(graph: WaitGraph, rank: Rank) -> bool:
    if not (rank.returned or rank.left_group or rank.state == "finished") or rank.failure is not None:
        return False
    devices = [group for group in rank.groups if group.runs_ahead]
    return not devices or any(group.entered < graph.positions.furthest[group.name, group.members] for group in devices)


def victims_only(graph: WaitGraph) -> Finding | None:
    """Explains a job in which ranks have died of a failed collective, and no rank of an error of its own."""
    victims = [rank for rank in failed_ranks(graph) if is_victim(rank)]
    exits = [rank.exit for rank in victims if rank.exit is not None]
    if not exits and not any(rank.state == "failed" and not rank.overdue for rank in victims):
        return None
    finding = _blame_for(graph, victims, exits)
    return finding and replace(finding, provisional=not exits)


def _blame_for(graph: WaitGraph, victims: Sequence[Rank], exits: Sequence[Exit]) -> Finding | None:
    first_age, lasted = max(map(failure_age, victims)), max((each.age_seconds for each in exits), default=0.0)
    note = f"{capitalised(name_ranks([rank.rank for rank in victims]))} then failed in a collective."
    # Ranks that were terminated after a victim's exit only show the launcher's answer to that exit. On a part of a
    # job, though, the victim may have lost a node that was cancelled a moment sooner.
    since = max(first_age - _EXIT_LAG_SECONDS, lasted - SAME_LOOK_SECONDS if graph.snapshot.complete else -math.inf)
    if cancelled := _cancelled_before(graph, since):
        if exits and len(cancelled) == 1 and graph.snapshot.complete and all(each.status == 1 for each in exits):
            return Finding("dead", "dead", [cancelled[0].rank], lasted, notes=[note])
        if len(cancelled) > 1 or all(each.status in (*TERMINATED, None) for each in exits):
            return None
    if left := [rank for rank in graph.snapshot.ranks if _left_too_soon(graph, rank)]:
        cause: Cause = "frozen" if all(rank.frozen for rank in left) else "exited_early"
        return Finding("dead", cause, [rank.rank for rank in left], lasted, notes=[note])
    claim = f"{name_ranks([rank.rank for rank in victims])} failed in a collective, and no rank failed before that"
    return Finding("dead", "unknown", (), lasted, claim, conclusive=graph.snapshot.complete)
