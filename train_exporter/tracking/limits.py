"""Learns the stall limit from the job's own gaps, which are the times that a rank went without progress.

A long gap that comes now and then, such as an upload, must not delay the verdict on every other hang. So once it has
proved not to be part of each step, it only raises the limit at the lines where it was seen.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from train_exporter.model.snapshot import Frame

FLOOR_SECONDS = 15.0
_MARGIN = 3.0
# A gap that was reported and then ended may have been a real stall, so it raises the limit by less.
_MARGIN_AFTER_ALARM = 1.5
_SETTLED_STEPS = 3
_RECURRING_STEPS = 20  # a gap that does not come again within this many steps is not part of the step
_MOST_UNPLACED_SECONDS = 60.0  # the limit that such a gap still earns if no line is known for it
_MOST_GAPS = 32


class Gap(NamedTuple):
    seconds: float
    ended_at: float
    before_first_step: bool
    alarmed: bool
    steps: int = 0  # taken by its end; for a job that takes none, batches
    places: frozenset[Frame] = frozenset()  # known only for a gap that was long enough for stacks to be taken

    @property
    def limit_seconds(self) -> float:
        return self.seconds * (_MARGIN_AFTER_ALARM if self.alarmed else _MARGIN)

    def is_remembered(self, now: float) -> bool:
        return now - self.ended_at < max(6 * 3600.0, 200 * self.seconds)


def with_gap(gaps: Sequence[Gap], gap: Gap) -> list[Gap]:
    """Adds a gap, and drops the older ones that it makes irrelevant because they give no higher limit anywhere."""
    if gap.limit_seconds <= FLOOR_SECONDS:
        return list(gaps)

    def is_outdone(old: Gap) -> bool:
        same_places = old.places <= gap.places and bool(old.places) == bool(gap.places)
        return same_places and old.limit_seconds <= gap.limit_seconds and not gap.before_first_step

    kept = [old for old in gaps if old.is_remembered(gap.ended_at) and not is_outdone(old)]
    return [*sorted(kept, key=lambda old: -old.limit_seconds)[: _MOST_GAPS - 1], gap]


def learned_limit(
    gaps: Sequence[Gap], now: float, steps: int, grace_seconds: float, places: Set[Frame] = frozenset()
) -> float:
    """The limit for a rank at one of these places. With none, it is the job's usual limit."""

    def earned(gap: Gap) -> float:
        if gap.before_first_step:  # Start-up is all that we know of a job with long steps, until it has taken a few.
            return gap.limit_seconds if steps < _SETTLED_STEPS else 0.0
        if 0 <= steps - gap.steps < _RECURRING_STEPS or places & gap.places:
            return gap.limit_seconds
        return 0.0 if gap.places else min(gap.limit_seconds, _MOST_UNPLACED_SECONDS)

    longest = max((earned(gap) for gap in gaps if gap.is_remembered(now)), default=0.0)
    return max(FLOOR_SECONDS, min(longest, grace_seconds))
