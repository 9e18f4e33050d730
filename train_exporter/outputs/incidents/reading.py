"""Reads an incident file, of this release or any earlier one."""

from dataclasses import dataclass
from pathlib import Path

from train_exporter.model.causes import Cause, Kind
from train_exporter.model.errors import CommandError
from train_exporter.model.incident import Incident, Outcome
from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Suspect, Verdict
from train_exporter.outputs.decoding import FormatError, decode, parse_document
from train_exporter.outputs.size_limits import MOST_BYTES
from train_exporter.system.files import read_regular


@dataclass(frozen=True, kw_only=True)
class _Document:
    """The file's top level. The fields up to `ranks` are public, and a file with only those must open too."""

    job: str
    detected_at: float
    resolved_at: float | None = None
    kind: Kind
    cause: Cause
    culprits: tuple[int, ...]
    timeout_seconds: float | None = None
    summary: str = ""
    ranks: tuple[Suspect, ...] = ()
    outcome: Outcome | None = None
    verdict: Verdict | None = None
    snapshot: Snapshot | None = None

    def __post_init__(self) -> None:
        if not all(0 <= (moment or 0) < 1e11 for moment in (self.detected_at, self.resolved_at)):
            raise ValueError("detected_at and resolved_at must be Unix times in seconds")


def load(path: str | Path) -> Incident:
    """Raises CommandError, which names the file and why it cannot be shown."""
    try:
        document = decode(_Document, parse_document(read_regular(path, MOST_BYTES)))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except FormatError as error:
        raise CommandError(f"{path} is not an incident file that can be shown: {error}") from None
    known = {suspect.rank: suspect for suspect in document.ranks}
    verdict = document.verdict or Verdict(
        kind=document.kind,
        cause=document.cause,
        suspects=tuple(known.get(rank, Suspect(rank)) for rank in sorted(document.culprits)),
        timeout_seconds=document.timeout_seconds,
        summary=document.summary,
    )
    snapshot = document.snapshot or Snapshot(document.job, taken_at=document.detected_at, world_size=0)
    return Incident(document.detected_at, verdict, snapshot, document.resolved_at, document.outcome)
