"""One episode of trouble, from its first verdict to its end."""

from dataclasses import dataclass
from typing import Literal

from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict

Outcome = Literal["resumed", "restarted", "ended", "aborted", "superseded"]


@dataclass(frozen=True, slots=True)
class Incident:
    """`detected_at` identifies an incident. The other fields change as evidence arrives, and when it ends."""

    detected_at: float
    verdict: Verdict
    snapshot: Snapshot  # detailed, from the moment of `verdict`
    resolved_at: float | None = None
    outcome: Outcome | None = None
