"""What the diagnosis concludes from one snapshot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from train_exporter.model.snapshot import Frame

Kind = Literal["healthy", "stall", "dead", "slow", "near_timeout"]
Cause = Literal[
    "none",
    "dead",
    "exited_early",
    "frozen",
    "gpu",
    "dataloader",
    "checkpoint",
    "user_code",
    "rendezvous",
    "collective_mismatch",
    "collective_stuck",
    "cpu_affinity",
    "straggler",
    "unknown",
]


@dataclass(frozen=True, slots=True)
class Suspect:
    rank: int
    host: str = ""
    where: Frame | None = None  # its `file` is a base name


@dataclass(frozen=True, slots=True)
class Waiters:
    """The ranks that wait in one op of one group. Each waiting rank is in exactly one of these."""

    op: str  # or the rendezvous call
    group: str
    ranks: tuple[int, ...]
    position: int | None = None
    waited_seconds: float = 0.0  # the longest among them
    timeout_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: Kind = "healthy"
    cause: Cause = "none"
    suspects: tuple[Suspect, ...] = ()  # the culprits, sorted by rank
    waiters: tuple[Waiters, ...] = ()  # filled for healthy jobs too
    timeout_seconds: float | None = None
    lasted_seconds: float = 0.0  # since the limit ran out, or the rank ended
    # `page_after`, or longer for a culprit that is visibly working.
    page_after_seconds: float = 0.0
    working: bool = False  # the culprit is visibly working, and must never be aborted
    # The snapshot holds the root or every rank. If not, its ranks may be waiting for a healthy peer elsewhere: the
    # verdict is saved as evidence, but nothing is printed, sent or aborted, and no culprit is exported.
    conclusive: bool = True
    cost_ratio: float | None = None  # for a slow job, the share of step time lost

    summary: str = ""  # one line: "rank 1 on gpu-7: dataloader in read_sample (data.py:41); rank 0 waits in barrier"
    headline: str = ""  # "Stalled for 47 s: rank 1 on gpu-7 is waiting for its DataLoader."
    details: tuple[str, ...] = ()  # a few sentences, whatever the size of the job
    advice: str = ""  # what to do next; a healthy job may have some too

    @property
    def culprits(self) -> tuple[int, ...]:
        return tuple(suspect.rank for suspect in self.suspects)

    @property
    def is_incident(self) -> bool:
        return self.kind != "healthy"

    @property
    def is_stoppage(self) -> bool:
        """Training has stopped, by a stall or by the loss of a rank."""
        return self.kind in ("stall", "dead")

    @property
    def gist(self) -> tuple[object, ...]:
        """Equal for two verdicts that conclude the same, whatever their times and wording."""
        return self.kind, self.cause, self.culprits, self.conclusive

    @property
    def page_due(self) -> bool:
        return self.is_incident and self.conclusive and self.lasted_seconds >= self.page_after_seconds
