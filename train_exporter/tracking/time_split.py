"""Splits the wall time between two of the watcher's ticks into the categories of goodput.

A rank's wait for its peers is no category. Part of it is communication, which the step needs. The rest belongs to the
overhead that the late rank was in, such as a checkpoint. Only what nothing else explains is put down to stragglers.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from train_exporter.model.snapshot import PastOp

_OVERHEADS = ("checkpoint", "compile", "startup", "other", "input")
_USUAL_MARGIN = 1.5  # communication varies this much with nobody at fault
_LAG_TICKS = 3  # a wait is reported within this many ticks that have steps


class RankTime(NamedTuple):
    """What one rank did between two ticks."""

    seconds: Mapping[str, float]  # by each of _OVERHEADS, "compute" and "peers"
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
    """Remembers the last few ticks, since a wait becomes known only some time after the delay that caused it."""

    def __init__(self) -> None:
        self._explainable = dict.fromkeys(_OVERHEADS, 0.0)  # how much waiting each overhead could still explain
        # For each recent tick and overhead, how much longer the worst rank spent in it than the mean rank.
        self._leads = deque([dict.fromkeys(_OVERHEADS, 0.0)], maxlen=_LAG_TICKS)
        self._ticks_since_stall = _LAG_TICKS
        # Time lost to stragglers that the GPUs have reported, less what has been booked. A barrier can show it first.
        self._unbooked = 0.0
        self._communication: deque[float] = deque(maxlen=120)  # seconds for each step

    def split(self, ranks: Sequence[RankTime], ratio: float, runs_ahead: bool, whole_job: bool) -> dict[str, float]:
        """The parts add up to the mean of the ranks' seconds. `ratio` is their `communication_ratio`."""
        columns = {name: [rank.seconds.get(name, 0.0) for rank in ranks] for name in (*_OVERHEADS, "compute", "peers")}
        mean = {name: fmean(column) for name, column in columns.items()}
        lead = {name: max(max(column) - mean[name], 0.0) for name, column in columns.items()}
        steps = min(rank.steps for rank in ranks)
        for overhead in _OVERHEADS:
            self._explainable[overhead] += lead[overhead]
            self._leads[-1][overhead] += lead[overhead]

        communication = min(*columns["peers"], mean["peers"] * (1.0 if runs_ahead else ratio))
        waiting = mean["peers"] - (communication if whole_job else self._usual(communication, steps))
        if runs_ahead:
            # On NCCL a waiting rank looks busy, but a job cannot outrun its latest rank.
            waiting = max(waiting, sum(lead[overhead] for overhead in _OVERHEADS))
        in_steps = mean["compute"] + mean["peers"]
        waiting = min(max(waiting, 0.0), in_steps)

        split = {"productive": in_steps - waiting}
        for overhead in _OVERHEADS:
            explained = min(waiting, self._explainable[overhead])
            split[overhead] = mean[overhead] + explained
            waiting -= explained
            self._explainable[overhead] -= explained
        # Ranks whose batches are late in turn end up with equal totals, and yet each has held up all the others.
        in_turns = sum(rank.seconds.get("input", 0.0) for rank in ranks if rank.sporadic_input)
        in_turns = in_turns * (1 - 1 / len(ranks)) - lead["input"]
        explained = max(min(waiting - lead["compute"], in_turns), 0.0)
        split["input"] += explained
        waiting -= explained
        # What a straggler computes beyond the usual rank is lost on that rank too.
        surplus = max(min(mean["compute"] - median_low(columns["compute"]), waiting, split["productive"]), 0.0)
        split["stragglers"] = waiting + surplus if self._ticks_since_stall >= _LAG_TICKS else 0.0
        split["productive"] += waiting - split["stragglers"]
        if runs_ahead:
            self._book_reported(split)
        if steps:
            self._forget()
        return split

    def gpus_reported(self, straggling_seconds: float) -> None:
        """The GPU's clock tells of a step only after its end, so this time is taken out of the ticks that follow."""
        if self._ticks_since_stall >= _LAG_TICKS:
            self._unbooked += straggling_seconds

    def stalled(self) -> None:
        """Waits that are reported just after a stall were part of it, and have been booked with it."""
        self._ticks_since_stall = 0

    def _book_reported(self, split: dict[str, float]) -> None:
        self._unbooked -= split["stragglers"]
        seconds = max(min(self._unbooked, split["productive"]), 0.0)
        self._unbooked -= seconds
        split["productive"] -= seconds
        split["stragglers"] += seconds

    def _forget(self) -> None:
        self._leads.append(dict.fromkeys(_OVERHEADS, 0.0))
        self._explainable = {
            overhead: min(explainable, sum(lead[overhead] for lead in self._leads))
            for overhead, explainable in self._explainable.items()
        }
        self._unbooked = max(self._unbooked, self._unbooked / 2)  # what the GPUs never confirm fades
        self._ticks_since_stall += 1

    def _usual(self, seconds: float, steps: int) -> float:
        """Caps communication at the usual. When all ranks here wait longer, the late one is on another node."""
        if steps:
            self._communication.append(seconds / steps)
        if not self._communication:
            return seconds
        return min(seconds, _USUAL_MARGIN * median(self._communication) * (steps + 1))
