"""On the housekeeping thread: completions that no hook sees, and the list of what is still pending."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import islice
from time import thread_time
from types import FrameType
from typing import TYPE_CHECKING, Any

from train_exporter.board import layout
from train_exporter.model.vocabulary import SEND
from train_exporter.rank.frames import current_frames, describe_issuer, is_still_calling
from train_exporter.rank.probes.collectives import flight_recorder
from train_exporter.rank.probes.collectives.channels import Channel
from train_exporter.rank.probes.collectives.op import Op

if TYPE_CHECKING:
    from train_exporter.rank.probes.collectives.ledger import Ledger

_MOST_SHOWN, _MOST_WITH_ISSUER = 24, 4
_OLD_SECONDS = 2.0  # the newer NCCL backend's watchdog takes up to a second to notice a completion
_REFRESH_SECONDS = 2.0
# The flight recorder's dump holds the GIL and spells out every group's members, so a large job is asked less often.
_GIL_SHARE, _LONGEST_STATUS_PERIOD_SECONDS = 0.002, 1.0
# A loop that has stepped for so long past a backend's first collective cannot still be waiting for it.
_BLIND_SECONDS, _BLIND_STEPS = 20.0, 8
_CALLING_MODULES = ("torch.distributed", "torch.autograd", "torch.nn.parallel", "torch._ops", "train_exporter")


class Poller:
    def __init__(self, torch: Any, ledger: Ledger) -> None:
        self._torch, self._ledger, self._slots = torch, ledger, ledger.slots
        self._shown: list[list[Any]] = []
        self._refresh_at = self._status_at = 0.0
        self._by_status: dict[Channel, int] = {}  # the number of the last op that only the status can follow
        self._status: dict[Any, int] = {}
        self._steps_at_first_op: dict[Channel, float] = {}

    def follow_by_status(self, channel: Channel) -> Callable[[], bool] | None:
        """For the op that was just launched. Sends and receives share the status, and make its numbers ambiguous."""
        if (uid := channel.recorder_id) is None or channel.links:
            return None
        self._by_status[channel] = sequence = channel.backend._get_sequence_number_for_group()
        return lambda: self._status.get(uid, -1) >= sequence

    def poll(self, now: float) -> None:
        self.settle(now)
        if self._ledger.calling:
            self._drop_failed_calls(now)
        if now >= self._refresh_at:
            self._refresh_at = now + _REFRESH_SECONDS
            for channel in self._ledger.channels.on_board:
                if channel is not None and channel.backend is not None:
                    self._slots[channel.base + layout.GROUP_TIMEOUT] = channel.timeout_seconds()
                    self._check_sight(channel, now)
        self.publish(now)

    def settle(self, now: float) -> None:
        ledger = self._ledger
        if self._by_status and now >= self._status_at:
            self._read_status(now)
        held_up = set()  # NCCL runs a group's collectives in order, so those after an open one need not be asked
        for op in list(ledger.pending):
            if (channel := op.channel) in held_up and op.kind < SEND:
                continue
            if (is_done := op.is_done) is not None:
                if not channel.readable or is_done():
                    ledger.finish(op, now)
                elif channel.runs_ahead and op.kind < SEND:
                    held_up.add(channel)
            elif op.kind >= SEND and now - op.began > _OLD_SECONDS:
                self._let_go(op, now)

    def _let_go(self, op: Op, now: float) -> None:
        """Gloo's send or receive is over once it has been waited for, or once the script has dropped its Work."""
        if (work := op.work) is not None:
            op.weak_work, op.work = weakref.ref(work), None
        elif (weak_work := op.weak_work) is not None and weak_work() is None:
            self._ledger.finish(op, now)
            for key, other in list(self._ledger.by_work.items()):
                if other is op:
                    self._ledger.by_work.pop(key, None)

    def _read_status(self, now: float) -> None:
        ledger = self._ledger
        launched = [
            channel
            for channel, sequence in list(self._by_status.items())
            if channel.backend is not None and channel.readable and self._status.get(channel.recorder_id, -1) < sequence
        ]
        # The recorder adds to its maps while a group is made and in its first op, under no lock that a dump takes.
        in_first_op = any(op.position == 1 for op in list(ledger.calling.values()))
        if launched and not in_first_op and not ledger.recorder.making_group:
            began = thread_time()
            self._status = flight_recorder.completed(self._torch)
            self._status_at = now + min((thread_time() - began) / _GIL_SHARE, _LONGEST_STATUS_PERIOD_SECONDS)
            for channel in launched:
                if channel.recorder_id not in self._status or channel.links:
                    ledger.channels.give_up_on(channel)

    def _drop_failed_calls(self, now: float) -> None:
        """No hook runs when a call raises. If the script has caught that and gone on, its stack shows it."""
        training = self._ledger.recorder.thread
        for thread, op in list(self._ledger.calling.items()):
            if now - op.began < _OLD_SECONDS or self._ledger.recorder.failed_with[0]:
                continue
            frame = current_frames().get(thread)
            has_left = not (
                is_still_calling(op.issuer, frame) if op.issuer and thread == training else _may_call(frame)
            )
            if has_left and self._ledger.calling.get(thread) is op:
                self._ledger.call_failed(thread)

    def _check_sight(self, channel: Channel, now: float) -> None:
        """A backend that we have not met may hide its ops or their completions. That must never look like a stall."""
        if not channel.readable or channel.completed > channel.first_position:
            return
        sequence = channel.sequence()  # read first, since a hook runs before the backend counts its op
        if channel.entered == channel.first_position:
            if sequence > channel.entered + 1 and not channel.links and not channel.captured:
                self._ledger.channels.give_up_on(channel)
        elif channel.runs_ahead:
            steps = self._slots[layout.STEPS] - self._steps_at_first_op.setdefault(channel, self._slots[layout.STEPS])
            oldest = next((op for op in list(self._ledger.pending) if op.channel is channel and op.kind < SEND), None)
            if oldest and steps >= _BLIND_STEPS and self._slots[layout.STEP_AT] - oldest.began > _BLIND_SECONDS:
                self._ledger.channels.give_up_on(channel)

    def publish(self, now: float) -> None:
        ops = (op for op in list(self._ledger.pending) if op.foreground and op.channel.slot >= 0)
        shown = []
        for index, op in enumerate(islice(ops, _MOST_SHOWN)):
            issuer = describe_issuer(op.issuer) if index < _MOST_WITH_ISSUER and now - op.began > _OLD_SECONDS else []
            shown.append([op.began, op.kind, op.channel.slot, op.position, op.peer, op.size, op.mark, issuer])
        if shown != self._shown:
            self._shown = shown
            self._ledger.board.write(layout.PENDING, shown)


def _may_call(frame: FrameType | None) -> bool:
    """For an op whose calling line is not known. A native thread, such as autograd's, has no frame."""
    return frame is None or str(frame.f_globals.get("__name__")).startswith(_CALLING_MODULES)
