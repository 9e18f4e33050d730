"""The housekeeping thread's share: it finds the completions that no hook sees, and publishes the pending ops."""

import weakref
from itertools import islice
from types import FrameType
from typing import Any

from train_exporter.board import layout
from train_exporter.model.vocabulary import SEND
from train_exporter.rank import torch_compat
from train_exporter.rank.frames import current_frames, describe_call_site, is_still_calling
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.collectives.communicators import Communicator
from train_exporter.rank.probes.collectives.op import Op

_MOST_SHOWN, _MOST_WITH_CALL_SITE = 24, 4
_OLD_SECONDS = 2.0  # a younger op may be over already: NCCL's watchdog takes up to a second to notice
_REFRESH_SECONDS = 2.0
# A loop that has taken so many steps, for so long, since a backend's first collective cannot still be waiting for it.
_UNSEEN_STEPS, _UNSEEN_SECONDS = 8, 20.0
_CALLING_MODULES = (*torch_compat.COLLECTIVE_CALLERS, "train_exporter")


class Poller:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._tracker, self._slots = calls, calls.tracker, calls.recorder.slots
        self._published: list[list[Any]] = []
        self._refresh_at = 0.0
        self._steps_at_first_op: dict[Communicator, float] = {}

    def poll(self, now: float) -> None:
        self.finish_completed(now)
        self._find_calls_that_raised(now)
        if now >= self._refresh_at:
            self._refresh_at = now + _REFRESH_SECONDS
            for each in self._tracker.communicators.on_board:
                if each is not None and each.backend is not None:
                    # The script may change a group's timeout at any time.
                    self._slots[each.first_slot + layout.GROUP_TIMEOUT] = torch_compat.timeout_seconds(each.backend)
                    if self._hides_its_ops(each):
                        self._tracker.communicators.mark_ends_invisible(each)
        self.publish(now)

    def finish_completed(self, now: float) -> None:
        tracker = self._tracker
        for communicator in self._calls.device_ops.flight_recorder.refresh(now, self._dump_is_safe):
            tracker.communicators.mark_ends_invisible(communicator)
        held_up = set()  # NCCL runs a communicator's collectives in order, so none after an open one can be over
        for op in list(tracker.pending):
            communicator, is_done, is_collective = op.communicator, op.is_done, op.kind < SEND
            if is_collective and communicator in held_up:
                continue
            if is_done is None:
                if not is_collective and now - op.began > _OLD_SECONDS:
                    self._finish_if_abandoned(op, now)
            elif not communicator.ends_visible or is_done():
                tracker.finish(op, now)
            elif is_collective and communicator.on_gpu:
                held_up.add(communicator)

    def _dump_is_safe(self) -> bool:
        """torch adds to the flight recorder's maps while it makes a group and in a group's first op.

        A dump reads those maps without a lock, so it could crash the rank at such a time.
        """
        in_first_op = any(op.position == 1 for op in list(self._calls.running.values()))
        return not in_first_op and not self._calls.recorder.in_rendezvous

    def _finish_if_abandoned(self, op: Op, now: float) -> None:
        """On gloo only wait() ends a send or recv. If the script drops the Work instead, a weak reference shows it."""
        work, weak_work, by_work = op.work, op.weak_work, self._tracker.by_work
        if work is not None:
            op.weak_work, op.work = weakref.ref(work), None
        elif weak_work is not None and weak_work() is None:
            self._tracker.finish(op, now)
            for key in [key for key, other in list(by_work.items()) if other is op]:
                by_work.pop(key, None)

    def _find_calls_that_raised(self, now: float) -> None:
        """No hook tells us that a call raised. If the script caught that and went on, its stack shows it."""
        recorder = self._calls.recorder
        for thread, op in list(self._calls.running.items()):
            # If the error is ending the rank, the op stays on the board as evidence.
            if now - op.began < _OLD_SECONDS or recorder.failure_id:
                continue
            frame = current_frames().get(thread)
            if op.call_site and thread == recorder.training_thread:
                in_call = is_still_calling(op.call_site, frame)
            else:
                in_call = _may_be_in_call(frame)
            if not in_call and self._calls.running.get(thread) is op:
                self._calls.raised(thread)

    def _hides_its_ops(self, communicator: Communicator) -> bool:
        """An unfamiliar backend must never look like a stall. Once one of its ops has completed, it is trusted."""
        if not communicator.ends_visible or communicator.completed > communicator.initial_count:
            return False
        return _bypasses_hooks(communicator) or (communicator.on_gpu and self._never_completes(communicator))

    def _never_completes(self, communicator: Communicator) -> bool:
        starts = [op.began for op in list(self._tracker.pending) if op.communicator is communicator and op.kind < SEND]
        if not starts:
            return False
        steps = self._slots[layout.STEPS] - self._steps_at_first_op.setdefault(communicator, self._slots[layout.STEPS])
        return bool(steps >= _UNSEEN_STEPS and self._slots[layout.STEP_AT] - starts[0] > _UNSEEN_SECONDS)

    def publish(self, now: float) -> None:
        """Puts the training loop's oldest pending ops on the board."""
        ops = (op for op in list(self._tracker.pending) if op.from_loop and op.communicator.row >= 0)
        shown = []
        for index, op in enumerate(islice(ops, _MOST_SHOWN)):
            may_be_stuck = index < _MOST_WITH_CALL_SITE and now - op.began > _OLD_SECONDS
            frames = describe_call_site(op.call_site) if may_be_stuck else []
            stored = op.began, op.kind, op.communicator.row, op.position, op.peer, op.size, op.mark
            shown.append([*stored, int(op.backward_pass), frames])
        if shown != self._published:
            self._published = shown
            self._tracker.board.write(layout.PENDING, shown)


def _bypasses_hooks(communicator: Communicator) -> bool:
    """Whether the backend has counted several ops of which we have seen none. One alone is not taken as proof."""
    by_backend = torch_compat.sequence_number(communicator.backend)  # read first, as our hook counts an op first
    saw_none = communicator.entered == communicator.initial_count and not (communicator.peers or communicator.in_graph)
    return saw_none and by_backend > communicator.entered + 1


def _may_be_in_call(innermost: FrameType | None) -> bool:
    """Judges by the innermost frame alone. A native thread, such as autograd's, has no Python frame."""
    return innermost is None or str(innermost.f_globals.get("__name__")).startswith(_CALLING_MODULES)
