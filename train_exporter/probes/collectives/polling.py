"""On the housekeeping thread: completions that no hook sees, and the list of what is still pending."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any

from train_exporter.board import layout
from train_exporter.board.layout import GROUP_COMPLETED, GROUP_ENTERED, GROUP_READABLE, GROUP_TIMEOUT, PROGRESS_AT
from train_exporter.board.vocabulary import OPS, SEND
from train_exporter.probes.collectives import flight_recorder
from train_exporter.probes.collectives.channels import Channel
from train_exporter.probes.collectives.nccl_status import NcclStatus

if TYPE_CHECKING:
    from train_exporter.probes.collectives.ledger import Ledger
    from train_exporter.probes.exporter import Exporter

_MOST_SHOWN = 24
_QUIET_SECONDS = 1.0
_TIMEOUT_REFRESH_SECONDS = 2.0

Shown = tuple[float, int, int, int, int, int]  # since, op, group slot, position, peer, bytes


class Poller:
    def __init__(self, exporter: Exporter, ledger: Ledger) -> None:
        self._torch, self._ledger, self._slots = exporter.torch, ledger, ledger.slots
        self._nccl = NcclStatus(exporter, ledger)
        self._shown: list[Shown] = []
        self._timeouts_at = 0.0
        self._unseen: dict[Channel, Shown] = {}  # the oldest unfinished op that no hook saw
        self._gloo_status: object = None
        self._before_capture: dict[Channel, tuple[int, int]] | None = None

    def poll(self, now: float) -> None:
        ledger = self._ledger
        channels = self._channels()
        ledger.write_events()
        if not ledger.sampler.timing:
            self._follow_counters(channels, now)
        ledger.sweep(now)
        self._settle_devices(now)
        if ledger.sampler.timing:
            self._unseen.clear()
        elif not ledger.recorder.making_group:
            self._find_unseen_on_host([channel for channel in channels if not channel.runs_ahead], now)
        if now >= self._timeouts_at:
            self._timeouts_at = now + _TIMEOUT_REFRESH_SECONDS
            for channel in channels:
                self._slots[channel.base + GROUP_TIMEOUT] = channel.timeout_seconds()
        self._publish()

    def settle(self, now: float) -> None:
        """Before a group is destroyed."""
        self._ledger.write_events()
        self._ledger.sweep(now)
        self._settle_devices(now, last_time=True)

    def _channels(self) -> list[Channel]:
        return [channel for channel in self._ledger.channels.on_board if channel and channel.backend is not None]

    def _follow_counters(self, channels: list[Channel], now: float) -> None:
        for channel in channels:
            sequence = channel.sequence()
            if sequence > channel.seen and not channel.calls:
                self._slots[channel.base + GROUP_ENTERED] = sequence - channel.offset
                if sequence != channel.polled and not channel.background:
                    self._slots[PROGRESS_AT] = max(self._slots[PROGRESS_AT], now - 0.1)
            channel.polled = sequence

    def _settle_devices(self, now: float, last_time: bool = False) -> None:
        channels = [channel for channel in self._channels() if channel.runs_ahead]
        if not channels or self._before_capture is not None or self._ledger.recorder.making_group:
            return
        sequences = {channel: channel.sequence() for channel in channels}
        read = self._nccl.settle(channels, now, last_time)
        for channel in channels:
            if not channel.readable:
                self._unseen.pop(channel, None)
            elif read and not self._ledger.sampler.timing:
                self._find_unseen_on_device(channel, sequences[channel], self._nccl.numbers(channel), now)

    def _find_unseen_on_device(self, channel: Channel, sequence: int, numbers: tuple[int, int], now: float) -> None:
        enqueued, completed = numbers
        if channel.p2p_sequence:
            completed = sequence if enqueued == completed and not channel.calls else channel.completed + channel.offset
        position = min(max(completed, 0), sequence) - channel.offset
        if position > channel.completed:
            self._slots[channel.base + GROUP_COMPLETED] = channel.completed = position
            if not channel.background:
                self._slots[PROGRESS_AT] = now
        position = channel.completed + 1
        ops = list(self._ledger.pending)
        known = any(op.channel is channel and op.position == position and op.kind < SEND for op in ops)
        if known or position > sequence - channel.offset:
            self._unseen.pop(channel, None)
        elif channel not in self._unseen or self._unseen[channel][3] != position:
            self._unseen[channel] = now, self._ledger.sampler.likely_kind(channel), channel.slot, position, -1, 0

    def _find_unseen_on_host(self, channels: list[Channel], now: float) -> None:
        """Gloo's status cannot tell, since its ops finish out of order. Its entries can, and are safe to read."""
        since = self._slots[PROGRESS_AT]
        suspects = [channel for channel in channels if channel.unseen or channel.sequence() > channel.seen]
        if not suspects or now - since < _QUIET_SECONDS or not flight_recorder.has_status(self._torch, "gloo"):
            self._gloo_status = None
            self._forget_unseen(channels)
        elif (status := flight_recorder.status(self._torch, "gloo")) != self._gloo_status:
            self._gloo_status = status
            self._forget_unseen(channels)
            unfinished = [entry for entry in flight_recorder.entries(self._torch, "gloo") if not entry["retired"]]
            for channel in suspects:
                self._show_oldest(channel, unfinished, since)

    def _show_oldest(self, channel: Channel, unfinished: list[dict[str, Any]], since: float) -> None:
        name = channel.name.removesuffix("/gloo")
        entries = [entry for entry in unfinished if entry["process_group"][0] == name]
        position = channel.sequence() - channel.offset - len(entries) + 1
        self._slots[channel.base + GROUP_COMPLETED] = channel.completed = position - 1
        if entries:
            kind = OPS.index(flight_recorder.op_name(entries[0]))
            # The recorder shows a reduce_scatter as the all_reduce that gloo makes of it.
            likely = self._ledger.sampler.likely_kind(channel)
            kind = likely if OPS[kind] == "all_reduce" and OPS[likely] in ("reduce_scatter", "unknown") else kind
            self._unseen[channel] = since, kind, channel.slot, position, -1, 0

    def _forget_unseen(self, channels: list[Channel]) -> None:
        for channel in channels:
            self._unseen.pop(channel, None)

    def _publish(self) -> None:
        ops = (op for op in list(self._ledger.pending) if op.foreground and op.channel.slot >= 0)
        shown = [(op.began, op.kind, op.channel.slot, op.position, op.peer, op.size) for op in islice(ops, 256)]
        seen = {entry[2:4] for entry in shown if entry[1] < SEND}
        shown += [entry for entry in list(self._unseen.values()) if entry[2:4] not in seen]
        shown = sorted(shown, key=lambda entry: entry[0])[:_MOST_SHOWN]
        if shown != self._shown:
            self._shown = shown
            self._ledger.board.write(layout.PENDING, shown)

    def capture_began(self) -> None:
        self._before_capture = {channel: (channel.sequence(), channel.p2p_sequence) for channel in self._channels()}

    def capture_ended(self) -> None:
        before, self._before_capture = self._before_capture or {}, None
        for channel, numbers in before.items():
            if channel.runs_ahead and numbers != (channel.sequence(), channel.p2p_sequence):
                channel.graphed = True
                self._slots[channel.base + GROUP_READABLE] = 0
