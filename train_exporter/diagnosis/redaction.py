"""What may a caller see who is not the job's user? The cause and its lines, but no stack, path or exception text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from train_exporter.diagnosis.running_out import SAVED_TO
from train_exporter.diagnosis.story import BLOCKED_ON, RAISED, quoted_line
from train_exporter.diagnosis.where import child_own_frames, main_thread, nameable_frames, worker_own_frames
from train_exporter.model.snapshot import Failure, Frame, Hotspot, Process, Rank, Snapshot
from train_exporter.model.verdict import Verdict


def redacted(snapshot: Snapshot) -> Snapshot:
    """The snapshot without exception text, paths and addresses, and with no frames but those that a verdict names."""
    nodes = (replace(node, disks=tuple(replace(disk, folder="") for disk in node.disks)) for node in snapshot.nodes)
    return replace(snapshot, ranks=tuple(_redacted_rank(rank) for rank in snapshot.ranks), nodes=tuple(nodes))


def redacted_verdict(verdict: Verdict, snapshot: Snapshot) -> Verdict:
    """The same conclusion without those. `snapshot` is the one before redaction."""
    quotes = tuple(filter(None, {quoted_line(rank.failure) for rank in snapshot.ranks if rank.failure}))
    details = []
    # A verdict can outlive the evidence that it quotes, so such lines are known by their form.
    for line in verdict.details:
        if line.startswith(RAISED):  # "Raised in PLACE: TYPE: TEXT"
            details.append(": ".join(line.split(": ")[:2]))
        elif not (line.startswith((BLOCKED_ON, SAVED_TO)) or line.endswith(quotes)):
            details.append(line)
    return replace(verdict, details=tuple(details))


def _redacted_rank(rank: Rank) -> Rank:
    return replace(
        rank,
        pending=tuple(replace(op, frames=nameable_frames(op.frames)) for op in rank.pending),
        backward_frames=nameable_frames(rank.backward_frames),
        recompiled=rank.recompiled and next(iter(nameable_frames([rank.recompiled])), None),
        failure=_without_text(rank.failure),
        handling=_without_text(rank.handling),
        process=rank.process and _reduced(rank.process, list, rank.training_thread),
        workers=tuple(_reduced(each, worker_own_frames) for each in rank.workers),
        children=tuple(_reduced(each, child_own_frames) for each in rank.children),
        ended_children=tuple(replace(each, failure=_without_text(each.failure)) for each in rank.ended_children),
    )


def _without_text(failure: Failure | None) -> Failure | None:
    return failure and replace(failure, message="", frames=nameable_frames(failure.frames))


def _reduced(process: Process, own: Callable[[Sequence[Frame]], list[Frame]], native_id: int | None = None) -> Process:
    thread = main_thread(process, native_id)
    return replace(
        process,
        threads=(replace(thread, name="", target=None, frames=nameable_frames(own(thread.frames))),) if thread else (),
        profile=tuple(Hotspot(nameable_frames(own(spot.frames)), spot.share) for spot in process.profile),
    )
