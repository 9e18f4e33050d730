"""A watcher's work for one job, once the first rank has told it the settings."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from train_exporter.diagnosis.judge import diagnose
from train_exporter.launch.identity import Launch
from train_exporter.launch.job_names import digest
from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.http.access import SecurityError
from train_exporter.outputs.http.endpoint import Endpoint
from train_exporter.outputs.otlp.start import start_otlp
from train_exporter.outputs.report.closing import closing_lines
from train_exporter.settings import DEFAULT_PORT, Settings
from train_exporter.system import sockets
from train_exporter.system.health import Health
from train_exporter.system.terminal import printable
from train_exporter.tracking.time_split import communication_ratio
from train_exporter.watcher.console import Console
from train_exporter.watcher.job.local_job import LocalJob
from train_exporter.watcher.job.member import Member
from train_exporter.watcher.ports import Port
from train_exporter.watcher.responder import Responder

if TYPE_CHECKING:
    from train_exporter.outputs.discovery import DiscoveryEntry


class Session:
    def __init__(self, launch: Launch, settings: Settings, first: Member, console: Console) -> None:
        self.launch, self._settings, self._console = launch, settings, console
        self.lock = threading.RLock()  # scrapes read the job from the server's threads
        self.health = Health(console.write)
        self.name_claim: socket.socket | None = None
        self.job = LocalJob(settings.job or self._unique_name(), launch, settings, self.health)
        self.responder = Responder(self.job, settings, self.health, console)
        self.endpoint = Endpoint(settings, self.health, self.observe)
        identity = first.identity
        offset = identity.get("local_rank") or 0 if settings.serve == "rank" else 0
        if settings.serve == "rank" and identity.get("local_rank") is None and not launch.multi_node:
            offset = identity.get("rank") or 0
        self.port = Port(settings, launch, offset, self.health)
        self._may_serve = True
        self._discovery: DiscoveryEntry | None = None
        self._otlp = start_otlp(self, settings, first)

    def _unique_name(self) -> str:
        """A scheduler's name is shared by all runs in one allocation or pod, yet each run is a job."""
        name = self.launch.job
        if self.launch.multi_node or self._settings.serve == "rank":
            return name
        try:
            self.name_claim = sockets.listen(f"name/{digest(name)}")
        except OSError:
            return f"{name}-{digest(self.launch.key)[:6]}"
        return name

    def admit(self, member: Member, attempt: int, since: float) -> None:
        with self.lock:
            if self.job.is_restart(attempt, since):
                self.responder.restarted(self.job.snapshot(time.monotonic()))
                self.job.restart(attempt)
            self.job.add(member)

    def observe(self, detailed: bool) -> tuple[Snapshot, Verdict]:
        with self.lock:
            return self.job.snapshot(time.monotonic(), detailed), self.responder.tracker.verdict

    def tick(self) -> bool:
        """True while something looks wrong, which is worth a closer look."""
        self._serve()
        with self.lock, self.health.guard("diagnosis"):
            self.job.refresh(now := time.monotonic())
            snapshot = self.job.snapshot(now, record=True)
            verdict = diagnose(snapshot)
            self.job.evidence.gather(self.job.ranks, snapshot.ranks, verdict, now)
            self.responder.update(snapshot, verdict, now)
            self._account(snapshot, now)
        return self.job.evidence.suspicious and self.responder.tracker.open is None

    def _account(self, snapshot: Snapshot, now: float) -> None:
        with self.health.guard("goodput"):
            ratio = communication_ratio([member.last_ops(now, most=16) for member in self.job.ranks])
            self.job.goodput.update(snapshot, self.responder.tracker.verdict, now, ratio)
        if self._otlp is not None:
            self._otlp.tick(snapshot, self.responder.tracker.verdict, now)

    def last_words(self, summary: bool = True) -> list[str]:
        """To print when the job is over. Waits for the last OTLP flush, for at most 2 s."""
        problems = self._otlp.flush() if self._otlp else []
        return problems + (closing_lines(self.observe(False)[0]) if summary else [])

    def _serve(self) -> None:
        if self._may_serve:
            try:
                self.port.open(self.endpoint, time.monotonic(), self._announce)
            except SecurityError as error:
                self._may_serve = False
                self.health.failed("listen", f"nothing is served, and training goes on: {error}")

    def _announce(self) -> None:
        settings, port = self._settings, self.port.number or DEFAULT_PORT
        host = self.job.host if self.port.host in ("", "0.0.0.0", "::") else self.port.host
        url = f"http{'s' if settings.tls_cert else ''}://{f'[{host}]' if ':' in host else host}:{port}/"
        # One line for the job, and one for each node that is not where Prometheus would look.
        moved = settings.listen is None and settings.serve == "node" and port != DEFAULT_PORT
        if moved or any((member.identity.get("rank") or 0) == 0 for member in self.job.members):
            self._console.write(f"train-exporter: watching job {printable(self.job.name)} at {url}")
        if settings.discovery_dir:
            from train_exporter.outputs.discovery import DiscoveryEntry

            if settings.listen is None and host == "127.0.0.1":
                self._console.write(
                    "train-exporter: other machines cannot scrape that, unless you set `--listen 0.0.0.0`"
                )
            self._discovery = DiscoveryEntry(settings.discovery_dir, self.health)
            self._discovery.publish(self.job.name, host, port, settings.tls_cert is not None)

    def job_over(self) -> None:
        with self.lock, self.health.guard("diagnosis"):
            self.responder.job_over(self.job.snapshot(time.monotonic()))
        if self._otlp is not None:
            self._otlp.job_over()

    def withdraw(self) -> None:
        if self._discovery is not None:
            self._discovery.withdraw(1.0)
            self._discovery = None

    def close(self, flush_seconds: float) -> None:
        self.endpoint.close()
        for claim in (self.port.sign, self.name_claim):
            if claim is not None:
                with suppress(OSError):
                    claim.close()
        self.job.gpus.stop()
        self.withdraw()
        self.responder.flush(flush_seconds)
        if self._otlp is not None:
            self._otlp.close()
