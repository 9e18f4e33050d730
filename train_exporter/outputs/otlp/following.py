"""The thread that reads the ranks' rings, and hands on the spans of each attempt and each stall."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from train_exporter.board.layout import RING_EVENTS
from train_exporter.launch.identity import Launch
from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.otlp.ids import Run
from train_exporter.outputs.otlp.spans import Span
from train_exporter.outputs.otlp.tracer import Tracer

if TYPE_CHECKING:
    from train_exporter.system.health import Health
    from train_exporter.watcher.job.member import Member

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 0.5  # shorter while rings fill fast
_STACK_PATIENCE_SECONDS = 3.0
_SHARED_BY_NODES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE")


class Tick(NamedTuple):
    at: float
    snapshot: Snapshot
    verdict: Verdict
    members: dict[int, Member]
    last: bool = False  # the job is over


class Follower:
    def __init__(self, launch: Launch, ratio: float | None, put: Callable[[list[Span]], None], health: Health) -> None:
        self._launch, self._ratio, self._put, self._health = launch, ratio, put, health
        self._ticks: deque[Tick] = deque(maxlen=64)
        self._wake, self.drained = threading.Event(), threading.Event()
        self._tracer: Tracer | None = None
        self._generation = 0
        self._stall_since: float | None = None
        self._stall_sent = self.stopped = False
        threading.Thread(target=self._run, name="train-exporter-otlp-rings", daemon=True).start()

    def tell(self, tick: Tick) -> None:
        self.drained.clear()
        self._ticks.append(tick)
        self._wake.set()

    def _run(self) -> None:
        pause, filled = _LEAST_PAUSE_SECONDS, 0
        while not self.stopped:
            self._wake.wait(pause)
            self._wake.clear()
            with self._health.guard("tracing"):
                while self._ticks:
                    self._take(self._ticks.popleft())
                if self._tracer is not None:
                    filled = self._tracer.read()
                    self._put(self._tracer.finished(time.monotonic()))
            pause = min(
                max(pause * (0.5 if filled > RING_EVENTS / 4 else 1.2), _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS
            )

    def _take(self, tick: Tick) -> None:
        if tick.members:
            if self._tracer is not None and not self._tracer.follows_any(tick.members):
                self._end_attempt()
            tracer = self._tracer = self._tracer or Tracer(self._run_of(tick), self._ratio)
            tracer.follow(self._run_of(tick), tick.members, tick.snapshot.ranks, tick.at)
            if self._stall_is_due(tick):
                tracer.read()
                self._put(tracer.finished(tick.at, everything=True))
                self._put(tracer.stalled(tick.snapshot.ranks, tick.verdict, tick.at))
        if tick.last:
            self._end_attempt()
            self.drained.set()

    def _end_attempt(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            self._generation += 1
            self._stall_since, self._stall_sent = None, False
            tracer.read()
            self._put(tracer.finished(time.monotonic(), everything=True) + tracer.tail())

    def _run_of(self, tick: Tick) -> Run:
        snapshot, identity = tick.snapshot, next(iter(tick.members.values())).identity
        launch = [os.environ.get(name, "") for name in _SHARED_BY_NODES]
        if (identity.get("local_size") or 1) == snapshot.world_size:
            launch.append(self._launch.key)
        if not self._launch.multi_node and not snapshot.attempt:  # one script may start several jobs in turn
            launch.append(str(self._generation))
        return Run(snapshot.job, snapshot.attempt, snapshot.world_size, " ".join(launch))

    def _stall_is_due(self, tick: Tick) -> bool:
        """Once for each stall, when the culprit's line is known or will not be."""
        verdict = tick.verdict
        if not verdict.is_stoppage:
            self._stall_since, self._stall_sent = None, False
            return False
        self._stall_since = self._stall_since or tick.at
        placed = verdict.kind == "dead" or all(suspect.where for suspect in verdict.suspects)
        due = not self._stall_sent and (placed or tick.last or tick.at - self._stall_since > _STACK_PATIENCE_SECONDS)
        self._stall_sent |= due
        return due
