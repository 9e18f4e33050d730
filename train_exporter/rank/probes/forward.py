"""Forward passes, which are the only progress of an evaluation or a generation that reads no DataLoader.

A global module hook would slow every call and break `fullgraph`. So the housekeeping thread looks at the training
thread's stack instead, and only while the loop shows no other progress. It marks the frame of the module call that it
finds there. A frame without the mark is therefore a new call, even if the same module is called from the same line.
"""

import threading
from time import monotonic
from types import FrameType

from train_exporter.board import layout
from train_exporter.model.vocabulary import RUNNING_BATCHES, STARTUP
from train_exporter.rank.context import Context
from train_exporter.rank.frames import current_frames
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import FORWARD_CALLS, has_made_optimizer

_QUIET_SECONDS = 1.0
# A CPU that mostly waits for its GPU is seldom caught in a module. So just before it would report a stall, the watcher
# asks for a search, in which we look thousands of times a second for this long.
_SEARCH_SECONDS = 1.2
_RUNNING_SIGHTINGS = 10  # a script may try its model while it starts, so only this many show that it is running


class _Sampler:
    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._context, self._recorder, self._slots = context, recorder, recorder.slots
        self._looked_at = self._search_until = 0.0
        self._sightings = 0
        self._has_optimizer = False

    def tick(self, now: float) -> None:
        slots = self._slots
        if self._context.torch is None:
            return
        if not (self._has_optimizer or slots[layout.STEPS]):
            self._follow_job_without_optimizer()
        if now - slots[layout.PROGRESS_AT] > _QUIET_SECONDS:
            self._look()

    def begin_search(self, now: float) -> None:
        self._search_until, self._recorder.between_ticks = now + _SEARCH_SECONDS, self._search

    def _search(self, now: float) -> None:
        if now > self._search_until or not self._look():
            self._recorder.between_ticks = None

    def _look(self) -> bool:
        """Returns whether it is worth looking again at once."""
        recorder, slots = self._recorder, self._slots
        # In another phase, a module may be a dataset's transform, or be traced by the compiler.
        if recorder.phase != recorder.default_phase or recorder.in_backward or slots[layout.BLOCKING_SERIAL]:
            return False
        before, self._looked_at = self._looked_at, monotonic()
        call = _module_call(current_frames().get(recorder.training_thread))
        if call is not None and call.f_trace_lines:
            call.f_trace_lines = False  # the mark; it only tells a debugger to skip the rest of torch's wrapper
            slots[layout.FORWARD_AT] = before  # all that we know is that the call began after the last look
            self._sightings += 1
        return call is None

    def _follow_job_without_optimizer(self) -> None:
        """Such a job never takes the first step that ends its start-up, or that shows which thread is its loop."""
        recorder = self._recorder
        has_batches = self._slots[layout.BATCHES] >= RUNNING_BATCHES
        if not has_batches and self._sightings < _RUNNING_SIGHTINGS:
            return
        self._has_optimizer = has_made_optimizer(self._context.torch.optim.Optimizer)
        running = recorder.stage != STARTUP or self._sightings >= _RUNNING_SIGHTINGS
        self._slots[layout.RUNS_WITHOUT_OPTIMIZER] = running and not self._has_optimizer
        if not (self._has_optimizer or self._sightings or self._slots[layout.BACKWARD_PASSES]):
            self._find_thread_that_runs_the_model()

    def _find_thread_that_runs_the_model(self) -> None:
        recorder = self._recorder
        running = {ident for ident, frame in current_frames().items() if _module_call(frame)}
        if recorder.training_thread in running and recorder.phase == recorder.default_phase:
            self._sightings += 1
        elif others := running - recorder.threads_in_loader - {recorder.training_thread}:
            for thread in threading.enumerate():
                if thread.ident == min(others):
                    recorder.set_training_thread(thread)
                    self._sightings += 1


def _module_call(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_name not in FORWARD_CALLS:
        frame = frame.f_back
    return frame


def install(context: Context, recorder: Recorder) -> None:
    sampler = _Sampler(context, recorder)
    recorder.tasks.append(("steps", sampler.tick))
    recorder.on_request["find_forward"] = sampler.begin_search
