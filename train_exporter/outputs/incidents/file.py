"""Saves each incident as one JSON file. `reading.py` reads them back."""

import os
import re
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from train_exporter.model.incident import Incident
from train_exporter.model.snapshot import Rank
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.codec import dump_document, encode
from train_exporter.outputs.report.facts import culprits_first
from train_exporter.system.files import slug, write_atomically
from train_exporter.system.health import Health
from train_exporter.system.retry_queue import DeliveryError, RetryQueue

MOST_FILES = 50  # for each job and host
MOST_BYTES = 4 << 20


class IncidentStore:
    def __init__(self, directory: str | Path, health: Health) -> None:
        self._directory = Path(directory)
        self._host = socket.gethostname()
        self._queue = RetryQueue("incidents", health)

    def save(self, incident: Incident) -> None:
        """Never blocks. A later call with the same `detected_at` rewrites the file."""
        self._queue.put(incident.detected_at, lambda: self._write(incident))

    def flush(self, seconds: float) -> bool:
        return self._queue.flush(seconds)

    def path_for(self, incident: Incident) -> Path:
        seconds, microseconds = divmod(round(incident.detected_at * 1e6), 1_000_000)
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
        return self._directory / f"{self._prefix(incident.snapshot.job)}_{stamp}.{microseconds:06}Z.json"

    def _prefix(self, job: str) -> str:
        # Different names can have the same slug, and we must never prune another job's files.
        owner = zlib.crc32(repr((job, self._host, os.getuid())).encode())
        return f"{slug(job)}_{slug(self._host, 32)}_{owner:08x}"

    def _write(self, incident: Incident) -> None:
        path = self.path_for(incident)
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, dump(incident), 0o600)
        except OSError as error:
            raise DeliveryError(
                f"cannot save the incident in {self._directory} ({error.strerror}); "
                "will keep trying. Set incident_dir to a folder that can be written"
            ) from None
        self._prune(self._prefix(incident.snapshot.job), path.name)

    def _prune(self, prefix: str, current: str) -> None:
        """Keeps the newest files and the very first, because the first incident often explains the rest."""
        ours = re.compile(re.escape(prefix) + r"_\d{8}T\d{6}\.\d{6}Z\.json")
        with suppress(OSError):
            names = sorted(name for name in os.listdir(self._directory) if ours.fullmatch(name) and name != current)
            for name in names[1 : max(len(names) + 2 - MOST_FILES, 0)]:
                (self._directory / name).unlink(missing_ok=True)


def public_fields(incident: Incident) -> dict[str, object]:
    """The fields that scripts may rely on, in incident files and webhook messages alike."""
    return {
        "job": incident.snapshot.job,
        "detected_at": incident.detected_at,
        "resolved_at": incident.resolved_at,
        **verdict_fields(incident.verdict),
        "outcome": incident.outcome,
    }


def verdict_fields(verdict: Verdict) -> dict[str, object]:
    return {
        "kind": verdict.kind,
        "cause": verdict.cause,
        "culprits": sorted(verdict.culprits),
        "timeout_seconds": encode(verdict.timeout_seconds),
        "summary": verdict.summary,
        "ranks": [{"rank": each.rank, "host": each.host, "where": encode(each.where)} for each in verdict.suspects],
    }


def dump(incident: Incident) -> bytes:
    """The file's content, with as much of the evidence as fits in `MOST_BYTES`."""
    head = public_fields(incident) | {"verdict": encode(incident.verdict)}
    for ranks in _shrinking(culprits_first(incident.snapshot, incident.verdict)):
        snapshot = replace(incident.snapshot, ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)))
        if len(data := dump_document(head | {"snapshot": encode(snapshot)})) <= MOST_BYTES:
            return data
    return dump_document(public_fields(incident))


def _shrinking(ranks: list[Rank]) -> Iterator[list[Rank]]:
    """Yields ever smaller versions of the ranks. Those at the front of the list keep their detail longest."""
    if len(ranks) <= 256:
        yield ranks
        yield ranks[:4] + [replace(rank, timeline=()) for rank in ranks[4:]]
    yield ranks[:4] + [_without_detail(rank) for rank in ranks[4:1024]]
    yield ranks[:1] + [_without_detail(rank) for rank in ranks[1:256]]
    yield [_without_detail(rank) for rank in ranks[:16]]


def _without_detail(rank: Rank) -> Rank:
    process, failure = rank.process, rank.failure
    if process:
        process = replace(process, threads=(), profile=(), stacks_missing="left out of the file, for size")
    if failure:
        failure = replace(failure, message=failure.message[:500], frames=failure.frames[:10])
    rank = replace(rank, process=process, failure=failure, last_ops=rank.last_ops[-3:])
    return replace(rank, workers=(), awaited_worker=None, timeline=(), recent_intervals=())
