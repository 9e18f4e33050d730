"""What one family of causes concludes, before it is put into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from train_exporter.model.snapshot import Frame
from train_exporter.model.verdict import Cause, Kind


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    cause: Cause
    culprits: Sequence[int] = ()
    lasted_seconds: float = 0.0
    claim: str = ""  # completes the headline, where the cause's usual words would not do
    notes: Sequence[str] = ()
    conclusive: bool = True
    cost_ratio: float | None = None
    places: Mapping[int, Frame | None] = field(default_factory=dict)  # where these are not where the ranks stopped
    advice: str = ""  # where the cause's usual next step would not do
