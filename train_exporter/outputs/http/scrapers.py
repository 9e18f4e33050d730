"""Who scrapes us and how often, so that a job's end can wait until each of them has seen it."""

from collections.abc import Hashable
from itertools import pairwise
from typing import NamedTuple

_LONGEST_INTERVAL_SECONDS = 60.0
_ASSUMED_INTERVAL_SECONDS = 30.0  # the longest that the alert rules allow
_MOST_SCRAPERS, _MOST_SCRAPES = 32, 8
_LEAST_SCRAPES_OF_A_NEIGHBOUR = 3


class _Scraper(NamedTuple):
    identity: Hashable
    is_prometheus: bool  # by its own word
    is_neighbour: bool  # another user of this node, who has not shown the token


class Scrapers:
    """The server's thread adds scrapes. It replaces `scrapes` whole, so that other threads can read it unlocked."""

    def __init__(self) -> None:
        self.scrapes: dict[_Scraper, tuple[float, ...]] = {}  # when each recent scrape arrived

    def add(self, scraper: Hashable, is_prometheus: bool, began: float, is_neighbour: bool = False) -> None:
        scrapes, key = dict(self.scrapes), _Scraper(scraper, is_prometheus, is_neighbour)
        times = (*scrapes.pop(key, ()), began)[-_MOST_SCRAPES:]
        if len(scrapes) == _MOST_SCRAPERS:  # the oldest of those that we would not wait for goes first
            del scrapes[min(scrapes, key=lambda other: _interval(other, scrapes[other]) is not None)]
        self.scrapes = scrapes | {key: times}

    def last_due(self, ended_at: float) -> float | None:
        """The time by which every scraper should have come back since `ended_at`, or None if none is awaited."""
        dues = []
        for scraper, times in self.scrapes.items():
            interval = _interval(scraper, times)
            if interval is not None and times[-1] < ended_at:
                dues.append(min(times[-1] + 1.1 * interval, ended_at + interval) + 0.2)
        return max(dues, default=None)


def _interval(scraper: _Scraper, times: tuple[float, ...]) -> float | None:
    """How long a job's end may wait for this scraper, or None if it is not worth waiting for."""
    # The interval is the longest recent gap, since replicas behind one address interleave their scrapes.
    gaps = [later - earlier for earlier, later in pairwise(times)]
    interval = max(gaps, default=_ASSUMED_INTERVAL_SECONDS if scraper.is_prometheus else None)
    if interval is None or interval > _LONGEST_INTERVAL_SECONDS * 1.1:
        return None
    if scraper.is_neighbour:  # it may be a real Prometheus, but only its habit shows that
        return min(interval, sum(gaps) / 2) if len(times) >= _LEAST_SCRAPES_OF_A_NEIGHBOUR else None
    return interval
