"""Turns the verdict of each tick into incidents.

A verdict must come twice in a row to count, so that incidents do not flap. An incident keeps its culprit and cause
while the job is torn down, since the errors of a teardown say less than the stall that came first.
"""

from dataclasses import replace

from train_exporter.diagnosis.endings import is_victim
from train_exporter.model.incident import Incident, Outcome
from train_exporter.model.snapshot import Rank, Snapshot
from train_exporter.model.verdict import Verdict

# When a verdict of another level comes, the open incident ends: superseded by a higher one, or else resumed.
_LEVELS = {"healthy": 0, "slow": 1, "near_timeout": 2, "stall": 3, "dead": 3}
_SLOW_RECOVERY_SECONDS = 30.0  # a job near the threshold would otherwise open an incident for each crossing


def _signs_of_ending(rank: Rank) -> int:
    return rank.told_to_stop + (rank.failure is not None) + (rank.state in ("failed", "cancelled"))


def _known_lines(verdict: Verdict) -> int:
    return sum(suspect.where is not None for suspect in verdict.suspects)


class Tracker:
    """`now` is monotonic; the snapshot's wall clock only dates incidents."""

    def __init__(self) -> None:
        self.open: Incident | None = None
        self.verdict = Verdict()  # the one to show
        self._previous = Verdict()
        self._updated_at = 0.0

    def update(self, snapshot: Snapshot, verdict: Verdict, now: float, evidence_ready: bool) -> Incident | None:
        """Returns the incident that this verdict has ended, if there is one."""
        confirmed = verdict.kind == "dead" or verdict.gist == self._previous.gist
        self._previous = verdict
        known, ended = self.open, None
        if known is not None:
            level, known_level = _LEVELS[verdict.kind], _LEVELS[known.verdict.kind]
            if not verdict.is_incident and not any(rank.live for rank in snapshot.ranks):
                ended = self.close(snapshot, "ended")
            elif not confirmed or self._is_teardown(known, snapshot, verdict) or self._may_relapse(known, verdict, now):
                self._hold(known, snapshot, verdict, now)
                return None
            elif level != known_level:
                ended = self.close(snapshot, "superseded" if level > known_level else "resumed")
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
        """Whether the verdict only shows ranks dying of the known incident, by a timeout or by someone's hand."""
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
        dying = any(_signs_of_ending(rank) > _signs_of_ending(earlier) for earlier, rank in pairs)
        if verdict.gist == known.verdict.gist:
            return dying or _known_lines(verdict) < _known_lines(known.verdict)
        dying = dying or "dead" in (verdict.kind, known.verdict.kind)
        return dying and (known.verdict.conclusive or not verdict.conclusive)

    def _may_relapse(self, known: Incident, verdict: Verdict, now: float) -> bool:
        recovered = known.verdict.kind == "slow" and not verdict.is_incident
        return recovered and now - self._updated_at < _SLOW_RECOVERY_SECONDS

    def _hold(self, known: Incident, snapshot: Snapshot, verdict: Verdict, now: float) -> None:
        """Goes on showing the known incident's verdict, with its duration and waiters brought up to date."""
        lasted = known.verdict.lasted_seconds + (now - self._updated_at) * verdict.is_incident
        self.verdict = replace(known.verdict, lasted_seconds=lasted, waiters=verdict.waiters)
        if not any(rank.live for rank in snapshot.ranks):
            self.verdict = replace(self.verdict, kind="dead")
