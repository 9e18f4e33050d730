"""Collectives: what has completed, and what each rank is waiting in."""

from __future__ import annotations

from typing import NamedTuple

from train_exporter.outputs.metrics.model import Buckets, Rows, View, rank_rows, rank_value
from train_exporter.snapshot import Rank

BOUNDS = (0.01, 0.1, 1.0)
MOST_OP_SERIES = 40
MOST_GROUPS = 4
LONG_WAIT_SECONDS = 5.0  # shorter waits come and go with every step


class Wait(NamedTuple):
    group: str
    op: str | None
    seconds: float
    timeout_seconds: float | None


def _waits(rank: Rank, compact: bool) -> list[Wait]:
    """One for each of a few groups: those with an unfinished op, oldest first, then the first ones made."""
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
    "Time from entering a collective to its end, waiting for peers included. The clock is device for an op that "
    "device_timing has timed, else host; on NCCL, host times are coarse and include the CPU's run-ahead.",
    "op",
    "clock",
)
def durations(rank: Rank, _: View) -> Rows:
    # An op takes 4 series without buckets. Past 5 kinds of op, the rarer ones, which come last, give theirs up.
    with_buckets = (MOST_OP_SERIES - 4 * len(rank.collectives)) // len(BOUNDS)
    for index, totals in enumerate(rank.collectives):
        clock, histogram = ("device", totals.device) if totals.device.count else ("host", totals.host)
        yield (totals.op, clock), Buckets.of(histogram, BOUNDS if index < with_buckets else ())


@rank_rows("train_collective_bytes_total", "counter", "Size of the tensors passed to collectives.", "op")
def sizes(rank: Rank, _: View) -> Rows:
    return (((totals.op,), totals.bytes) for totals in rank.collectives)


@rank_rows(
    "train_collective_waiting_seconds",
    "gauge",
    f"Age of a group's oldest unfinished op, or 0 and no op label. At most {MOST_GROUPS} groups, waiting ones first. "
    f"Compact mode keeps the oldest wait, once it has lasted {LONG_WAIT_SECONDS:.0f} s.",
    "group",
    "op",
    compact="reduced",
)
def waiting(rank: Rank, view: View) -> Rows:
    return (((wait.group, wait.op), wait.seconds) for wait in _waits(rank, view.compact))


@rank_rows(
    "train_collective_timeout_seconds",
    "gauge",
    "The timeout that really applies. Its labels match those of train_collective_waiting_seconds.",
    "group",
    "op",
    compact="reduced",
)
def timeouts(rank: Rank, view: View) -> Rows:
    return (((wait.group, wait.op), wait.timeout_seconds) for wait in _waits(rank, view.compact))


METRICS = (
    durations,
    sizes,
    rank_value(
        "train_collective_timed_ratio",
        "gauge",
        "Share of recent steps in which ops issued from C++ were timed. In the others they are estimated.",
        lambda rank: rank.timed_ratio if rank.collectives else None,
    ),
    rank_value(
        "train_collectives_pending",
        "gauge",
        "Ops that a live rank has entered and that have not finished.",
        lambda rank: len(rank.pending) if rank.live and (rank.groups or rank.pending) else None,
    ),
    waiting,
    timeouts,
)
