"""Which steps, ranks and events are traced. Every node decides alone, and must come to the same decision.

Keeping every n-th step, with n chosen from the step rate, would fail: two nodes whose rates lie on either side of a
threshold would disagree for good. Instead a step is kept if the last 2^k steps took longer than a threshold, where 2^k
is the largest power of two that divides its number. Ranks that train together measure that time alike, to within their
skew, and each step draws its own threshold from its trace id. So the chance that two nodes disagree about a trace is
about the skew divided by the period, whatever the step time.
"""

from collections.abc import Mapping
from math import ceil
from statistics import median_low

from train_exporter.model.vocabulary import OPS
from train_exporter.outputs.otlp.ids import Run
from train_exporter.outputs.otlp.steps import Step

_MOST_RANKS = 32  # in one trace
MOST_CHILDREN, _FEWEST_CHILDREN = 100, 3  # of one rank's span
_BURST_TRACES = 8


class _TokenBucket:
    def __init__(self, burst: float) -> None:
        self._burst = self._left = burst
        self._at = 0.0

    def take(self, now: float, per_second: float) -> bool:
        self._left = min(self._left + max(now - self._at, 0.0) * per_second, self._burst)
        self._at = max(now, self._at)
        granted = self._left >= 1
        self._left -= granted
        return granted


class Sampler:
    def __init__(self, run: Run, ratio: float | None) -> None:
        self._run, self._ratio = run, ratio
        self._period = max(1.0, min(run.world_size, _MOST_RANKS) / 2)  # seconds between traces, by their size
        self._detail, self._outliers = _TokenBucket(_BURST_TRACES), _TokenBucket(1)

    def reason(self, steps: Mapping[int, Step]) -> str | None:
        """Why a step is traced, or None if it is not. `steps` has each local rank's record of it."""
        step = steps[min(steps)]
        if any(each.slow for each in steps.values()):
            return "slow"
        if self._ratio is not None:
            return "ratio" if self._draw(step.number) < self._ratio or self._ratio == 1 else None
        if step.number <= 1:
            return "first"
        stretch = step.stretch_seconds or 0.0
        due = stretch >= self._period and stretch >= self._period * 2 ** self._draw(step.number)
        return "periodic" if due else None

    def _draw(self, number: int) -> float:
        return self._run.trace_id(number) % 2**64 / 2**64

    def includes(self, rank: int, number: int) -> bool:
        """In a large job each trace has an evenly spread choice of ranks, and a different one each time."""
        stride = ceil(self._run.world_size / _MOST_RANKS)
        return self._ratio == 1 or (rank + (self._run.trace_id(number) >> 64)) % stride == 0

    def ranks(self, steps: Mapping[int, Step]) -> list[int]:
        chosen = [rank for rank, step in steps.items() if self.includes(rank, step.number)]
        late, share = _late_rank(steps), len(steps) / self._run.world_size
        if late is not None and late not in chosen and self._outliers.take(steps[late].end, _MOST_RANKS * share / 8):
            chosen.append(late)
        return sorted(chosen)

    def most_children(self, now: float) -> int | None:
        """How many events a rank's span may hold. Slow steps are all traced, so a flood of them gets less detail."""
        if self._ratio == 1:
            return None
        return MOST_CHILDREN if self._ratio or self._detail.take(now, 2 / self._period) else _FEWEST_CHILDREN


def _late_rank(steps: Mapping[int, Step]) -> int | None:
    """In a slow step, the one rank that spent much of the extra time outside collectives, if there is one."""
    excess = max((step.seconds - (step.usual_seconds or 0.0) for step in steps.values() if step.slow), default=None)
    if excess is None:
        return None
    own = {
        rank: step.seconds - max((e.end - e.start for e in step.events if e.kind < len(OPS)), default=0.0)
        for rank, step in steps.items()
    }
    timed = {rank: step.device_seconds for rank, step in steps.items() if step.device_seconds}
    if len(timed) == len(steps):  # on NCCL, the host's times of ops do not show who waited
        own = {rank: -seconds.wait for rank, seconds in timed.items()}
    late = max(own, key=lambda rank: own[rank])
    return late if own[late] - median_low(own.values()) > excess / 2 else None
