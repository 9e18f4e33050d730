"""Keeps the kernels' cost to a share of step time, by taking them out for most steps of a fast job.

Training repeats itself. Time is cut into segments, in and between backward passes. The backend's own counter says how
many ops a segment issued unseen, and the same segment of the last timed step says what they were. So counts and bytes
stay exact while the pattern holds, and a segment that does not fit brings the kernels back.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from train_exporter.board.layout import ESTIMATED, GROUP_COMPLETED, GROUP_ENTERED, UNTIMED_STEPS
from train_exporter.board.vocabulary import SEND, UNKNOWN_OP
from train_exporter.probes.collectives import flight_recorder
from train_exporter.probes.collectives.channels import Channel
from train_exporter.probes.collectives.kernels import Kernels
from train_exporter.probes.collectives.op import Op, Template
from train_exporter.probes.collectives.usual_pass import short_cut

if TYPE_CHECKING:
    from train_exporter.probes.collectives.ledger import Ledger
    from train_exporter.probes.exporter import Exporter

_CALL_SECONDS = 100e-6  # of one kernel call in a real step, whose caches are cold
_SWITCH_SECONDS = 900e-6  # of putting one operator's kernel back for a step, whose code has all gone cold
_TOLERATED_SHARE, _SAMPLED_SHARE = 0.01, 0.001
_WARM_UP_STEPS = 20
_MOST_PATTERNS, _MOST_SEGMENT_OPS = 256, 4096


def _future_is_done(op: Op, work: Any) -> bool:
    return op.channel.backend_name == "gloo" and bool(work.get_future().done())


class Sampler:
    def __init__(self, exporter: Exporter, ledger: Ledger) -> None:
        self._exporter, self._ledger = exporter, ledger
        self.timing = True
        self.wanted = False  # something unseen did not fit, so time the next step
        self.backward_ops: list[Op] = []  # host ops of the running backward pass
        self._pinned = False
        self._segment_ops: list[Op] = []
        self._segment_began = monotonic()
        self._patterns: dict[tuple[Channel, bool, int, int, int], list[Template]] = {}
        self._watched: list[Channel] = []  # those on which C++ issues ops
        self._short_cut: Callable[[float, float], bool] | None = None
        self._steps_to_time = _WARM_UP_STEPS
        self._timed_steps, self._timed_seconds = 0, 0.0
        self._resume_at = 0.0
        self._surprised = False  # a timed step has shown a new pattern, so the next may differ too
        self._ordinal = 0  # among this step's segments that have ops from C++, which tells a GAN's two models apart
        self._switch_due = self._saw_backward = False
        self._kernels: Kernels | None = None
        with exporter.guard("collectives"):
            kernels = Kernels(exporter, ledger, self._issued)
            kernels.drop_taken()
            kernels.register_all()
            self._kernels = kernels

    def _issued(self, op: Op) -> None:
        channel, self._short_cut = op.channel, None
        if channel not in self._watched:
            self._watched.append(channel)
            visible = channel.runs_ahead or flight_recorder.has_status(self._exporter.torch, "gloo")
            self._pinned |= not (channel.has_counter and visible)
        # Unseen sends would shift positions, and a side thread may be inside an operator when it is changed.
        self._pinned |= op.kind >= SEND or not op.foreground
        if not self.timing:  # an operator that was rare enough to keep its kernel, as when a new model is wrapped
            self.wanted, self._steps_to_time = True, _WARM_UP_STEPS
        if len(self._segment_ops) < _MOST_SEGMENT_OPS:
            self._segment_ops.append(op)

    def backward_began(self, now: float) -> None:
        try:
            self._saw_backward = True
            if self._ledger.by_work:
                self._ledger.sweep(now)
            self._end_segment(False, now)
            if self._switch_due or (self.wanted and not self.timing):
                self._switch(now)
        except Exception as error:
            self._exporter.failed("collectives", error)

    def backward_ended(self, now: float) -> None:
        try:
            count = None if self._ordinal or self.backward_ops else self._short_cut
            if count is not None and count(self._segment_began, now):
                self._ordinal, self._segment_began = 1, now
                return
            if ops := self.backward_ops:
                self.backward_ops = []
                for op in ops:
                    # Gloo completes the future, which is what DDP waits for, a moment before the Work.
                    if (work := op.work) is not None and (work.is_completed() or _future_is_done(op, work)):
                        self._ledger.finish(op, now)
                # DDP's reducer waits for its buckets in C++, from its last launch to the end of the pass.
                if not ops[-1].waited and ops[-1] not in self._ledger.pending:
                    self._ledger.recorder.count_as_waiting(now - ops[-1].began, now)
            self._end_segment(True, now)
        except Exception as error:
            self._exporter.failed("collectives", error)

    def step_ended(self, now: float, seconds: float) -> None:
        if not self.timing:
            self._ledger.slots[UNTIMED_STEPS] += 1.0
            self._switch_due = now >= self._resume_at
        elif self._kernels is not None and not self._pinned:
            self._timed_steps += 1
            self._timed_seconds += seconds
            if self._timed_steps >= self._steps_to_time:
                self._judge_cost(self._kernels, now)
        if not self._saw_backward and not self._ledger.recorder.backward_depth:  # the engine is called directly
            self.backward_began(now)
        self._saw_backward, self._ordinal = False, 0

    def _judge_cost(self, kernels: Kernels, now: float) -> None:
        cost = sum(kernels.calls.values()) * _CALL_SECONDS
        self._switch_due = cost > _TOLERATED_SHARE * self._timed_seconds and not self._surprised
        if self._switch_due:
            sample_cost = cost / self._timed_steps + len(kernels.calls) * _SWITCH_SECONDS
            self._resume_at = now + sample_cost / _SAMPLED_SHARE
        else:
            kernels.calls.clear()
        self._timed_steps, self._timed_seconds, self._steps_to_time, self._surprised = 0, 0.0, 1, False

    def _switch(self, now: float) -> None:
        kernels = self._kernels
        if kernels is None or kernels.inside or self._ledger.calling:
            return
        if not self.timing:
            kernels.register_all()
            self.timing, self.wanted = True, False
        elif not self._pinned:
            kernels.unregister(kernels.calls)
            self.timing = False
        kernels.calls.clear()
        self._switch_due, self._short_cut = False, None

    def _end_segment(self, in_backward: bool, now: float) -> None:
        for channel in self._watched:
            sequence = channel.sequence()
            if used := sequence - channel.segment_start:
                if unseen := channel.unseen + sequence - channel.seen:
                    templates = self._patterns.get((channel, in_backward, self._ordinal, used, unseen))
                    if templates and in_backward and used == unseen and self._is_usual(channel, templates):
                        self._short_cut = short_cut(self._ledger, channel, used, templates)
                    self._ordinal += 1
                    self._replay(channel, templates, in_backward, now)
                    self._ledger.slots[channel.base + GROUP_ENTERED] = position = sequence - channel.offset
                    if not channel.runs_ahead and not self._ledger.pending:
                        self._ledger.slots[channel.base + GROUP_COMPLETED] = channel.completed = position
                elif self.timing:
                    self._learn(channel, in_backward, used)
                channel.segment_start = channel.seen = sequence
                channel.unseen = 0
        if self._segment_ops:
            self._segment_ops = []
        self._segment_began = now

    def _is_usual(self, channel: Channel, templates: list[Template]) -> bool:
        if self.timing or self._ordinal or len(self._watched) > 1 or channel.runs_ahead:
            return False
        return not self._ledger.recorder.tracing and not any(op.waited for op, _, _ in templates)

    def _learn(self, channel: Channel, in_backward: bool, used: int) -> None:
        templates = [
            (op, op.sequence - channel.segment_start, op.began - self._segment_began)
            for op in self._segment_ops
            if op.channel is channel
        ]
        if templates:
            if len(self._patterns) >= _MOST_PATTERNS:
                self._patterns = {}
            issued = sum(op.sequences for op, _, _ in templates)
            key = channel, in_backward, self._ordinal, used, issued
            known = [(op.kind, op.size) for op, _, _ in self._patterns.get(key, ())]
            self._surprised |= known != [(op.kind, op.size) for op, _, _ in templates]
            self._patterns[key] = templates
            self._ordinal += 1

    def _replay(self, channel: Channel, templates: list[Template] | None, in_backward: bool, now: float) -> None:
        if templates is None:
            self.wanted = True
            return
        ledger, began = self._ledger, now
        for model, sequences_in, seconds_in in templates:
            if (began := self._segment_began + seconds_in) > now:  # with cold caches, `min` costs microseconds
                began = now
            sequence = channel.segment_start + sequences_in
            position = sequence - channel.offset
            if channel.runs_ahead and channel.readable:
                op = Op(channel, model.kind, position, -1, model.size, began, sequence, True)
                op.last_position, op.launched, op.mark = position, True, ESTIMATED
                ledger.pending[op] = True
            else:
                reduces_gradients = in_backward and not model.waited and not channel.runs_ahead
                ended = now if reduces_gradients else min(began + model.seconds, now)
                ledger.count(channel, model.kind, position, model.size, began, ended, ESTIMATED)
                if model.waited:
                    ledger.recorder.count_as_waiting(ended - began, now)
        if in_backward and not channel.runs_ahead and not templates[-1][0].waited:
            ledger.recorder.count_as_waiting(now - began, now)

    def likely_kind(self, channel: Channel) -> int:
        """Of an unseen op on this channel, if C++ has only ever issued one kind at this point of a step."""
        in_backward = self._ledger.recorder.backward_depth > 0
        patterns = [templates for key, templates in list(self._patterns.items()) if key[:2] == (channel, in_backward)]
        kinds = {op.kind for templates in patterns for op, _, _ in templates}
        return kinds.pop() if len(kinds) == 1 else UNKNOWN_OP

    def forget_released(self) -> None:
        self._watched = [channel for channel in self._watched if channel.backend is not None]
        self._patterns = {key: value for key, value in self._patterns.items() if key[0].backend is not None}
        self.wanted, self._short_cut = True, None

    def close(self) -> None:
        kernels, self._kernels = self._kernels, None
        if kernels is not None:
            kernels.close()
