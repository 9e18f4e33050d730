"""What a trace says of a step that has stalled: the verdict, each rank's open ops, and the culprit's stack."""

from collections.abc import Iterator, Sequence

from train_exporter.diagnosis.where import awaited_worker, main_thread, training_thread
from train_exporter.model.events import Event
from train_exporter.model.snapshot import Frame, Rank
from train_exporter.model.verdict import Verdict
from train_exporter.model.vocabulary import EVENT_PHASE, OPS
from train_exporter.model.wording import place
from train_exporter.outputs.otlp.spans import Attributes, Names
from train_exporter.system.terminal import printable

_MOST_FRAMES, _MOST_OPS, MOST_CULPRITS = 64, 8, 8


def of_verdict(verdict: Verdict) -> Attributes:
    attributes: Attributes = {"unfinished": True, "kind": verdict.kind, "verdict": printable(verdict.summary)}
    if verdict.conclusive:
        attributes |= {"cause": verdict.cause, "culprits": ",".join(map(str, verdict.culprits[:MOST_CULPRITS]))}
    return attributes


def of_culprit(rank: Rank, verdict: Verdict) -> Attributes:
    attributes: Attributes = {"culprit": True}
    if where := next((suspect.where for suspect in verdict.suspects if suspect.rank == rank.rank), None):
        attributes["where"] = printable(place(where))
    if stack := _stack(rank):
        attributes["code.stacktrace"] = stack
    return attributes


def _stack(rank: Rank) -> str:
    if rank.failure is not None:
        return _traceback(f"Raised {rank.failure.type}", rank.failure.frames)
    threads = {"Training thread": training_thread(rank)}
    if awaited := awaited_worker(rank):
        threads[f"Loader worker {awaited[0]}"] = main_thread(awaited[1])
    return "\n".join(_traceback(title, thread.frames) for title, thread in threads.items() if thread and thread.frames)


def _traceback(title: str, frames: Sequence[Frame]) -> str:
    lines = (f'  File "{frame.file}", line {frame.line}, in {frame.function}' for frame in frames[:_MOST_FRAMES][::-1])
    return "\n".join(map(printable, (f"{title} (most recent call last):", *lines)))


def open_events(rank: Rank, names: Names, phase_since: float, now: float) -> Iterator[Event]:
    """What the rank is in the middle of, as events with no serial."""
    if rank.phase in names.phases and rank.phase not in ("startup", "compute", "peers"):
        yield Event(0, EVENT_PHASE + names.phases.index(rank.phase), phase_since, now, rank.steps, 0, 0, 0)
    slots = {group.name: slot for slot, group in names.groups.items()}
    for op in rank.pending[:_MOST_OPS]:
        began = now - op.age_seconds
        yield Event(0, OPS.index(op.op), began, now, rank.steps, slots.get(op.group, -1), op.position, op.bytes)
