"""Learns a rank's usual pace, and notices when its steps have become slower than that.

Steps are gathered into stretches of a few seconds. The usual pace is that of a fast stretch of the past, but not the
luckiest. A slowdown is several slow stretches in a row, so no single pause makes one.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean, median, median_low

from train_exporter.model.events import StepEnd
from train_exporter.model.snapshot import Pace, Rank, Slowdown
from train_exporter.model.vocabulary import names_an_evaluation

SLOWDOWN_RATIO = 1.5
_STRETCH_LIMITS, _SLOW_LIMITS = 0.5, 3.0  # the least length of a stretch and of a slowdown, in stall limits
_LEAST_STEPS, _MOST_STEPS = 5, 512  # of a stretch
_LEAST_STRETCHES = 3  # of a usual pace, and of a slowdown
_MOST_STRETCHES = 128
_NOISE_DEVIATIONS = 3
_BUSY_SHARE = 0.03  # the machine has become busy if a rank spends this much more of its time queueing for a core
_CORE_SPEED_SPREAD = 0.5  # the same work takes this much longer on a core whose sibling and caches are in use

Step = tuple[StepEnd, StepEnd]  # the end of the step before, and its own


class PaceTracker:
    def __init__(self) -> None:
        self._stage = 0.0
        self._began: tuple[float, Rank, float] | None = None  # the stretch's start: time, rank, and workers' queueing
        self._last: StepEnd | None = None
        self._steps: list[Step] = []
        self._steps_before: list[Step] = []  # those of the last stretch
        self._past = _Past()
        self._slow: Slowdown | None = None  # it is shown only once it has lasted
        self._slow_since, self._slow_stretches, self._lasting = 0.0, 0, False

    @property
    def next_step(self) -> int:
        """The first step whose end `add` needs."""
        return int(self._last.step) + 1 if self._last else 1

    def slowdown(self, now: float) -> Slowdown | None:
        return replace(self._slow, age_seconds=now - self._slow_since) if self._slow and self._lasting else None

    def add(
        self, now: float, rank: Rank, ends: Sequence[StepEnd], stage: float, worker_queue_seconds: float, limit: float
    ) -> None:
        """`ends` are new, and may have gaps. A new `stage` of training has a pace of its own."""
        if stage != self._stage or rank.steps < self.next_step - 1:
            self._stage, self._past, self._slow, self._began, self._last = stage, _Past(), None, None, None
        if not ends:
            return
        pairs = pairwise([self._last, *ends] if self._last else ends)
        self._last = ends[-1]
        if self._began is None:
            self._began, self._steps, self._steps_before = (now, rank, worker_queue_seconds), [], []
            return
        self._steps += (pair for pair in pairs if pair[1].step == pair[0].step + 1 and pair[1].at > pair[0].at)
        del self._steps[:-_MOST_STEPS]
        began_at, before, queued_before = self._began
        if now - began_at >= _STRETCH_LIMITS * limit and len(self._steps) >= _LEAST_STEPS:
            pace = _pace_of(self._steps, before, rank, now - began_at, worker_queue_seconds - queued_before)
            self._judge(pace, now - _SLOW_LIMITS * limit, on_gpu=rank.device is not None)
            self._began, self._steps, self._steps_before = (now, rank, worker_queue_seconds), [], self._steps

    def _judge(self, pace: Pace, lasting_before: float, on_gpu: bool) -> None:
        usual = self._past.usual
        least_ratio = SLOWDOWN_RATIO + self._past.noise_ratio
        if self._slow and self._lasting:  # a slowdown near the threshold would otherwise end and begin all the time
            least_ratio = (1 + least_ratio) / 2
        if usual is None or _least_ratio(usual, pace, on_gpu) < least_ratio:
            self._slow = None
            self._past.add(pace)
            return
        if self._slow is None:
            onset = _onset([*self._steps_before, *self._steps], (1 + SLOWDOWN_RATIO) / 2 * usual.seconds)
            self._slow, self._slow_since = Slowdown(usual, pace, since_step=int(onset.step)), onset.at
            self._slow_stretches, self._lasting = 0, False
        self._slow = replace(self._slow, recent=pace, ratio=pace.seconds / usual.seconds / _more_work(usual, pace))
        self._slow_stretches += 1
        self._lasting |= self._slow_stretches >= _LEAST_STRETCHES and self._slow_since <= lasting_before


class _Past:
    """An even sample of the stretches that were not slow."""

    def __init__(self) -> None:
        self._kept: list[Pace] = []
        self._count, self._stride = 0, 1
        self.usual: Pace | None = None
        self.noise_ratio = 0.0  # how far chance may take a stretch from the usual one

    def add(self, pace: Pace) -> None:
        self._count += 1
        if self._count % self._stride:
            return
        self._kept.append(pace)
        if len(self._kept) > _MOST_STRETCHES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        if len(self._kept) >= _LEAST_STRETCHES:
            self.usual = sorted(self._kept, key=_cost)[max(len(self._kept) // 4, _LEAST_STRETCHES - 1)]
            jumps = (abs(later - earlier) for earlier, later in pairwise(map(_cost, self._kept)))
            self.noise_ratio = _NOISE_DEVIATIONS * median_low(jumps) / _cost(self.usual)


def _onset(steps: Sequence[Step], dividing_seconds: float) -> StepEnd:
    """The end of the last fast step: the point that best divides the steps into shorter ones and longer ones."""
    ahead = list(accumulate((dividing_seconds - (end.at - start.at) for start, end in steps[:-1]), initial=0.0))
    return steps[ahead.index(max(ahead))][0]


def _cost(pace: Pace) -> float:
    return pace.seconds / (pace.tokens or pace.samples or pace.passes or 1.0)


def _more_work(usual: Pace, pace: Pace) -> float:
    """How many times as much a step does, by whichever measure has grown most. A smaller step excuses nothing."""
    pairs = (usual.passes, pace.passes), (usual.samples, pace.samples), (usual.tokens, pace.tokens)
    return max([1.0, *(now / before for before, now in pairs if before)])


def _least_ratio(usual: Pace, pace: Pace, on_gpu: bool) -> float:
    """How many times as slow the steps are, with all doubt in their favour."""
    excused = _lost_to_a_busy_machine(usual, pace)
    if not on_gpu:
        excused += _CORE_SPEED_SPREAD * min(usual.cpu_seconds, max(pace.cpu_seconds - usual.cpu_seconds, 0.0))
    ratio = (pace.seconds - excused) / usual.seconds
    # A CPU that runs ahead of its GPU waits in only a few steps. If those usually hold the time, they are not odd.
    if usual.steady_seconds > usual.seconds / 2:
        ratio = min(ratio, (pace.steady_seconds - excused) / usual.steady_seconds)
    return ratio / _more_work(usual, pace)


def _lost_to_a_busy_machine(usual: Pace, pace: Pace) -> float:
    """Time in the queue for a core. Once a rank queues, so do its peers and gloo's threads, which it sees as waits."""
    queued = max(pace.run_queue_seconds - usual.run_queue_seconds, 0.0)
    if pace.run_queue_seconds / pace.seconds > usual.run_queue_seconds / usual.seconds + _BUSY_SHARE:
        queued += max(pace.waiting_seconds - usual.waiting_seconds, 0.0)
    longer_input = pace.phase_seconds.get("input", 0.0) - usual.phase_seconds.get("input", 0.0)
    return queued + max(min(longer_input, pace.worker_run_queue_seconds - usual.worker_run_queue_seconds), 0.0)


