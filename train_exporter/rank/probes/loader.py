"""How long the loop waits for each batch of a DataLoader. The start-up of loader workers is counted apart."""

import mmap
from functools import wraps
from threading import get_ident, get_native_id
from time import monotonic
from typing import Any
from weakref import ref

from train_exporter.board import layout
from train_exporter.board.layout import (
    AWAITED_WORKER,
    BATCHES,
    LOADER_HISTOGRAM,
    LOADER_STARTUP_SECONDS,
    PREFETCHING_THREAD,
    PROGRESS_AT,
    SAMPLES,
    TOKENS,
)
from train_exporter.model.vocabulary import COMPUTE, INPUT, STARTUP
from train_exporter.rank import torch_compat
from train_exporter.rank.context import Context
from train_exporter.rank.probes.batch_sizes import evident_tokens, sizer_for
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.torch_compat import CREATE_FETCHER, LOADER_NEXT, uncompiled
from train_exporter.rank.weak_table import WeakTable
from train_exporter.rank.wrapping import hide_our_frames, transparent

_SLOW_BATCH_SECONDS = 0.01  # a batch that a worker had ready arrives well within this
_MOST_WORKERS = 256
_TOKEN_TRIES = 8  # after this many batches in a row with no tokens, the rest of the epoch is spared the look


def begin_wait(recorder: Recorder, now: float) -> bool | None:
    """Returns whether the input phase was entered, for `end_wait`, or None if an outer loader counts this batch."""
    if recorder.default_phase != INPUT and recorder.enter(INPUT, now):
        return True  # the phase itself now tells an inner loader that this one counts the batch
    thread = get_ident()
    if thread in recorder.threads_in_loader:
        return None
    if thread == recorder.training_thread:
        if recorder.phase == INPUT != recorder.default_phase:
            return None
    elif recorder.manual_input:  # this thread feeds what the script has passed to `train_exporter.watch`
        return None
    else:
        recorder.slots[PREFETCHING_THREAD] = get_native_id()
    recorder.threads_in_loader.add(thread)
    return False


def end_wait(recorder: Recorder, entered: bool, now: float) -> None:
    if entered:
        recorder.leave(now)
    else:
        recorder.threads_in_loader.discard(get_ident())
        recorder.slots[PREFETCHING_THREAD] = 0.0


def count_batch(recorder: Recorder, entered: bool, began: float, now: float) -> None:
    slots = recorder.slots
    recorder.board.observe(LOADER_HISTOGRAM, now - began)
    slots[BATCHES] += 1.0
    if now - began > _SLOW_BATCH_SECONDS:
        slots[layout.SLOW_BATCHES] += 1.0
    # A side thread may read on while the loop is stuck, so its batch is no progress, and does not begin a step.
    if entered or get_ident() == recorder.training_thread:
        slots[PROGRESS_AT] = recorder.worked_at = now
        if recorder.stage == STARTUP:
            recorder.set_stage(COMPUTE, now)
            recorder.step_began = began


def count_end(recorder: Recorder) -> None:
    """A loader has ended. A loop around one that is empty does so again and again, with no progress in between."""
    if get_ident() == recorder.training_thread:
        slots = recorder.slots
        in_a_row = slots[layout.EMPTY_EPOCH_AT] > slots[PROGRESS_AT]
        slots[layout.EMPTY_EPOCHS] = slots[layout.EMPTY_EPOCHS] + 1 if in_a_row else 1
        slots[layout.EMPTY_EPOCH_AT] = monotonic()


