"""A simulated rank that takes scripted steps, with the real pace tracker looking at it once a second."""

from collections import Counter
from dataclasses import replace

from train_exporter.model.events import StepEnd
from train_exporter.model.snapshot import Process, Rank
from train_exporter.tracking.pace import PaceTracker


class PacedRank:
    def __init__(self, number=0, limit=15.0):
        self.number, self.limit, self.tracker = number, limit, PaceTracker()
        self.now, self.stage, self.totals, self.phases = 0.0, 1, Counter(), Counter()
        self.slowdowns, self._ends, self._tick_at = [], [], 1.0

    def step(self, compute, *, batches=1, passes=1, samples=0, tokens=0, gc=0.0, queued=0.0, compiles=0, **phases):
        """`compute` and the other phases are in seconds. `gc` and `queued` are parts of `compute`."""
        phases["compute"] = compute
        self.now += sum(phases.values())
        self.phases.update(phases)
        work = {"batches": batches, "passes": passes, "samples": samples, "tokens": tokens}
        self.totals.update(steps=1, gc=gc, queued=queued, compiles=compiles, **work)
        self._ends.append(StepEnd(self.totals["steps"], self.now, *(self.totals[name] for name in work)))
        if self.now >= self._tick_at:
            self._tick_at = self.now + 1
            self.tracker.add(self.now, self.rank, self._ends[-127:], self.stage, 0.0, self.limit)
            self._ends = []
            self.slowdowns += filter(None, [self.tracker.slowdown(self.now)])

    def train(self, seconds, *steps):
        """Takes these steps in turn. Each is its seconds of compute, a dict for `step`, or a function giving either."""
        end = self.now + seconds
        while self.now < end:
            for step in steps:
                step = step() if callable(step) else step
                self.step(**step) if isinstance(step, dict) else self.step(step)
        return self

    @property
    def rank(self):
        totals = self.totals
        process = Process(100 + self.number, "running", cpu_seconds=0.0, run_queue_seconds=totals["queued"])
        counts = {"steps": totals["steps"], "gc_seconds": totals["gc"], "compiles": totals["compiles"]}
        rank = Rank(self.number, "gpu-7", phase_seconds=dict(self.phases), process=process, **counts)
        return replace(rank, slowdown=self.tracker.slowdown(self.now))
