"""Follows the rings of a node's ranks through one attempt, and gives the spans of the steps that are kept."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from train_exporter.board import layout
from train_exporter.model.snapshot import Rank
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.otlp import stalls
from train_exporter.outputs.otlp.ids import Run
from train_exporter.outputs.otlp.sampling import MOST_CHILDREN, Sampler
from train_exporter.outputs.otlp.spans import Attributes, Names, Span, Trace
from train_exporter.outputs.otlp.steps import Step, StepCutter

if TYPE_CHECKING:
    from train_exporter.watcher.job.member import Member

_PATIENCE_SECONDS, _MOST_WAITING_STEPS = 10.0, 256  # for the node's other ranks to finish a step
_END_LAG_SECONDS = 1.5  # within which a rank has seen that an op on its GPU has ended
_DEVICE_LAG_STEPS = 3  # within which a rank has read a step's times on its GPU
_GPU_READING_SECONDS = 5.0  # for which one is taken to hold


class _Followed:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.cutter = StepCutter(member.board.slots[layout.STARTED_AT])
        self.throttles: deque[tuple[float, float, tuple[str, ...]]] = deque(maxlen=256)  # from, until, reasons
        self._groups = member.groups()

    def names(self) -> Names:
        self._groups |= self.member.groups()  # a group's slot is cleared when it is destroyed
        return Names(self.member.phase_names(), self._groups)

    def note_gpu(self, reasons: tuple[str, ...], at: float) -> None:
        since = at
        if self.throttles and at <= self.throttles[-1][1]:
            earlier, _, known = self.throttles.pop()
            if known == reasons:
                since = earlier
            else:
                self.throttles.append((earlier, at, known))
        self.throttles.append((since, at + _GPU_READING_SECONDS, reasons))

    def about(self, step: Step) -> Attributes:
        during = [reasons for since, until, reasons in self.throttles if since <= step.end and until > step.start]
        return {"gpu_throttle_reasons": sorted({name for names in during for name in names})} if during else {}


def _first_incomplete(cutter: StepCutter, now: float) -> int:
    """On a GPU, a step's times are read a step or more later, and the ends of its ops are seen up to a second late."""
    steps = cutter.finished.values() if cutter.on_device else ()
    late = (step.number for step in steps if step.number >= cutter.timed_until or now - step.end < _END_LAG_SECONDS)
    return min(late, default=cutter.open.number)