def _pace_of(steps: Sequence[Step], before: Rank, rank: Rank, wall_seconds: float, worker_queue_seconds: float) -> Pace:
    """The steps' own records give their times and work. The rank's totals say how that time divides."""
    most_batches = 1.5 * median(end.batches - start.batches for start, end in steps) + 1
    training = [(start, end) for start, end in steps if end.batches - start.batches <= most_batches]
    durations = sorted(end.at - start.at for start, end in training)
    seconds = fmean(durations)

    def in_a_step(earlier: float | None, total: float | None) -> float:
        return max((total or 0.0) - (earlier or 0.0), 0.0) * seconds / wall_seconds

    phases = {name: in_a_step(before.phase_seconds.get(name), total) for name, total in rank.phase_seconds.items()}
    gc_seconds = in_a_step(before.gc_seconds, rank.gc_seconds)
    # The longest tenth of the steps are cut down to the rest, except as far as a known overhead explains them.
    longest_usual = durations[-1 - max(len(durations) // 10, 1)] if len(durations) > 1 else seconds
    excess = fmean(max(each - longest_usual, 0.0) for each in durations)
    overhead = phases.get("compile", 0.0) + gc_seconds + phases.get("input", 0.0) * (len(training) == len(steps))
    aside = sum(part for name, part in phases.items() if name == "checkpoint" or names_an_evaluation(name))
    aside -= in_a_step(sum(durations), sum(end.at - start.at for start, end in steps))  # left out already
    device = rank.device and rank.device.since(before.device)
    then, now = before.process, rank.process
    return Pace(
        seconds,
        max(seconds - max(excess - overhead, aside, 0.0), 0.0),
        median(durations),
        fmean(end.passes - start.passes for start, end in training),
        max(fmean(end.samples - start.samples for start, end in training), 0.0),
        max(fmean(end.tokens - start.tokens for start, end in training), 0.0),
        {name: part for name, part in phases.items() if part},
        seconds * device.wait_seconds / device.seconds if device else phases.get("peers", 0.0),
        gc_seconds,
        (rank.compiles - before.compiles) / max(rank.steps - before.steps, 1),
        in_a_step(then.cpu_seconds, now.cpu_seconds) if then and now else 0.0,
        in_a_step(then.run_queue_seconds, now.run_queue_seconds) if then and now else 0.0,
        in_a_step(0.0, worker_queue_seconds),
        rank.gpu.sm_clock_hertz if rank.gpu else None,
    )
