"""Follows the low points of a size over time, and finds steady growth in them, whether it took a minute or a week.

Only the floor is kept: each reading that is lower than all later ones. A plateau, a spike or a past sawtooth leaves
next to no such points, and a leak leaves a line. Old points are thinned, so a year's growth takes a few hundred.
"""

from bisect import bisect_left
from itertools import pairwise
from math import inf
from typing import NamedTuple

from train_exporter.model.usage import Growth

_PARTS = 4  # so start-up, a jump or the first three checkpoints of a rotation are not steady
_LEAST_RISE, _MOST_RISE = 0.45, 2.5  # of one part, as multiples of the parts' median
_POINTS_PER_AGE = 12  # after thinning, points are about this fraction of their age apart
_SHORTEST_SECONDS = 4.0
_MOST_KEPT = 0.75  # of a growth that counts as given back
# A fall is remembered for this many lengths of the growth that it ended, and until even a rare evaluation comes again.
_TEETH_REMEMBERED, _LEAST_REMEMBERED_SECONDS = 20, 86400.0


class _Point(NamedTuple):
    at: float
    low: float
    swing: float  # how far above `low` the readings went since the point before


class _Tooth(NamedTuple):
    """A steady growth that was given back."""

    ended_at: float
    growth: Growth


class Trend:
    def __init__(self) -> None:
        self._floor: list[_Point] = []  # both `at` and `low` rise
        self._thin_at_length = 4 * _POINTS_PER_AGE
        self._tooth: _Tooth | None = None

    def __len__(self) -> int:
        return len(self._floor)

    def add(self, now: float, size: float, peak: float = 0.0) -> None:
        """`peak` is the highest size since the last reading, if that is known."""
        floor = self._floor
        if floor and now <= floor[-1].at:
            return
        kept = bisect_left(floor, size, key=lambda point: point.low)
        if len(floor) - kept > 1 and floor[-1].low > size:
            self._note_fall(now, size)
        peak = max(peak, size, *(point.low + point.swing for point in floor[kept:]))
        floor[kept:] = [_Point(now, size, peak - size)]
        if len(floor) > self._thin_at_length:
            self._thin(now)

    def low_since(self, since: float) -> float | None:
        floor = self._floor
        return floor[min(bisect_left(floor, (since,)), len(floor) - 1)].low if floor else None

    def growth(self, least_bytes: float, shortest_seconds: float = _SHORTEST_SECONDS) -> Growth | None:
        """The largest steady growth that still goes on, unless it only repeats one that was given back."""
        growth, tooth = self._largest(least_bytes, shortest_seconds), self._remembered_tooth()
        if growth is None or tooth is None or growth.seconds > 1.5 * tooth.growth.seconds:
            return growth
        return growth if growth.peak_bytes > tooth.growth.peak_bytes + 0.25 * tooth.growth.bytes else None

    def last_growth(self, least_bytes: float, since: float) -> Growth | None:
        """For after a death, which may have freed the memory: any growth that went on until `since` or later."""
        fallen = self._tooth.growth if self._tooth and self._tooth.ended_at >= since else None
        found = (self._largest(least_bytes, _SHORTEST_SECONDS), fallen)
        return max((each for each in found if each and each.bytes >= least_bytes), key=lambda g: g.bytes, default=None)

    def _largest(self, least_bytes: float, shortest_seconds: float, fallen_to: float = -inf) -> Growth | None:
        """With `fallen_to`, only a growth counts of which that size gives back a good part."""
        best = None
        for first, start in enumerate(self._floor):
            end = self._floor[-1]
            if end.low - start.low <= least_bytes or end.at - start.at < shortest_seconds:
                break
            if start.low + _MOST_KEPT * (end.low - start.low) < fallen_to:
                continue
            growth = self._steady_from(first)
            if growth is None or growth.seconds < shortest_seconds:
                continue
            if growth.bytes > least_bytes and start.low + _MOST_KEPT * growth.bytes >= fallen_to:
                best, least_bytes = growth, growth.bytes
        return best

    def _steady_from(self, first: int) -> Growth | None:
        floor = self._floor
        start, end = floor[first], floor[-1]
        inner = (bisect_left(floor, (start.at + (end.at - start.at) * part / _PARTS,)) for part in range(1, _PARTS))
        cuts = [first, *inner, len(floor) - 1]
        rises = [floor[later].low - floor[earlier].low for earlier, later in pairwise(cuts)]
        usual = _median(rises)
        if min(rises) <= _LEAST_RISE * usual or max(rises) > _MOST_RISE * usual:
            return None
        # A part holds a whole number of a staircase's steps, but the points at the cuts lie on its line.
        rates = [_rate(floor[earlier], floor[later]) for earlier, later in pairwise(cuts)]
        rate = min(_median(rates), _rate(floor[cuts[2]], end))  # a cache fills more and more slowly
        # A swing counts if it came in both of the last two parts.
        swing = min(max(point.swing for point in floor[a + 1 : b + 1]) for a, b in pairwise(cuts[2:]))
        low = min(end.low, floor[cuts[3]].low + rate * (end.at - floor[cuts[3]].at))
        # Flat time at either end is left out, or a plateau would lengthen the growth before it.
        seconds = min(end.at - start.at, (end.low - start.low) / sorted(rates)[-2])
        return Growth(seconds, rate, int(max(end.low, low + swing)))

    def _note_fall(self, now: float, size: float) -> None:
        growth = self._largest((self._floor[-1].low - size) / 4, _SHORTEST_SECONDS, fallen_to=size)
        known = self._remembered_tooth()
        if growth and (known is None or growth.bytes > known.growth.bytes / 2):
            self._tooth = _Tooth(now, growth)

    def _remembered_tooth(self) -> _Tooth | None:
        if (tooth := self._tooth) is None:
            return None
        remembered = max(_TEETH_REMEMBERED * tooth.growth.seconds, _LEAST_REMEMBERED_SECONDS)
        return tooth if self._floor[-1].at - tooth.ended_at < remembered else None

    def _thin(self, now: float) -> None:
        kept, swing = self._floor[:1], 0.0
        for point, following in pairwise(self._floor[1:]):
            swing = max(swing, point.swing)
            if following.at - kept[-1].at > (now - following.at) / _POINTS_PER_AGE:
                kept.append(point._replace(swing=swing))
                swing = 0.0
        self._floor = [*kept, self._floor[-1]]
        self._thin_at_length = len(self._floor) + 2 * _POINTS_PER_AGE


def _rate(earlier: _Point, later: _Point) -> float:
    return (later.low - earlier.low) / (later.at - earlier.at)


def _median(of_parts: list[float]) -> float:
    return sum(sorted(of_parts)[_PARTS // 2 - 1 : _PARTS // 2 + 1]) / 2
