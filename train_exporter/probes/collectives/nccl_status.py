"""Finds NCCL's completions in its recorder's status: for each group, the last op enqueued and the last completed.

Collectives and send/recv are numbered apart but share the status, and ops on different streams end in any order. So
an op is taken to be over once a later one is, and the diagnosis checks that against the peers' records.
"""

from __future__ import annotations

from time import thread_time
from typing import TYPE_CHECKING

from train_exporter.board.layout import GROUP_READABLE
from train_exporter.board.vocabulary import SEND
from train_exporter.probes.collectives import flight_recorder
from train_exporter.probes.collectives.channels import Channel
from train_exporter.probes.collectives.device_timing import DeviceTimer
from train_exporter.probes.collectives.op import Op

if TYPE_CHECKING:
    from train_exporter.probes.collectives.ledger import Ledger
    from train_exporter.probes.exporter import Exporter

# A dump holds the GIL and spells out every group's members, so a very large job is asked less often.
_GIL_SHARE, _LONGEST_PERIOD_SECONDS = 0.002, 1.0
_NOTHING_YET = (-1, -1)


class NcclStatus:
    def __init__(self, exporter: Exporter, ledger: Ledger) -> None:
        self._torch, self._ledger = exporter.torch, ledger
        self._timer = DeviceTimer(exporter.torch, ledger.board) if exporter.settings.device_timing else None
        self._status: dict[str, tuple[int, int]] = {}
        self._ambiguous: dict[str, tuple[int, int]] = {}
        self._due_at = 0.0

    def numbers(self, channel: Channel) -> tuple[int, int]:
        return self._status.get(channel.recorder_id or "", _NOTHING_YET)

    def settle(self, channels: list[Channel], now: float, last_time: bool = False) -> bool:
        """Finishes the ops that are over. False if the status was not read."""
        # Taken before the status, so that the status covers all of them.
        launched: dict[Channel, list[Op]] = {channel: [] for channel in channels}
        for op in list(self._ledger.pending):
            if op.launched and op.channel in launched:
                launched[op.channel].append(op)
        before, moved = self._status, False
        if read := (last_time or now >= self._due_at) and self._is_safe_and_useful(launched):
            began = thread_time()
            self._status = flight_recorder.status(self._torch, "nccl")
            self._due_at = now + min((thread_time() - began) / _GIL_SHARE, _LONGEST_PERIOD_SECONDS)
            moved = any(numbers[1] != before.get(uid, _NOTHING_YET)[1] for uid, numbers in self._status.items())
        for channel, ops in launched.items():
            if read and channel.recorder_id is not None:
                self._follow(channel, ops, before.get(channel.recorder_id, _NOTHING_YET)[1], now)
            if not channel.readable:
                self._ledger.slots[channel.base + GROUP_READABLE] = 0
                for op in ops:
                    self._ledger.finish(op, now)
        if self._timer is not None:
            idle = not any(op.channel in launched for op in list(self._ledger.pending))
            self._timer.poll(now, moved, idle, last_time)
        return read

    def _is_safe_and_useful(self, launched: dict[Channel, list[Op]]) -> bool:
        """The recorder adds to its maps while a group is set up, under no lock that a dump takes."""
        useful = False
        for channel, ops in launched.items():
            if channel.recorder_id is not None:
                if channel.calls and not ops and channel.recorder_id not in self._status:
                    return False
                useful |= bool(ops) or channel.sequence() - channel.offset > channel.completed
        return useful

    def _follow(self, channel: Channel, ops: list[Op], completed_before: int, now: float) -> None:
        uid = channel.recorder_id or ""
        # With no status after an op, the recorder was off when torch first read its setting.
        if (ops and uid not in self._status) or (
            channel.p2p_sequence and not flight_recorder.numbers_transfers(self._torch)
        ):
            channel.recorder_id = None
            return
        enqueued, completed = numbers = self.numbers(channel)
        if not channel.p2p_sequence:
            over = [op for op in ops if op.sequence <= completed]
        elif enqueued == completed:
            over = ops
            kinds = {op.kind >= SEND for op in ops if op.sequence == completed}
            if len(kinds) > 1 or (ops and completed == completed_before):  # one number, and two ops
                self._ambiguous[uid] = numbers
        else:
            over = _up_to(ops, completed) if completed != completed_before else []
        for op in over:
            self._ledger.finish(op, now)
        readable = channel.readable and self._ambiguous.get(uid) != numbers
        self._ledger.slots[channel.base + GROUP_READABLE] = readable


def _up_to(ops: list[Op], number: int) -> list[Op]:
    """All up to the oldest op with this number, and the rest of its batch."""
    last = next((op for op in ops if op.sequence == number), None)
    return [op for op in ops if op.began <= last.began] if last else []
