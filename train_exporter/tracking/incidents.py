"""Turns a verdict at each tick into incidents that neither flap nor change their story during a teardown."""

from __future__ import annotations

from dataclasses import replace

from train_exporter.diagnosis.endings import is_victim
from train_exporter.model.incident import Incident, Outcome
from train_exporter.model.snapshot import Rank, Snapshot
from train_exporter.model.verdict import Verdict

_GRAVITY = {"healthy": 0, "slow": 1, "near_timeout": 2, "stall": 3, "dead": 3}
_SLOW_RECOVERY_SECONDS = 30.0  # a job near the threshold would otherwise open an incident for each crossing


def _decline(rank: Rank) -> int:
    """Grows with each sign that the rank is being brought to an end."""
    return rank.told_to_stop + (rank.failure is not None) + (rank.state in ("failed", "cancelled"))


def _places(verdict: Verdict) -> int:
    return sum(suspect.where is not None for suspect in verdict.suspects)


class Tracker:
    """`now` is monotonic; the snapshot's wall clock only dates incidents."""

    def __init__(self) -> None:
        self.open: Incident | None = None
        self.verdict = Verdict()  # the one to show
        self._previous = Verdict()
        self._updated_at = 0.0

    def update(self, snapshot: Snapshot, verdict: Verdict, now: float, evidence_ready: bool) -> Incident | None:
        """Returns an incident that this has ended."""
        confirmed = verdict.kind == "dead" or verdict.gist == self._previous.gist
        self._previous = verdict
        known, ended = self.open, None
        if known is not None:
            gravity, known_gravity = _GRAVITY[verdict.kind], _GRAVITY[known.verdict.kind]
            if not verdict.is_incident and not any(rank.live for rank in snapshot.ranks):
                ended = self.close(snapshot, "ended")
            elif not confirmed or self._is_teardown(known, snapshot, verdict) or self._may_relapse(known, verdict, now):
                self._hold(known, snapshot, verdict, now)
                return None
            elif gravity != known_gravity:
                ended = self.close(snapshot, "superseded" if gravity > known_gravity else "resumed")
        if not verdict.is_incident:
            self.verdict = verdict
        elif self.open is not None or (confirmed and (evidence_ready or verdict.kind == "dead")):
            self.open = Incident(self.open.detected_at if self.open else snapshot.taken_at, verdict, snapshot)
            self.verdict, self._updated_at = verdict, now
        return ended

    def close(self, snapshot: Snapshot, outcome: Outcome) -> Incident | None:
        ended, self.open = self.open, None
        return ended and replace(ended, resolved_at=max(snapshot.taken_at, ended.detected_at), outcome=outcome)

    @staticmethod
    def _is_teardown(known: Incident, snapshot: Snapshot, verdict: Verdict) -> bool:
        """Ranks that die of a stall, by a timeout or by someone's hand, are no new story and no better evidence."""
        if known.verdict.kind == "slow":
            return False
        if known.verdict.kind == "dead" and verdict.gist == known.verdict.gist:
            return not any(rank.live for rank in snapshot.ranks)
        before = {rank.rank: rank for rank in known.snapshot.ranks}
        pairs = [(before.get(rank.rank, Rank(rank.rank)), rank) for rank in snapshot.ranks]
        if not verdict.is_incident and all(rank.steps > earlier.steps for earlier, rank in pairs):
            return False
        if known.verdict.kind == "near_timeout":
            stopped = any(is_victim(rank) or rank.told_to_stop > earlier.told_to_stop for earlier, rank in pairs)
            return stopped and not (verdict.cause == "dead" and verdict.culprits == known.verdict.culprits)
        dying = any(_decline(rank) > _decline(earlier) for earlier, rank in pairs)
        if verdict.gist == known.verdict.gist:
            return dying or _places(verdict) < _places(known.verdict)
        dying = dying or "dead" in (verdict.kind, known.verdict.kind)
        return dying and (known.verdict.conclusive or not verdict.conclusive)

    def _may_relapse(self, known: Incident, verdict: Verdict, now: float) -> bool:
        return (
            known.verdict.kind == "slow" and not verdict.is_incident and now - self._updated_at < _SLOW_RECOVERY_SECONDS
        )

    def _hold(self, known: Incident, snapshot: Snapshot, verdict: Verdict, now: float) -> None:
        lasted = known.verdict.lasted_seconds + (now - self._updated_at) * verdict.is_incident
        self.verdict = replace(known.verdict, lasted_seconds=lasted, waiters=verdict.waiters)
        if not any(rank.live for rank in snapshot.ranks):
            self.verdict = replace(self.verdict, kind="dead")
