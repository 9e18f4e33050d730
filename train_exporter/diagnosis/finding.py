"""What one family of causes concludes, before it is put into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from train_exporter.model.causes import Cause, Kind
from train_exporter.model.snapshot import Frame


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    cause: Cause
    culprits: Sequence[int] = ()
    lasted_seconds: float = 0.0
    claim: str = ""  # replaces the culprits' names and the cause's usual words in the headline
    notes: Sequence[str] = ()  # sentences for the verdict's details
    conclusive: bool = True
    cost_ratio: float | None = None
    places: Mapping[int, Frame | None] = field(default_factory=dict)  # by culprit, if not where it stopped
    advice: str = ""  # replaces the cause's usual advice
    raised_by: Sequence[int] = ()  # `Verdict` explains this and the next
    provisional: bool = False
    lead: str = ""  # replaces the kind's usual opening of the headline, such as "Stalled for 47 s"
    remaining_seconds: float | None = None  # until memory or a disk runs out
