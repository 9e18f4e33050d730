"""The thread that reads the ranks' events, and hands on the spans of each attempt and each stall."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from train_exporter.model.vocabulary import RING_EVENTS
from train_exporter.outputs.otlp.ids import Run
from train_exporter.outputs.otlp.inputs import Origin, Tick
from train_exporter.outputs.otlp.spans import Span
from train_exporter.outputs.otlp.tracer import Tracer
from train_exporter.system.health import Health
from train_exporter.system.threads import UnlistedThread

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.05, 0.5  # shorter while the ranks' rings of events fill fast
_STACK_PATIENCE_SECONDS = 3.0
_SHARED_BY_NODES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE")


class Follower:
    def __init__(self, origin: Origin, ratio: float | None, put: Callable[[list[Span]], None], health: Health) -> None:
        self._origin, self._ratio, self._put, self._health = origin, ratio, put, health
        self._ticks: deque[tuple[Tick | None, bool]] = deque(maxlen=64)  # each with whether the job is over
        self._latest: Tick | None = None
        self._wake, self.drained = threading.Event(), threading.Event()
        self._tracer: Tracer | None = None
        self._generation = 0
        self._stall_since: float | None = None
        self._stall_sent = self._stopped = False
        UnlistedThread(self._run)

    def tell(self, tick: Tick | None, last: bool = False) -> None:
        self.drained.clear()
        self._latest = tick
        self._ticks.append((tick, last))
        self._wake.set()

    def job_over(self) -> None:
        self.tell(self._latest, last=True)

    def stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        pause, filled = _LEAST_PAUSE_SECONDS, 0
        while not self._stopped:
            self._wake.wait(pause)
            self._wake.clear()
            with self._health.guard("tracing"):
                while self._ticks:
                    self._take(*self._ticks.popleft())
                if self._tracer is not None:
                    filled = self._tracer.read()
                    self._put(self._tracer.finished(time.monotonic()))
            pause *= 0.5 if filled > RING_EVENTS / 4 else 1.2
            pause = min(max(pause, _LEAST_PAUSE_SECONDS), _MOST_PAUSE_SECONDS)

    def _take(self, tick: Tick | None, last: bool) -> None:
        if tick and tick.readers:
            if self._tracer is not None and not self._tracer.follows_any(tick.readers):
                self._end_attempt()
            tracer = self._tracer = self._tracer or Tracer(self._run_of(tick), self._ratio)
            tracer.follow(self._run_of(tick), tick.readers, tick.snapshot.ranks, tick.at)
            if self._stall_is_due(tick, last):
                tracer.read()
                self._put(tracer.finished(tick.at, everything=True))
                self._put(tracer.stalled(tick.snapshot.ranks, tick.verdict, tick.at))
        if last:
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
        """All nodes must derive the same trace ids, so this uses only what each of them knows."""
        snapshot, launch = tick.snapshot, [os.environ.get(name, "") for name in _SHARED_BY_NODES]
        if tick.local_size == snapshot.world_size:
            launch.append(self._origin.launch_key)
        if not self._origin.multi_node and not snapshot.attempt:  # one script may start several jobs in turn
            launch.append(str(self._generation))
        return Run(snapshot.job, snapshot.attempt, snapshot.world_size, " ".join(launch))

    def _stall_is_due(self, tick: Tick, last: bool) -> bool:
        """True once for each stall: when the culprit's line of code is known, or has been awaited long enough."""
        verdict = tick.verdict
        if not verdict.is_stoppage:
            self._stall_since, self._stall_sent = None, False
            return False
        self._stall_since = self._stall_since or tick.at
        placed = verdict.kind == "dead" or all(suspect.where for suspect in verdict.suspects)
        due = not self._stall_sent and (placed or last or tick.at - self._stall_since > _STACK_PATIENCE_SECONDS)
        self._stall_sent |= due
        return due
