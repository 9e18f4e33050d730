"""A short cut for the commonest untimed backward pass: DDP's buckets on one host backend, and nothing else.

It writes what the sampler's replay would, with all that stays the same worked out beforehand. Caches are cold after a
backward pass, so each call or object that is not touched saves about a microsecond.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING

from train_exporter.board.layout import ESTIMATED, GROUP_COMPLETED, GROUP_ENTERED, OP_SLOTS, OP_TOTALS
from train_exporter.board.vocabulary import BUCKET_BOUNDS
from train_exporter.probes.collectives.channels import Channel
from train_exporter.probes.collectives.op import Template

if TYPE_CHECKING:
    from train_exporter.probes.collectives.ledger import Ledger


def short_cut(ledger: Ledger, channel: Channel, used: int, templates: list[Template]) -> Callable[[float, float], bool]:
    """A function of a pass's start and end. It counts the pass if that fits the templates, and says whether it did."""
    slots, note_event, pending = ledger.slots, ledger.unwritten.append, ledger.pending
    count_as_waiting = ledger.recorder.count_as_waiting
    buckets = tuple(
        (op.kind, OP_TOTALS + op.kind * OP_SLOTS, op.size, sequences_in, seconds_in)
        for op, sequences_in, seconds_in in templates
    )

    def count(pass_began: float, now: float) -> bool:
        start = channel.segment_start
        if pending or channel.seen != start or (sequence := channel.sequence()) != start + used:
            return False
        began, first = now, start - channel.offset
        for kind, totals, size, sequences_in, seconds_in in buckets:
            if (began := pass_began + seconds_in) > now:
                began = now
            slots[totals] += size
            slots[totals + 2 + bisect_left(BUCKET_BOUNDS, now - began)] += 1.0
            slots[totals + 1] += now - began
            note_event((kind, began, now, channel.slot + ESTIMATED, first + sequences_in, size))
        channel.segment_start = channel.seen = sequence
        slots[channel.base + GROUP_ENTERED] = slots[channel.base + GROUP_COMPLETED] = channel.completed = first + used
        count_as_waiting(now - began, now)
        return True

    return count
