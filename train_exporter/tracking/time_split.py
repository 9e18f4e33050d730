"""Splits one stretch of a node's wall time into productive time and losses.

A rank's wait for its peers is not a loss of its own kind. Part of it is communication, which the step needs. The rest
belongs to whatever the late rank was doing, and only what nothing else explains is put down to stragglers.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from train_exporter.model.snapshot import PastOp

CAUSES = ("checkpoint", "compile", "startup", "other", "input")
_USUAL_MARGIN = 1.5  # communication varies this much with nobody at fault
_LAG_STRETCHES = 3  # with steps in them, within which a wait is reported


class Stretch(NamedTuple):
    """What one rank did."""

    seconds: Mapping[str, float]  # by each of CAUSES, "compute" and "peers"
    steps: int = 0
    sporadic_input: bool = False  # a few of its batches were slow, and most were not


def communication_ratio(ops_by_rank: Sequence[Sequence[PastOp]]) -> float:
    """The share of the time in these ops that the last rank to arrive spent in them too."""
    durations: dict[object, list[float]] = defaultdict(list)
    for index, ops in enumerate(ops_by_rank):
        for op in ops:
            durations[op.group, op.position, index if op.op in ("send", "recv") else None].append(op.seconds)
    shared = [seconds for seconds in durations.values() if len(seconds) > 1]
    total = sum(map(sum, shared))
    return sum(min(seconds) * len(seconds) for seconds in shared) / total if total else 1.0


class Splitter:
    """Remembers a little, since a wait becomes known only some time after its cause."""

    def __init__(self) -> None:
        self._owed = dict.fromkeys(CAUSES, 0.0)  # waiting that each cause would explain
        self._leads = deque([dict.fromkeys(CAUSES, 0.0)], maxlen=_LAG_STRETCHES)
        self._stretches_since_stall = _LAG_STRETCHES
        # Time lost to stragglers that the GPUs have reported, less what has been booked. A barrier can show it first.
        self._unbooked = 0.0
        self._communication: deque[float] = deque(maxlen=120)  # seconds a step

    def split(self, ranks: Sequence[Stretch], ratio: float, runs_ahead: bool, whole_job: bool) -> dict[str, float]:
        """Adds up to the mean of the ranks' seconds. `ratio` is their `communication_ratio`."""
        columns = {name: [rank.seconds.get(name, 0.0) for rank in ranks] for name in (*CAUSES, "compute", "peers")}
        mean = {name: fmean(column) for name, column in columns.items()}
        lead = {name: max(max(column) - mean[name], 0.0) for name, column in columns.items()}
        steps = min(rank.steps for rank in ranks)
        for cause in CAUSES:
            self._owed[cause] += lead[cause]
            self._leads[-1][cause] += lead[cause]

        communication = min(*columns["peers"], mean["peers"] * (1.0 if runs_ahead else ratio))
        waiting = mean["peers"] - (communication if whole_job else self._usual(communication, steps))
        if runs_ahead:
            # On NCCL a waiting rank looks busy, but a job cannot outrun its latest rank.
            waiting = max(waiting, sum(lead[cause] for cause in CAUSES))
        in_steps = mean["compute"] + mean["peers"]
        waiting = min(max(waiting, 0.0), in_steps)

        split = {"productive": in_steps - waiting}
        for cause in CAUSES:
            explained = min(waiting, self._owed[cause])
            split[cause] = mean[cause] + explained
            waiting -= explained
            self._owed[cause] -= explained
        # Ranks whose batches are late in turn end up with equal totals, and yet each has held up all the others.
        in_turns = sum(rank.seconds.get("input", 0.0) for rank in ranks if rank.sporadic_input)
        in_turns = in_turns * (1 - 1 / len(ranks)) - lead["input"]
        explained = max(min(waiting - lead["compute"], in_turns), 0.0)
        split["input"] += explained
        waiting -= explained
        # What a straggler computes beyond the usual rank is lost on that rank too.
        surplus = max(min(mean["compute"] - median_low(columns["compute"]), waiting, split["productive"]), 0.0)
        split["stragglers"] = waiting + surplus if self._stretches_since_stall >= _LAG_STRETCHES else 0.0
        split["productive"] += waiting - split["stragglers"]
        if runs_ahead:
            self._book_reported(split)
        if steps:
            self._forget()
        return split

    def gpus_reported(self, straggling_seconds: float) -> None:
        """The GPU's clock tells of a step only after its end, so the loss is taken out of the stretches that follow."""
        if self._stretches_since_stall >= _LAG_STRETCHES:
            self._unbooked += straggling_seconds

    def stalled(self) -> None:
        """Waits that are reported just after a stall were part of it, and have been booked with it."""
        self._stretches_since_stall = 0

    def _book_reported(self, split: dict[str, float]) -> None:
        self._unbooked -= split["stragglers"]
        seconds = max(min(self._unbooked, split["productive"]), 0.0)
        self._unbooked -= seconds
        split["productive"] -= seconds
        split["stragglers"] += seconds

    def _forget(self) -> None:
        self._leads.append(dict.fromkeys(CAUSES, 0.0))
        self._owed = {cause: min(owed, sum(lead[cause] for lead in self._leads)) for cause, owed in self._owed.items()}
        self._unbooked = max(self._unbooked, self._unbooked / 2)  # what the GPUs never confirm fades
        self._stretches_since_stall += 1

    def _usual(self, seconds: float, steps: int) -> float:
        """When all ranks here wait longer than they usually do, the late one is on another node."""
        if steps:
            self._communication.append(seconds / steps)
        if not self._communication:
            return seconds
        return min(seconds, _USUAL_MARGIN * median(self._communication) * (steps + 1))
