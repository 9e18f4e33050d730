"""How long the loop waits for each batch, with the start-up of loader workers kept apart."""

from __future__ import annotations

import mmap
from bisect import bisect_left
from collections.abc import Callable
from functools import wraps
from threading import get_ident, get_native_id
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from train_exporter.board.layout import (
    AWAITED_WORKER,
    BATCHES,
    LOADER_HISTOGRAM,
    LOADER_STARTUP_SECONDS,
    PHASE,
    PHASE_SECONDS,
    PHASE_SINCE,
    PREFETCHING_THREAD,
    PROGRESS_AT,
    SAMPLES,
    SLOW_BATCHES,
    WORKERS,
)
from train_exporter.model.vocabulary import BUCKET_BOUNDS, COMPUTE, INPUT, STARTUP
from train_exporter.rank.probes.batch_sizes import sizer_for
from train_exporter.rank.probes.compiling import uncompiled
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

_SLOW_BATCH_SECONDS = 0.01  # a batch that was ready arrives well within this


def in_worker(torch: Any) -> bool:
    return torch is not None and torch.utils.data.get_worker_info() is not None


def begin_wait(recorder: Recorder, now: float) -> bool | None:
    """Whether the input phase was entered, or None if an outer loader on this thread counts the batch."""
    thread = get_ident()
    if thread in recorder.reading or (recorder.manual_input and thread != recorder.thread):
        return None
    recorder.reading.add(thread)
    if thread != recorder.thread:
        recorder.slots[PREFETCHING_THREAD] = get_native_id()
    return recorder.enter(INPUT, now)


def end_wait(recorder: Recorder, entered: bool, now: float) -> None:
    recorder.reading.discard(get_ident())
    if entered:
        recorder.leave(now)
    else:
        recorder.slots[PREFETCHING_THREAD] = 0.0


def count_batch(recorder: Recorder, began: float, now: float, samples: int | None) -> None:
    slots = recorder.slots
    recorder.board.observe(LOADER_HISTOGRAM, now - began)
    slots[BATCHES] += 1.0
    slots[PROGRESS_AT] = now
    if now - began > _SLOW_BATCH_SECONDS:
        slots[SLOW_BATCHES] += 1.0
    if samples and not recorder.manual_samples:
        slots[SAMPLES] += samples
    # A prefetching thread's batch may land between two optimizer calls of one step.
    if get_ident() == recorder.thread:
        recorder.worked = now
        if recorder.undeclared_base == STARTUP:
            recorder.set_base(COMPUTE, now)
            recorder.step_began = began


class _Pass:
    """What we know of one loader iterator. It must not refer to the iterator, whose deletion stops the workers."""

    def __init__(self, iterator: Any) -> None:
        self.workers = [worker.pid for worker in getattr(iterator, "_workers", ())]
        self.starting = bool(self.workers)
        self.size_of: Callable[[Any, Any], int | None] = sizer_for(iterator)
        self.iterator = ref(iterator)


