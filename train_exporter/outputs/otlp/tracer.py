"""Follows the events of a node's ranks through one attempt, and gives the spans of the steps that are kept."""

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from train_exporter.model.events import ReadEvents
from train_exporter.model.snapshot import Rank
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.otlp import stalls
from train_exporter.outputs.otlp.ids import Run
from train_exporter.outputs.otlp.sampling import MOST_CHILDREN, Sampler
from train_exporter.outputs.otlp.spans import Attributes, Names, Span, Trace
from train_exporter.outputs.otlp.steps import Step, StepCutter

_PATIENCE_SECONDS, _MOST_WAITING_STEPS = 10.0, 256  # how long a step waits for the node's other ranks to finish it
_DEVICE_LAG_STEPS = 3  # a rank reads a step's times from its GPU within this many steps
_GPU_READING_SECONDS = 5.0  # a reading of the throttle reasons is taken to hold for this long


class _Followed:
    def __init__(self, reader: ReadEvents) -> None:
        self.reader, self.latest = reader, reader(sys.maxsize)  # `read` takes the events, from the first one
        self.names = Names(self.latest.phase_names, self.latest.groups)
        self.cutter = StepCutter(self.latest.started_at)
        self.throttles: deque[tuple[float, float, tuple[str, ...]]] = deque(maxlen=256)  # from, until, reasons

    def read(self) -> int:
        """Returns how many events the rank had added."""
        before = self.cutter.serial
        self.latest = self.reader(before)
        # A destroyed group is no longer reported, but events that wait to be traced may still refer to it.
        self.names = Names(self.latest.phase_names, {**self.names.groups, **self.latest.groups})
        self.cutter.take(self.latest.events, self.latest.on_device)
        return self.cutter.serial - before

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


class Tracer:
    def __init__(self, run: Run, ratio: float | None) -> None:
        self.run, self._ratio, self._sampler = run, ratio, Sampler(run, ratio)
        self._stalls = 0, 0  # the step that stalled last, and how often it has
        self._ranks: dict[int, _Followed] = {}
        self._kept: dict[int, str] = {}  # why each recent step was sampled, for ranks that finish it late

    def follows_any(self, readers: Mapping[int, ReadEvents]) -> bool:
        return any(followed.reader in readers.values() for followed in self._ranks.values())

    def follow(self, run: Run, readers: Mapping[int, ReadEvents], ranks: Sequence[Rank], at: float) -> None:
        if run != self.run:  # a rank may learn the world's size only when it joins a group
            self.run, self._sampler = run, Sampler(run, self._ratio)
        known = {followed.reader: followed for followed in self._ranks.values()}
        self._ranks = {number: known.get(reader) or _Followed(reader) for number, reader in readers.items()}
        for rank in ranks:
            if rank.rank in self._ranks and rank.gpu and rank.gpu.throttle_reasons is not None:
                self._ranks[rank.rank].note_gpu(rank.gpu.throttle_reasons, at - rank.gpu.sample_age_seconds)

    def read(self) -> int:
        """Takes in the ranks' new events, and returns the most that one rank had."""
        return max((followed.read() for followed in self._ranks.values()), default=0)

    def finished(self, now: float, everything: bool = False) -> list[Span]:
        """The spans of the sampled steps that all live ranks have finished, or that have waited long enough."""
        cutters = {rank: followed.cutter for rank, followed in self._ranks.items()}
        live = [followed.cutter for followed in self._ranks.values() if followed.latest.live]
        first_open = min((cutter.first_incomplete(now) for cutter in live), default=None)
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
                cutters[rank].release(number)
            if reason := self._kept.get(number) or self._sampler.reason(steps):
                self._kept[number] = reason
                if len(self._kept) > _MOST_WAITING_STEPS:
                    del self._kept[next(iter(self._kept))]
                spans += self._trace("step" if number else "startup", number, steps, reason)
        return spans

    def tail(self) -> list[Span]:
        """The spans of what ranks did after their last step, such as saving the model."""
        opened = {rank: followed.cutter.open for rank, followed in self._ranks.items() if followed.cutter.open.events}
        steps = {rank: replace(step, end=max(event.end for event in step.events)) for rank, step in opened.items()}
        reason = self._sampler.reason({0: Step(0, 0.0, 0.0)})  # they are sampled as the start-up is
        if not steps or not reason:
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
            trace.add_rank(rank, steps[rank], followed.names, most, followed.about(steps[rank]))
        return trace.spans

    def stalled(self, ranks: Sequence[Rank], verdict: Verdict, at: float) -> list[Span]:
        """A stalled step may yet finish, and no span can be sent twice. So a stall gets its own, linked trace."""
        present = {rank.rank: (rank, self._ranks[rank.rank]) for rank in ranks if rank.rank in self._ranks}
        if not present:
            return []
        number = min(followed.cutter.open.number for _, followed in present.values())
        self._stalls = number, self._stalls[1] + 1 if self._stalls[0] == number else 1
        about = stalls.of_verdict(verdict)
        # Without a conclusive verdict it is no error: the ranks may be waiting for a checkpoint on another node.
        error = str(about["verdict"]) if verdict.conclusive else None
        trace = Trace(self.run, number, f"stall {self._stalls[1]}", error, link=self.run.trace_id(number))
        start = min(min(followed.cutter.open.start for _, followed in present.values()), at)
        if 0 in present:
            trace.add_root("stalled step", start, at, about)
        for rank, followed in present.values():
            to_blame = verdict.conclusive and rank.rank in verdict.culprits[: stalls.MOST_CULPRITS]
            if to_blame or self._sampler.includes(rank.rank, number):
                names, step = followed.names, followed.cutter.open
                unfinished = stalls.open_events(rank, names, followed.latest.phase_since, at)
                step = replace(step, start=min(step.start, at), end=at, events=[*step.events, *unfinished])
                more = about | followed.about(step) | (stalls.of_culprit(rank, verdict) if to_blame else {})
                trace.add_rank(rank.rank, step, names, MOST_CHILDREN, more)
        return trace.spans