class Tracer:
    def __init__(self, run: Run, ratio: float | None) -> None:
        self.run, self._ratio, self._sampler = run, ratio, Sampler(run, ratio)
        self._stalls = 0, 0  # the step that stalled last, and how often it has
        self._ranks: dict[int, _Followed] = {}
        self._kept: dict[int, str] = {}  # recent steps, for ranks that finish them late

    def follows_any(self, members: Mapping[int, Member]) -> bool:
        return any(followed.member in members.values() for followed in self._ranks.values())

    def follow(self, run: Run, members: Mapping[int, Member], ranks: Sequence[Rank], at: float) -> None:
        if run != self.run:  # a rank may learn the world's size only when it joins a group
            self.run, self._sampler = run, Sampler(run, self._ratio)
        known = {followed.member: followed for followed in self._ranks.values()}
        self._ranks = {number: known.get(member) or _Followed(member) for number, member in members.items()}
        for rank in ranks:
            if followed := self._ranks.get(rank.rank):
                followed.names()
                if rank.gpu and rank.gpu.throttle_reasons is not None:
                    followed.note_gpu(rank.gpu.throttle_reasons, at - rank.gpu.sample_age_seconds)

    def read(self) -> int:
        """Returns the most events that one rank had added."""
        most = 0
        for followed in self._ranks.values():
            before = followed.cutter.serial
            followed.cutter.on_device = bool(followed.member.board.slots[layout.LAST_MARK])
            followed.cutter.take(followed.member.board.events(before))
            most = max(most, followed.cutter.serial - before)
        return most

    def finished(self, now: float, everything: bool = False) -> list[Span]:
        cutters = {rank: followed.cutter for rank, followed in self._ranks.items()}
        live = [followed.cutter for followed in self._ranks.values() if followed.member.ended_at is None]
        first_open = min((_first_incomplete(cutter, now) for cutter in live), default=None)
        numbers = sorted({number for cutter in cutters.values() for number in cutter.finished})
        spans = []
        for index, number in enumerate(numbers):
            steps = {rank: cutter.finished[number] for rank, cutter in cutters.items() if number in cutter.finished}
            awaited = first_open is not None and max(number, 1) >= first_open and not everything
            recent = len(numbers) - index <= _MOST_WAITING_STEPS
            on_device = any(cutters[rank].on_device for rank in steps)
            lag = _DEVICE_LAG_STEPS * max(step.seconds for step in steps.values()) if on_device and number else 0.0
            if awaited and recent and now - min(step.end for step in steps.values()) < _PATIENCE_SECONDS + lag:
                break
            for rank in steps:
                del cutters[rank].finished[number]
            if reason := self._kept.get(number) or self._sampler.reason(steps):
                self._kept[number] = reason
                if len(self._kept) > _MOST_WAITING_STEPS:
                    del self._kept[next(iter(self._kept))]
                spans += self._trace("step" if number else "startup", number, steps, reason)
        return spans

    def tail(self) -> list[Span]:
        """What ranks did after their last step, such as saving the model."""
        opened = {rank: followed.cutter.open for rank, followed in self._ranks.items() if followed.cutter.open.events}
        steps = {rank: replace(step, end=max(event.end for event in step.events)) for rank, step in opened.items()}
        if not steps or not (reason := self._sampler.reason({0: Step(0, 0.0, 0.0)})):
            return []
        if 0 in self._ranks and 0 not in steps:
            steps[0] = self._ranks[0].cutter.open
        return self._trace("finishing", steps[min(steps)].number, steps, "last" if reason == "first" else reason)

    def _trace(self, name: str, number: int, steps: Mapping[int, Step], reason: str) -> list[Span]:
        trace = Trace(self.run, number, "finishing" if name == "finishing" else "")
        start, end = min(step.start for step in steps.values()), max(step.end for step in steps.values())
        if 0 in steps:
            trace.add_root(name, start, end, {"sampled": reason, "world_size": self.run.world_size})
        most = self._sampler.most_children(end)
        for rank in self._sampler.ranks(steps):
            followed = self._ranks[rank]
            trace.add_rank(rank, steps[rank], followed.names(), most, followed.about(steps[rank]))
        return trace.spans

    def stalled(self, ranks: Sequence[Rank], verdict: Verdict, at: float) -> list[Span]:
        """The step may yet finish, and a span cannot be sent twice: so this trace is its own, linked to the step's."""
        present = {rank.rank: (rank, self._ranks[rank.rank]) for rank in ranks if rank.rank in self._ranks}
        if not present:
            return []
        number = min(followed.cutter.open.number for _, followed in present.values())
        self._stalls = number, self._stalls[1] + 1 if self._stalls[0] == number else 1
        trace, about = Trace(self.run, number, f"stall {self._stalls[1]}"), stalls.of_verdict(verdict)
        # Ranks that wait for another node may be waiting for a healthy checkpoint there.
        error = str(about["verdict"]) if verdict.conclusive else None
        start = min(min(followed.cutter.open.start for _, followed in present.values()), at)
        if 0 in present:
            trace.add_root("stalled step", start, at, about, error, self.run.trace_id(number))
        for rank, followed in present.values():
            to_blame = rank.rank in stalls.culprits(verdict)
            if to_blame or self._sampler.includes(rank.rank, number):
                names, step = followed.names(), followed.cutter.open
                unfinished = stalls.open_events(rank, names, followed.member.board.slots[layout.PHASE_SINCE], at)
                step = replace(step, start=min(step.start, at), end=at, events=[*step.events, *unfinished])
                more = about | followed.about(step) | (stalls.of_culprit(rank, verdict) if to_blame else {})
                trace.add_rank(rank.rank, step, names, MOST_CHILDREN, more, error)
        return trace.spans