class _Epoch:
    """What we know of one loader iterator. It is held weakly, since deleting it is what stops its workers."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = ref(iterator)
        self.workers = torch_compat.worker_pids(iterator)[:_MOST_WORKERS]
        self.workers_starting = bool(self.workers)
        self.batch_size: Any = sizer_for(iterator)
        self.token_tries = _TOKEN_TRIES


class _Epochs:
    def __init__(self) -> None:
        self._by_iterator: WeakTable[_Epoch] = WeakTable()
        self.latest: _Epoch | None = None
        self.awaited = 0  # as last written to the board
        self._published_workers: list[int] = []
        # Forked workers inherit this shared memory, and the first of them writes the time when it is ready.
        self.worker_ready_at: Any = memoryview(mmap.mmap(-1, 8)).cast("d")

    def switch_to(self, iterator: Any) -> _Epoch:
        if (epoch := self._by_iterator.get(iterator)) is None:
            self._by_iterator.put(iterator, epoch := _Epoch(iterator))
        self.latest = epoch
        return epoch

    def show_awaited_worker(self, recorder: Recorder, epoch: _Epoch, iterator: Any) -> None:
        if epoch.workers and epoch.workers is not self._published_workers:
            self._published_workers = epoch.workers
            recorder.board.write(layout.WORKERS, epoch.workers)
        worker = torch_compat.awaited_worker(iterator) if epoch.workers else None
        recorder.slots[AWAITED_WORKER] = self.awaited = 0 if worker is None else worker + 1

    def count_startup(self, recorder: Recorder, epoch: _Epoch, began: float, now: float) -> float:
        """Splits the wait for an epoch's first batch, and returns the time at which the workers' start-up ended."""
        ready_at = min(max(self.worker_ready_at[0] or now, began), now)
        epoch.workers_starting, self.worker_ready_at[0] = False, 0.0
        recorder.slots[LOADER_STARTUP_SECONDS] += ready_at - began
        return float(ready_at)


def install(context: Context) -> None:
    data, epochs = context.torch.utils.data, _Epochs()
    next_batch, make_iterator, create_fetcher = LOADER_NEXT.get(), data.DataLoader.__iter__, CREATE_FETCHER.get()

    @uncompiled
    @wraps(next_batch)
    def __next__(iterator: Any) -> Any:
        recorder, began = context.recorder or context.activate(), monotonic()
        if recorder is None or (entered := begin_wait(recorder, began)) is None:
            return next_batch(iterator)
        epoch = epochs.latest
        try:
            try:
                if epoch is None or epoch.iterator() is not iterator:
                    epoch = epochs.switch_to(iterator)
                if epoch.workers or (entered and epochs.awaited):
                    epochs.show_awaited_worker(recorder, epoch, iterator)
            except Exception as error:
                epoch = None
                context.failed("loader", error)
            batch = next_batch(iterator)
        except BaseException as error:
            if isinstance(error, StopIteration):
                count_end(recorder)
            hide_our_frames(error)
            raise
        finally:
            now = monotonic()
            end_wait(recorder, entered, now)
        try:
            if epoch is not None and epoch.workers_starting:
                began = epochs.count_startup(recorder, epoch, began, now)
            count_batch(recorder, entered, began, now)
            if epoch is not None and not recorder.manual_samples:  # last, since the batch's own code may raise
                size = epoch.batch_size
                recorder.slots[SAMPLES] += size if type(size) is int else size(iterator, batch) or 0
            if epoch is not None and epoch.token_tries and not recorder.manual_tokens:
                tokens = evident_tokens(batch)
                recorder.slots[TOKENS] += tokens
                epoch.token_tries = _TOKEN_TRIES if tokens else epoch.token_tries - 1
        except Exception as error:
            context.failed("loader", error)
        return batch

    @uncompiled
    @wraps(make_iterator)
    def __iter__(loader: Any) -> Any:
        recorder, began = context.recorder or context.activate(), monotonic()
        if recorder is None or (entered := begin_wait(recorder, began)) is None:
            return make_iterator(loader)
        try:
            epochs.worker_ready_at[0] = recorder.slots[AWAITED_WORKER] = 0.0
            return make_iterator(loader)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            now = monotonic()
            end_wait(recorder, entered, now)
            recorder.slots[LOADER_STARTUP_SECONDS] += now - began

    @transparent(create_fetcher)
    def note_worker_ready(*args: Any, **kwargs: Any) -> Any:  # a worker gets here after its worker_init_fn
        fetcher = create_fetcher(*args, **kwargs)
        if getattr(data.get_worker_info(), "id", None) == 0:
            epochs.worker_ready_at[0] = monotonic()
        return fetcher

    context.patches.replace(LOADER_NEXT.owner, LOADER_NEXT.name, __next__)
    context.patches.replace(data.DataLoader, "__iter__", __iter__)
    context.patches.replace(CREATE_FETCHER.owner, CREATE_FETCHER.name, staticmethod(note_worker_ready))
