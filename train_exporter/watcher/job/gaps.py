"""Notices the gaps in a job's progress, from which its stall limit is learned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from train_exporter.board import layout
from train_exporter.tracking.limits import Gap, with_gap
from train_exporter.watcher.job.member import Member

_LATER_SECONDS = 2.0
_OWN_LIMIT = (layout.COMPILING, layout.DECLARED_LIMIT, layout.IDLE)


class _Pause(NamedTuple):
    since: float
    before_first_step: bool
    excused: bool


class GapFinder:
    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self._pauses: dict[int, _Pause] = {}

    def forget_pauses(self) -> None:
        self._pauses.clear()

    def observe(self, live: Sequence[Member], sees_all: bool, limit: float, now: float) -> None:
        latest = max((member.progress_at for member in live), default=0.0)
        peer_is_excused = any(member.board.slots[slot] for member in live for slot in _OWN_LIMIT)
        pauses = {}
        for member in live:
            slots, progress_at = member.board.slots, member.progress_at
            since, early, excused = self._pauses.get(member.pid, (progress_at, True, False))
            if progress_at != since:
                # A busy rank's progress is newer than the gap's end by up to a tick, which errs on the safe side.
                if not excused:
                    seconds = progress_at - since
                    self.gaps = with_gap(self.gaps, Gap(seconds, now, early, not early and seconds > limit))
                excused = False
            excused |= any(slots[slot] for slot in _OWN_LIMIT)
            # Waiting for a peer that is busy, or may be, is no stall however long it takes, and so teaches nothing.
            if slots[layout.BLOCKING_SERIAL] or member.board.read(layout.PENDING):
                waited = now - progress_at > _LATER_SECONDS
                excused |= waited and (peer_is_excused or not sees_all or latest > progress_at + _LATER_SECONDS)
            pauses[member.pid] = _Pause(progress_at, not slots[layout.STEPS], excused)
        self._pauses = pauses