class _LoaderProbe:
    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self._passes: WeakKeyDictionary[Any, _Pass] = WeakKeyDictionary()
        self.last: _Pass | None = None
        self._published: list[int] = []
        # Forked workers inherit this, and the first of them notes in it when it has finished starting.
        self.worker_ready_at: Any = memoryview(mmap.mmap(-1, 8)).cast("d")

    def before_batch(self, recorder: Recorder, iterator: Any, entered: bool) -> _Pass:
        known = self.last
        if known is None or known.iterator() is not iterator:
            self.last = known = self._passes.get(iterator) or self._passes.setdefault(iterator, _Pass(iterator))
        if known.workers:
            if known.workers is not self._published:
                self._published = known.workers
                recorder.board.write(WORKERS, known.workers[:256])
            task = iterator._task_info.get(iterator._rcvd_idx) if getattr(iterator, "_in_order", True) else None
            recorder.slots[AWAITED_WORKER] = task[0] + 1 if task else 0
        elif entered:
            recorder.slots[AWAITED_WORKER] = 0
        return known

    def after_batch(
        self, recorder: Recorder, iterator: Any, known: _Pass, batch: Any, began: float, now: float
    ) -> None:
        if known.starting:
            known.starting = False
            ready_at, self.worker_ready_at[0] = self.worker_ready_at[0] or now, 0.0
            starting_seconds = min(max(ready_at - began, 0.0), now - began)
            recorder.slots[LOADER_STARTUP_SECONDS] += starting_seconds
            began += starting_seconds
        count_batch(recorder, began, now, known.size_of(iterator, batch))

    def wrap_next(self, next_batch: Any) -> Any:
        exporter = self._exporter

        @uncompiled
        @wraps(next_batch)
        def __next__(iterator: Any) -> Any:
            """`any_batch` written out for the usual batch: with a real step's cold caches, a call is a microsecond."""
            recorder, known = exporter.recorder, self.last
            if (
                recorder is None
                or known is None
                or known.starting
                or recorder.reading
                or recorder.tracing
                or recorder.device is not None
                or recorder.manual_samples
                or not recorder.phase == recorder.base == COMPUTE
                or known.iterator() is not iterator
                or (thread := get_ident()) != recorder.thread
            ):
                return any_batch(iterator)
            slots, began = recorder.slots, monotonic()
            try:
                recorder.reading.add(thread)
                slots[PHASE_SECONDS + COMPUTE] += began - slots[PHASE_SINCE]
                slots[PHASE_SINCE] = began
                slots[PHASE] = recorder.phase = INPUT
                if known.workers or slots[AWAITED_WORKER]:
                    try:
                        self.before_batch(recorder, iterator, True)
                    except Exception as error:
                        exporter.failed("loader", error)
                batch = next_batch(iterator)
            finally:
                recorder.reading.discard(thread)
                now = monotonic()
                slots[PHASE_SECONDS + recorder.phase] += now - slots[PHASE_SINCE]
                slots[PHASE_SINCE] = now
                slots[PHASE] = recorder.phase = recorder.base
            slots[LOADER_HISTOGRAM + 1 + bisect_left(BUCKET_BOUNDS, seconds := now - began)] += 1.0
            slots[LOADER_HISTOGRAM] += seconds
            slots[BATCHES] += 1.0
            slots[PROGRESS_AT] = recorder.worked = now
            if seconds > _SLOW_BATCH_SECONDS:
                slots[SLOW_BATCHES] += 1.0
            try:
                slots[SAMPLES] += known.size_of(iterator, batch) or 0
            except Exception as error:
                exporter.failed("loader", error)
            return batch

        def any_batch(iterator: Any) -> Any:
            recorder = exporter.recorder or exporter.activate()
            if recorder is None or (entered := begin_wait(recorder, began := monotonic())) is None:
                return next_batch(iterator)
            try:
                try:
                    known = self.before_batch(recorder, iterator, entered)
                except Exception as error:
                    exporter.failed("loader", error)
                    known = None
                batch = next_batch(iterator)
            finally:
                end_wait(recorder, entered, now := monotonic())
            try:
                if known is None:
                    count_batch(recorder, began, now, None)
                else:
                    self.after_batch(recorder, iterator, known, batch, began, now)
            except Exception as error:
                exporter.failed("loader", error)
            return batch

        return __next__

    def wrap_iter(self, make_iterator: Any) -> Any:
        exporter = self._exporter

        @uncompiled
        @wraps(make_iterator)
        def __iter__(loader: Any) -> Any:
            recorder = exporter.recorder or exporter.activate()
            if recorder is None or (entered := begin_wait(recorder, began := monotonic())) is None:
                return make_iterator(loader)
            try:
                self.worker_ready_at[0] = recorder.slots[AWAITED_WORKER] = 0.0
                return make_iterator(loader)
            finally:
                end_wait(recorder, entered, now := monotonic())
                recorder.slots[LOADER_STARTUP_SECONDS] += now - began

        return __iter__


def install(exporter: Exporter, torch: Any) -> None:
    module, patches, probe = torch.utils.data.dataloader, exporter.patches, _LoaderProbe(exporter)
    patches.replace(module._BaseDataLoaderIter, "__next__", probe.wrap_next(module._BaseDataLoaderIter.__next__))
    patches.replace(module.DataLoader, "__iter__", probe.wrap_iter(module.DataLoader.__iter__))
    create_fetcher = module._DatasetKind.create_fetcher

    def note_worker_ready(*args: Any, **kwargs: Any) -> Any:  # a worker calls this after its worker_init_fn
        fetcher = create_fetcher(*args, **kwargs)
        if getattr(torch.utils.data.get_worker_info(), "id", None) == 0:
            probe.worker_ready_at[0] = monotonic()
        return fetcher

    patches.replace(module._DatasetKind, "create_fetcher", staticmethod(note_worker_ready))
