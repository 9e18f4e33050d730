"""Notices the gaps in a job's progress, from which its stall limit is learned."""

from collections.abc import Sequence
from typing import NamedTuple

from train_exporter.tracking.limits import Gap, with_gap
from train_exporter.watcher.job.member import Member

_WAIT_SECONDS = 2.0


class _Pause(NamedTuple):
    since: float
    before_first_step: bool
    excused: bool  # it says nothing about how long a healthy step may take


class GapFinder:
    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self._pauses: dict[int, _Pause] = {}

    def forget_pauses(self) -> None:
        self._pauses.clear()

    def observe(self, live: Sequence[Member], sees_all: bool, limit: float, now: float) -> None:
        latest = max((member.progress_at for member in live), default=0.0)
        own_limit = {m for m in live if m.board.compiling or m.board.declared_limit or m.board.idle}
        pauses = {}
        for member in live:
            progress_at = member.progress_at
            since, early, excused = self._pauses.get(member.pid, (progress_at, True, False))
            if progress_at != since:
                # A busy rank's progress is newer than the gap's end by up to a tick, which errs on the safe side.
                if not excused:
                    seconds = progress_at - since
                    self.gaps = with_gap(self.gaps, Gap(seconds, now, early, not early and seconds > limit))
                excused = False
            excused |= member in own_limit
            # Waiting for a peer that is busy, or may be, is no stall however long it takes, and so teaches nothing.
            if now - progress_at > _WAIT_SECONDS and member.board.has_open_ops:
                excused |= bool(own_limit) or not sees_all or latest > progress_at + _WAIT_SECONDS
            pauses[member.pid] = _Pause(progress_at, not member.board.steps, excused)
        self._pauses = pauses
