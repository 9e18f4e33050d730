"""Who scrapes us and how often, so that a job's end can wait until each of them has seen it."""

from collections.abc import Hashable
from itertools import pairwise

_LONGEST_INTERVAL_SECONDS = 60.0
_ASSUMED_INTERVAL_SECONDS = 30.0  # the longest that the alert rules allow
_MOST_SCRAPERS, _MOST_SCRAPES = 32, 8


class Scrapers:
    """The server's thread adds scrapes. It replaces `scrapes` whole, so that other threads can read it unlocked."""

    def __init__(self) -> None:
        self.scrapes: dict[tuple[Hashable, bool], tuple[float, ...]] = {}  # when each recent scrape arrived

    def add(self, scraper: Hashable, is_prometheus: bool, began: float) -> None:
        scrapes = dict(self.scrapes)
        scrapes[scraper, is_prometheus] = (*scrapes.pop((scraper, is_prometheus), ()), began)[-_MOST_SCRAPES:]
        self.scrapes = dict(list(scrapes.items())[-_MOST_SCRAPERS:])

    def last_due(self, ended_at: float) -> float | None:
        """The time by which every scraper should have come back since `ended_at`, or None if none is awaited."""
        dues = []
        for (_, is_prometheus), times in self.scrapes.items():
            # The interval is the longest recent gap, since replicas behind one address interleave their scrapes.
            gaps = [later - earlier for earlier, later in pairwise(times)]
            interval = max(gaps, default=_ASSUMED_INTERVAL_SECONDS if is_prometheus else None)
            if interval is not None and interval <= _LONGEST_INTERVAL_SECONDS * 1.1 and times[-1] < ended_at:
                dues.append(min(times[-1] + 1.1 * interval, ended_at + interval) + 0.2)
        return max(dues, default=None)
