"""Learns the stall limit from the job's own gaps, which are the times that a rank went without progress."""

from collections.abc import Sequence
from typing import NamedTuple

FLOOR_SECONDS = 15.0
_MARGIN = 3.0
# A gap that was reported and then ended may have been a real stall, so it raises the limit by less.
_MARGIN_AFTER_ALARM = 1.5
_SETTLED_STEPS = 3
_MOST_GAPS = 16


class Gap(NamedTuple):
    seconds: float
    ended_at: float
    before_first_step: bool
    alarmed: bool

    @property
    def limit_seconds(self) -> float:
        return self.seconds * (_MARGIN_AFTER_ALARM if self.alarmed else _MARGIN)


def with_gap(gaps: Sequence[Gap], gap: Gap) -> list[Gap]:
    """Adds a gap, and drops the older ones that it makes irrelevant because they give no higher limit."""
    if gap.limit_seconds <= FLOOR_SECONDS:
        return list(gaps)
    kept = [old for old in gaps if old.limit_seconds > gap.limit_seconds or gap.before_first_step]
    return [*kept[: _MOST_GAPS - 1], gap]


def learned_limit(gaps: Sequence[Gap], now: float, steps: int, grace_seconds: float) -> float:
    """Gaps of start-up count only for the first few steps, when they are all we know of a job with long steps."""
    limits = [
        gap.limit_seconds
        for gap in gaps
        if now - gap.ended_at < max(6 * 3600.0, 200 * gap.seconds)
        and not (gap.before_first_step and steps >= _SETTLED_STEPS)
    ]
    return max(FLOOR_SECONDS, min(max(limits, default=0.0), grace_seconds))
