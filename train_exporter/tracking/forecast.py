"""Decides when growth towards a limit deserves a warning.

A cache that is filling looks like a leak until it stops, so the warning comes as late as is safe: once usage has grown
by as much as is left. That leaves about half of a leak's time. It comes sooner only if the limit is minutes away.
"""

from math import inf

from train_exporter.model.usage import Growth, Usage

SHORTEST_SECONDS = 12.0
_SOON_SECONDS = 900.0
_SOON_AFTER_SECONDS = 45.0  # of growth
_MOST_LENGTHS_AHEAD = 8  # so a warm-up that has taken a small part of the room is not carried on to the limit
_LAG_SECONDS = 5.0  # between a reading and the incident that follows from it
_FARTHEST_SECONDS = 7 * 86400.0
_LEAST_SHARE = 0.002  # of the limit; less than this is noise, however full things are
_GAP_SECONDS = 30.0  # a warning stands through a few readings that show no growth, as on a swing
_LEEWAY = 1.5  # a warning that stands is not withdrawn until the limit is this much further away


def least_growth(used_bytes: float, limit_bytes: float) -> float:
    """Less than this is not worth looking for, which keeps a healthy job cheap to follow."""
    return max(0.02 * (limit_bytes - used_bytes), _LEAST_SHARE * limit_bytes)


class Forecast:
    def __init__(self) -> None:
        self._near_since = self._near_at = -inf

    def of(
        self,
        now: float,
        used_bytes: int,
        limit_bytes: int,
        growth: Growth | None,
        warns_early: bool = True,
        due_seconds: float | None = None,
    ) -> Usage:
        """`due_seconds` is the time until a request that is known not to fit, which is near whatever the growth."""
        remaining, near = due_seconds, due_seconds is not None
        stands = now - self._near_at < _GAP_SECONDS
        if growth is not None and not near:
            remaining = max(limit_bytes - growth.peak_bytes, 0) / growth.bytes_per_second
            horizon = growth.seconds + _LAG_SECONDS
            if warns_early and growth.seconds >= _SOON_AFTER_SECONDS:
                horizon = max(horizon, min(_SOON_SECONDS, _MOST_LENGTHS_AHEAD * growth.seconds))
            near = remaining <= min(horizon, _FARTHEST_SECONDS) * (_LEEWAY if stands else 1.0)
        if near:
            self._near_since, self._near_at = self._near_since if stands else now, now
        return Usage(used_bytes, limit_bytes, None, growth, remaining, now - self._near_since if near else None)
