"""Gives each rank its stall limit, and notices the gaps in the job's progress from which that is learned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from train_exporter.diagnosis.where import training_thread, where_stopped
from train_exporter.model.snapshot import Frame, Rank
from train_exporter.model.vocabulary import RUNNING_BATCHES
from train_exporter.settings import Settings
from train_exporter.tracking.limits import Gap, learned_limit, with_gap
from train_exporter.watcher.job.member import Member

_WAIT_SECONDS = 2.0


class _Pause(NamedTuple):
    since: float
    before_first_step: bool
    excused: bool = False  # it says nothing about how long a healthy step may take
    limit_seconds: float = 0.0  # what the places at which it has been seen have earned


class Limits:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._gaps: list[Gap] = []
        self._pauses: dict[int, _Pause] = {}
        self._places: dict[Frame, float] = {}  # where ranks that wait for no peer have paused, and when last
        self._steps = 0

    def usual(self, now: float) -> float:
        return self._settings.stall_after or learned_limit(self._gaps, now, self._steps, self._settings.grace)

    def of(self, rank: Rank, now: float, lenient: bool = False) -> float:
        """`lenient` gives it `grace` whatever its state."""
        usual, thread = self.usual(now), training_thread(rank)
        at_prompt = thread is not None and thread.blocked_on == "terminal"  # no start-up is worth waiting for that
        unhurried = rank.state != "running" and rank.failure is None and not at_prompt
        if lenient or unhurried or rank.only_communicates:
            return max(self._settings.grace, usual)
        pause = self._pauses.get(rank.process.pid) if rank.process else None
        return max(usual, pause.limit_seconds if pause else 0.0)

    def note_place(self, member: Member, rank: Rank, now: float) -> None:
        """The rank's stacks are of its present pause. The limit that their line earns holds until the pause ends."""
        where, pause = where_stopped(rank), self._pauses.get(member.pid)
        if where is None or pause is None or rank.pending or self._settings.stall_after:
            return
        # A rank that works is at another line at each look, so for it the function counts.
        places = {where, replace(where, line=0)} if rank.process and rank.process.working else {where}
        self._places |= dict.fromkeys(places, now)
        earned = learned_limit(self._gaps, now, self._steps, self._settings.grace, places)
        self._pauses[member.pid] = pause._replace(limit_seconds=max(earned, pause.limit_seconds))

    def excuse_pauses(self) -> None:
        self._pauses = {pid: pause._replace(excused=True) for pid, pause in self._pauses.items()}

    def observe(self, live: Sequence[Member], sees_all: bool, now: float) -> None:
        # For a job that takes no steps, batches stand in. It counts as running only after its first few.
        counts = (member.board.steps or max(member.board.batches - RUNNING_BATCHES, 0) for member in live)
        self._steps = int(max(counts, default=self._steps))
        latest = max((member.progress_at for member in live), default=0.0)
        own_limit = {m for m in live if m.board.compiling or m.board.declared_limit or m.board.idle}
        usual, pauses = self.usual(now), {}
        for member in live:
            progress_at = member.progress_at
            # A process whose first act as a rank is to end a step has spent its life so far on that step.
            pause = self._pauses.get(member.pid) or _Pause(member.board.started_at, True, member.board.steps != 1)
            if progress_at != pause.since:
                if not pause.excused:
                    self._learn(pause, progress_at, usual, now)
                pause = _Pause(progress_at, not (member.board.steps or member.board.runs_without_optimizer))
            excused = member in own_limit
            # Waiting while a peer is busy, or may be, is no stall however long it takes, and so teaches nothing.
            if now - progress_at > _WAIT_SECONDS:
                excused |= latest > progress_at + _WAIT_SECONDS
                excused |= member.board.has_open_ops and (bool(own_limit) or not sees_all)
            pauses[member.pid] = pause._replace(excused=pause.excused or excused)
        self._pauses = pauses
        oldest = min((pause.since for pause in pauses.values()), default=now)
        self._places = {place: at for place, at in list(self._places.items())[-256:] if at > oldest}

    def _learn(self, pause: _Pause, until: float, usual: float, now: float) -> None:
        # A busy rank's progress is newer than the gap's end by up to a tick, which errs on the safe side.
        seconds, early = until - pause.since, pause.before_first_step
        places = frozenset(place for place, at in self._places.items() if at > pause.since)
        alarmed = not early and seconds > max(usual, pause.limit_seconds)
        self._gaps = with_gap(self._gaps, Gap(seconds, now, early, alarmed, self._steps, places))
