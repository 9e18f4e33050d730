"""What may a caller see who is not the job's user? The cause and the culprit's line, but no stack or exception text."""

from dataclasses import replace

from train_exporter.diagnosis.explain import RAISED, quoted_line
from train_exporter.diagnosis.where import main_thread, training_thread, user_frame, worker_frame, worker_own_frames
from train_exporter.model.snapshot import Frame, Hotspot, Process, Rank, Snapshot, Thread
from train_exporter.model.verdict import Verdict


def redacted(snapshot: Snapshot) -> Snapshot:
    """The snapshot without exception text, and with no frames but those that a verdict could name."""
    return replace(snapshot, ranks=tuple(_redacted_rank(rank) for rank in snapshot.ranks))


def redacted_verdict(verdict: Verdict, snapshot: Snapshot) -> Verdict:
    """The same conclusion without the message of any exception. `snapshot` is the one before redaction."""
    quotes = tuple(filter(None, {quoted_line(rank.failure) for rank in snapshot.ranks if rank.failure}))
    details = []
    for line in verdict.details:
        # A verdict can outlive the exception that it quotes, so this line is known by its form: "Raised: TYPE: TEXT".
        if line.startswith(RAISED):
            details.append(": ".join(line.split(": ")[:2]))
        elif not line.endswith(quotes):
            details.append(line)
    return replace(verdict, details=tuple(details))


def _redacted_rank(rank: Rank) -> Rank:
    thread = training_thread(rank)
    line = user_frame(thread.frames) if thread else None
    return replace(
        rank,
        pending=tuple(replace(op, frames=_only(user_frame(op.frames))) for op in rank.pending),
        failure=rank.failure and replace(rank.failure, message="", frames=_only(user_frame(rank.failure.frames))),
        process=rank.process and _reduced(rank.process, thread, line, in_worker=False),
        workers=tuple(_reduced(each, main_thread(each), _worker_line(each), in_worker=True) for each in rank.workers),
    )


def _reduced(process: Process, thread: Thread | None, frame: Frame | None, in_worker: bool) -> Process:
    stacks = ((worker_own_frames(spot.frames) if in_worker else spot.frames, spot.share) for spot in process.profile)
    return replace(
        process,
        threads=(replace(thread, name="", frames=_only(frame)),) if thread else (),
        profile=tuple(Hotspot(_only(user_frame(frames)), share) for frames, share in stacks),
    )


def _only(frame: Frame | None) -> tuple[Frame, ...]:
    return (frame,) if frame else ()


def _worker_line(worker: Process) -> Frame | None:
    """A library's frame is kept and marked as one, or a worker that is stuck in a library would seem to be idle."""
    frame = worker_frame(worker, libraries=True)
    return worker_frame(worker) or (frame and replace(frame, file=f".../site-packages/{frame.file}"))
