"""Keeps the phase totals from ever falling, so that they can be exported as counters."""

from collections.abc import Sequence
from itertools import zip_longest


class PhaseClock:
    """A rank learns only afterwards that part of a backward pass was waiting, and moves that time between phases.

    Rather than take time back, each new stretch of wall time goes to the phases that are behind their true totals.
    """

    def __init__(self) -> None:
        self._shown: list[float] = []

    def advance(self, totals: Sequence[float], wall_seconds: float) -> list[float]:
        pairs = list(zip_longest(self._shown, totals, fillvalue=0.0))
        behind = [max(total - shown, 0.0) for shown, total in pairs]
        share = max(wall_seconds - sum(self._shown), 0.0) / sum(behind) if any(behind) else 0.0
        self._shown = [shown + lack * share for (shown, _), lack in zip(pairs, behind, strict=True)]
        return self._shown
