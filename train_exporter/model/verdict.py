"""What the diagnosis concludes from one snapshot."""

from dataclasses import dataclass

from train_exporter.model.causes import Cause, Kind
from train_exporter.model.snapshot import Frame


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
    position: int | None = None  # 7 for the group's seventh collective
    waited_seconds: float = 0.0  # the longest among them
    timeout_seconds: float | None = None

    @property
    def seconds_left(self) -> float:
        return (self.timeout_seconds or 0.0) - self.waited_seconds


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: Kind = "healthy"
    cause: Cause = "none"
    suspects: tuple[Suspect, ...] = ()  # the culprits, sorted by rank
    waiters: tuple[Waiters, ...] = ()  # filled for healthy jobs too
    timeout_seconds: float | None = None
    lasted_seconds: float = 0.0  # since the stall limit ran out, or the rank ended
    page_after_seconds: float = 0.0  # the setting; more for a culprit that is visibly working, less before a timeout
    working: bool = False  # the culprit is visibly working, and must never be aborted
    # The snapshot holds the culprit or every rank. If it does not, its ranks may be waiting for a healthy peer
    # elsewhere, so the verdict is saved as evidence, but nothing is printed, sent or aborted, and nobody is blamed.
    conclusive: bool = True
    cost_ratio: float | None = None  # for a slow job, the share of step time lost
    remaining_seconds: float | None = None  # until memory or a disk runs out, at the present rate
    raised_by: tuple[int, ...] = ()  # several ranks that raised the same error at the same line, each on its own
    # A rank has raised, and it does not show yet whether it will exit or hang. This is shown, but opens no incident.
    provisional: bool = False
    held: bool = False  # it is an earlier one, kept since the ranks now show less, as when the job is torn down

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
        return self.kind in ("stall", "dead") and not self.provisional

    @property
    def gist(self) -> tuple[object, ...]:
        """Equal for two verdicts that conclude the same, whatever their times and wording."""
        return self.kind, self.cause, self.culprits, self.conclusive

    @property
    def page_due(self) -> bool:
        certain = self.is_incident and self.conclusive and not self.provisional
        return certain and self.lasted_seconds >= self.page_after_seconds
