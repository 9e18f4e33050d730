"""The rule that evidence only grows: which of two looks at one incident is saved, and what it takes from the other.

While the job is whole, a newer verdict replaces the saved one unless it says less. Once the job has begun to end, the
ranks' errors and deaths mostly follow from the incident, so a newer verdict may only add to the saved one. Whichever
verdict is kept, no stack that was taken is dropped.
"""

from dataclasses import replace

from train_exporter.model.incident import Incident
from train_exporter.model.snapshot import Process, Rank, Snapshot
from train_exporter.model.verdict import Verdict

# A process that dies closes its sockets at once, but its exit shows only when it has freed its memory and its GPU.
_EXIT_LAG_SECONDS = 5.0


def best_known(known: Incident, new: Incident) -> Incident:
    """The incident `known`, with whatever the look `new` adds to it."""
    if _replaces(known, new):
        return with_evidence(replace(known, verdict=new.verdict, snapshot=new.snapshot), known.snapshot)
    return with_evidence(known, new.snapshot)


def with_evidence(incident: Incident, other: Snapshot) -> Incident:
    """The incident, with the stacks and exceptions that its own snapshot lacks and `other` has."""
    ranks = tuple(_filled(rank, theirs) for theirs, rank in rank_pairs(other, incident.snapshot))
    return replace(incident, snapshot=replace(incident.snapshot, ranks=ranks))


def is_ending(known: Incident, new: Incident) -> bool:
    """Whether the job has begun to end by the time of `new`, so that it no longer shows what `known` saw."""
    if "dead" in (known.verdict.kind, new.verdict.kind):
        return True
    pairs = rank_pairs(known.snapshot, new.snapshot)
    return not trains_on(known, new) and any(_is_touched(*pair) for pair in pairs)


def trains_on(known: Incident, new: Incident) -> bool:
    return all(rank.steps > earlier.steps for earlier, rank in rank_pairs(known.snapshot, new.snapshot))


def rank_pairs(other: Snapshot, snapshot: Snapshot) -> list[tuple[Rank, Rank]]:
    """Each rank of `snapshot`, after its record in `other`, which is blank if `other` lacks the rank."""
    theirs = {rank.rank: rank for rank in other.ranks}
    return [(theirs.get(rank.rank) or Rank(rank.rank), rank) for rank in snapshot.ranks]


def _replaces(known: Incident, new: Incident) -> bool:
    was, now = known.verdict, new.verdict
    if not now.is_incident or now.provisional:
        return False
    if not is_ending(known, new):
        return _knowledge(now) >= _knowledge(was) and _culprits_stacks(known, was) <= _culprits_stacks(new, was)
    if not _agrees(was, now) or _blames_the_teardown(known, new):
        return False
    if was.kind == "dead" and now.gist == was.gist and any(rank.live for rank in new.snapshot.ranks):
        return True  # The survivors of a death may wait for long, and their state is worth keeping up to date.
    return (_knowledge(now), len(_involved(now))) > (_knowledge(was), len(_involved(was)))


def _knowledge(verdict: Verdict) -> tuple[bool, ...]:
    has_line = any(suspect.where for suspect in verdict.suspects) or bool(verdict.raised_by)
    return verdict.conclusive, verdict.cause != "unknown", bool(_involved(verdict)), has_line


def _involved(verdict: Verdict) -> set[int]:
    return {*verdict.culprits, *verdict.raised_by}


def _culprits_stacks(look: Incident, verdict: Verdict) -> set[int]:
    """The pids of the culprits and their workers whose stacks this look has. A worker's line is lost with its stack."""
    culprits = set(verdict.culprits)
    return {pid for rank in look.snapshot.ranks if rank.rank in culprits for pid in rank.pids_with_stacks}


def _agrees(was: Verdict, now: Verdict) -> bool:
    """Whether `now` contradicts nothing that `was` concluded."""
    if not was.conclusive:
        return now.is_stoppage
    if was.kind != "dead":  # No death explains a stall that came before it.
        return now.gist == was.gist
    return now.is_stoppage and was.cause in ("unknown", now.cause) and _involved(was) <= _involved(now)


def _blames_the_teardown(known: Incident, new: Incident) -> bool:
    """Whether `new` says of a rank what only came about later, such as a launcher's kill or a signal handler's line."""
    first_exit_age = max((rank.exit.age_seconds for rank in new.snapshot.ranks if rank.exit), default=0.0)
    blamed_before, blamed = _involved(known.verdict), _involved(new.verdict)
    for earlier, rank in rank_pairs(known.snapshot, new.snapshot):
        if rank.rank not in blamed or not _is_touched(earlier, rank):
            continue
        if rank.rank in blamed_before:
            if known.verdict.kind != "dead":
                return True
        elif rank.failure is None and (rank.exit is None or rank.exit.age_seconds < first_exit_age - _EXIT_LAG_SECONDS):
            return True
    return False


def _is_touched(earlier: Rank, rank: Rank) -> bool:
    def signs(each: Rank) -> tuple[bool, ...]:
        lost = each.state in ("failed", "cancelled")
        return each.told_to_stop, each.failure is not None, lost, lost and not each.live

    return any(now and not before for before, now in zip(signs(earlier), signs(rank), strict=True))


def _filled(rank: Rank, other: Rank) -> Rank:
    theirs = {process.pid: process for process in (other.process, *other.workers) if process}

    def filled(process: Process) -> Process:
        source = theirs.get(process.pid)
        if source is None or process.has_stacks or not source.has_stacks:
            return process
        return replace(process, threads=source.threads, stacks_missing=source.stacks_missing)

    # An error of the rank's own, such as a read that timed out at last, says what it had been waiting for.
    own_error = other.failure if other.failure and not (other.failure.from_peer or other.told_to_stop) else None
    workers = tuple(map(filled, rank.workers)) or other.workers
    process = rank.process and filled(rank.process)
    return replace(rank, process=process, workers=workers, failure=rank.failure or own_error)
