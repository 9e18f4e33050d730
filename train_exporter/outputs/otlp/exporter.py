"""What the watcher holds when OTLP is on. Its tick only leaves references here; threads of ours do the rest."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.otlp_settings import SIGNALS, Config, Signal, option
from train_exporter.outputs.metrics.catalog import collect
from train_exporter.outputs.otlp.following import Follower, Tick
from train_exporter.outputs.otlp.forks import guard_forks
from train_exporter.outputs.otlp.sending import FILE_OPTIONS, Collected, MetricSender, Sender, SpanSender
from train_exporter.settings import Settings
from train_exporter.system.terminal import printable

if TYPE_CHECKING:
    from train_exporter.watcher.job.member import Member
    from train_exporter.watcher.session import Session

FLUSH_SECONDS = 2.0


class Otlp:
    def __init__(self, config: Config, session: Session, settings: Settings, first: Member) -> None:
        self._config, self._session, self._settings = config, session, settings
        self._reporting = threading.Lock()
        self._problems: dict[Signal, str | None] = {}
        self._late_problems: list[str] = []
        self._tick: Tick | None = None
        self._deadline: float | None = None  # set while the job is over
        self._push_at, self._pushed = 0.0, Verdict().gist
        job, instance = session.job, [session.job.host, session.job.name]
        if settings.serve == "rank":
            instance.append(str(first.pid))
            guard_forks()
        else:
            _resolve_files(first.pid)
        resource = {
            "service.name": "train-exporter",
            "service.instance.id": printable("/".join(instance)),
            "host.name": printable(job.host),
        }
        self._senders: list[Sender] = []
        self._follower: Follower | None = None
        self._metrics: MetricSender | None = None
        if protocol := config.protocols.get("traces"):
            self._senders.append(spans := SpanSender(protocol, resource, self._report, config.queue_spans))
            self._follower = Follower(session.launch, config.trace_ratio, spans.put, session.health)
        if protocol := config.protocols.get("metrics"):
            self._metrics = MetricSender(protocol, resource, self._report, self._collect)
            self._senders.append(self._metrics)
        for sender in self._senders:
            sender.start()

    def tick(self, snapshot: Snapshot, verdict: Verdict, now: float) -> None:
        if any(rank.live for rank in snapshot.ranks):
            self._deadline = None
        if self._deadline is not None:
            return
        self._tick = Tick(now, snapshot, verdict, {member.number or 0: member for member in self._session.job.ranks})
        if self._follower:
            self._follower.tell(self._tick)
        news = (*verdict.gist, verdict.page_due, sum(rank.live for rank in snapshot.ranks))
        if self._metrics and (now >= self._push_at or news != self._pushed):
            self._push_at, self._pushed = now + self._config.metric_interval_seconds - 0.05, news
            self._metrics.push()

    def job_over(self) -> None:
        """Begins the last flush, and returns at once."""
        if self._deadline is None:
            self._deadline = time.monotonic() + FLUSH_SECONDS
            if self._follower:
                last = self._tick or Tick(0.0, Snapshot(""), Verdict(), {})
                self._follower.tell(last._replace(last=True))
            if self._metrics:
                self._metrics.push()

    def flush(self) -> list[str]:
        """Waits for the last flush. Returns the first problem, if that came too late for the job's stderr."""
        self.job_over()
        deadline = self._deadline or 0.0
        if self._follower:
            self._follower.drained.wait(deadline - time.monotonic())
        for sender in self._senders:
            sender.flush(deadline)
        problems, self._late_problems = self._late_problems, []
        return problems

    def close(self) -> None:
        self.flush()
        if self._follower:
            self._follower.stopped = True
        for sender in self._senders:
            sender.stop()

    def _report(self, signal: Signal, problem: str | None, dropped: int) -> None:
        health, job = self._session.health, self._session.job
        with self._reporting:
            self._problems[signal] = problem
            if dropped:
                job.otlp_dropped[signal] = job.otlp_dropped.get(signal, 0) + dropped
            if problem:
                line = f"cannot send {signal} over OTLP, and training goes on: {problem[:400]}"
                if "otlp" not in health.errors and job.members and all(member.ended_at for member in job.members):
                    self._late_problems.append(line)
                    health.up["otlp"], health.errors["otlp"] = False, 1
                else:
                    health.failed("otlp", line)
            elif not dropped and not any(self._problems.values()):
                health.worked("otlp")

    def _collect(self) -> tuple[int, Collected]:
        snapshot, verdict = self._session.observe(False)
        return snapshot.attempt, collect(snapshot, verdict, self._settings.compact)


def _resolve_files(pid: int) -> None:
    """The watcher does not share the job's working directory."""
    for signal in SIGNALS:
        for name in FILE_OPTIONS:
            variable, path = option(os.environ, signal, name)
            if path and not os.path.isabs(path):
                with suppress(OSError):
                    os.environ[variable] = os.path.join(os.readlink(f"/proc/{pid}/cwd"), path)
