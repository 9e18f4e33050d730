"""Collectives: what has completed, and what each rank is waiting in."""

from collections.abc import Callable
from typing import NamedTuple

from train_exporter.model.snapshot import Rank
from train_exporter.outputs.metrics.model import Buckets, Metric, Rows, View, rank_rows, rank_value

BOUNDS = (0.01, 0.1, 1.0)
# A rank may have 120 series, and the other metrics leave these. Timing the GPU adds counters, and so leaves fewer.
MOST_OP_SERIES, MOST_OP_SERIES_ON_DEVICE = 40, 37
MOST_GROUPS = 4
LONG_WAIT_SECONDS = 5.0  # shorter waits come and go with every step


class Wait(NamedTuple):
    group: str
    op: str | None
    seconds: float
    timeout_seconds: float | None


def _waits(rank: Rank, compact: bool) -> list[Wait]:
    """A wait for each of a few groups: those with an unfinished op, oldest first, then the first ones made."""
    if not rank.live:
        return []
    timeouts = {group.name: group.timeout_seconds for group in rank.groups}
    waits: dict[str, Wait] = {}
    if call := rank.rendezvous:
        waits["rendezvous"] = Wait("rendezvous", call.call, call.age_seconds, call.timeout_seconds)
    for op in rank.pending:
        waits.setdefault(op.group, Wait(op.group, op.op, op.age_seconds, op.timeout_seconds or timeouts.get(op.group)))
    if compact:
        return [wait for wait in waits.values() if wait.seconds >= LONG_WAIT_SECONDS][:1]
    for group in rank.groups[:MOST_GROUPS]:
        if group.readable:
            waits.setdefault(group.name, Wait(group.name, None, 0.0, group.timeout_seconds))
    return list(waits.values())[:MOST_GROUPS]


@rank_rows(
    "train_collective_duration_seconds",
    "histogram",
    "Time in a collective, waiting for peers included. Clock host has every op, from its call until its end is seen; "
    "on NCCL that is coarse and includes the CPU's run-ahead. Clock device has the GPU's times for a sample of the "
    "same ops, so never add the two.",
    "op",
    "clock",
)
def durations(rank: Rank, _: View) -> Rows:
    clocks = [(totals.op, "device", totals.device) for totals in rank.collectives if totals.device.count]
    clocks += [(totals.op, "host", totals.host) for totals in rank.collectives]
    # Without buckets a histogram takes 3 series, and an op's bytes take one. Buckets go to as many of the histograms as
    # there is room for, in the order above: the device's first, and the rarer ops last.
    budget = MOST_OP_SERIES_ON_DEVICE if rank.device else MOST_OP_SERIES
    with_buckets = (budget - 3 * len(clocks) - len(rank.collectives)) // len(BOUNDS)
    for index, (op, clock, histogram) in enumerate(clocks):
        yield (op, clock), Buckets.of(histogram, BOUNDS if index < with_buckets else ())


@rank_rows("train_collective_bytes_total", "counter", "Size of the tensors passed to collectives.", "op")
def sizes(rank: Rank, _: View) -> Rows:
    return (((totals.op,), totals.bytes) for totals in rank.collectives)


def _of_waits(name: str, help: str, read: Callable[[Wait], float | None]) -> Metric:
    def rows(rank: Rank, view: View) -> Rows:
        return (((wait.group, wait.op), read(wait)) for wait in _waits(rank, view.compact))

    return Metric(name, "gauge", help, ("group", "op"), "reduced", of_rank=rows)


METRICS = (
    durations,
    sizes,
    rank_value(
        "train_collective_timed_ratio",
        "gauge",
        "Share of recent steps that were timed. Only the GPU's clock leaves any out, to keep its cost low.",
        lambda rank: rank.timed_ratio if rank.collectives or rank.device else None,
    ),
    rank_value(
        "train_collectives_pending",
        "gauge",
        "Ops that a live rank has entered and that have not finished.",
        lambda rank: len(rank.pending) if rank.live and (rank.groups or rank.pending) else None,
    ),
    _of_waits(
        "train_collective_waiting_seconds",
        f"Age of a group's oldest unfinished op, or 0 and no op label. At most {MOST_GROUPS} groups, waiting ones "
        f"first. Compact mode keeps the oldest wait, once it has lasted {LONG_WAIT_SECONDS:.0f} s.",
        lambda wait: wait.seconds,
    ),
    _of_waits(
        "train_collective_timeout_seconds",
        "The timeout that really applies. Its labels match those of train_collective_waiting_seconds.",
        lambda wait: wait.timeout_seconds,
    ),
)
