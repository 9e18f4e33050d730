"""What `step`, `phase` and `watch` do while the exporter is on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ContextDecorator
from numbers import Real
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from train_exporter.board import layout
from train_exporter.model.vocabulary import PHASES
from train_exporter.rank.probes import device
from train_exporter.rank.probes.batch_sizes import leading_size
from train_exporter.rank.probes.loader import begin_wait, count_batch, end_wait
from train_exporter.rank.recorder import Recorder

if TYPE_CHECKING:
    from train_exporter.rank.exporter import Exporter

Batch = TypeVar("Batch")


def end_step(exporter: Exporter, samples: object, tokens: object) -> None:
    if (recorder := exporter.recorder or exporter.activate()) is None:
        return
    slots = recorder.slots
    if not recorder.manual_steps:
        # What optimizers counted so far was part of this first step.
        recorder.manual_steps = True
        recorder.step_began -= slots[layout.STEP_HISTOGRAM]
        for slot in (layout.STEPS, *range(layout.STEP_HISTOGRAM, layout.STEP_HISTOGRAM + layout.HISTOGRAM_SLOTS)):
            slots[slot] = 0
        with exporter.guard("device"):
            device.publish_choice(exporter, recorder)
    if get_ident() != recorder.thread:
        recorder.adopt_thread()
    recorder.end_step(monotonic())
    try:
        if tokens is not None:
            slots[layout.TOKENS] += _amount("tokens", tokens)
        if samples is not None:
            counted = slots[layout.SAMPLES] if recorder.manual_samples else 0
            slots[layout.SAMPLES] = counted + _amount("samples", samples)
            recorder.manual_samples = True
    except (TypeError, ValueError, RuntimeError) as error:
        exporter.failed("steps", error)


def _amount(name: str, value: Any) -> float:
    if getattr(value, "is_cpu", False):  # reading any other tensor would wait for its device
        value = value.item()
    if not isinstance(value, Real) or not 0 <= float(value) < float("inf"):
        shown = repr(value) if isinstance(value, Real | str) else f"a {type(value).__name__}"
        raise ValueError(f"{name} is {shown}, but must be a number on the CPU, zero or more")
    return float(value)


class Phase(ContextDecorator):
    def __init__(self, find_exporter: Callable[[], Exporter | None], name: object, limit_seconds: object) -> None:
        self._find_exporter, self._name, self._limit_seconds = find_exporter, name, limit_seconds
        self._open: list[tuple[Recorder, tuple[int, float], float] | None] = []

    def __enter__(self) -> None:
        self._open.append(None)
        exporter = self._find_exporter()
        if exporter is None or (recorder := exporter.recorder or exporter.activate()) is None:
            return
        limit_seconds = 0.0
        with exporter.guard("lifecycle"):
            limit_seconds = 0.0 if self._limit_seconds is None else _limit(self._limit_seconds)
        with exporter.guard("lifecycle"):
            entry = (_phase_index(recorder, str(self._name)), limit_seconds)
            recorder.declared.append(entry)
            self._open[-1] = recorder, entry, _publish_declared(recorder)

    def __exit__(self, *_: object) -> None:
        if opened := self._open.pop():
            recorder, entry, began = opened
            recorder.declared[:] = [other for other in recorder.declared if other is not entry]
            now = _publish_declared(recorder)
            if recorder.tracing:
                recorder.board.add_event(layout.EVENT_PHASE + entry[0], began, now)


def _limit(value: Any) -> float:
    from train_exporter.settings import parse_setting

    return 1e12 if value == float("inf") else float(parse_setting("grace", value, "limit_seconds"))


def _phase_index(recorder: Recorder, name: str) -> int:
    name = "".join(char if char.isprintable() else "?" for char in name[:64]) or "unnamed"
    if name in PHASES:
        return PHASES.index(name)
    names = recorder.phase_names
    if name not in names and len(PHASES) + len(names) >= layout.MAX_PHASES - 1:
        name = "other"  # each name is a label value, so names such as "epoch 17" must not pile up
    if name not in names:
        names[name] = len(PHASES) + len(names)
        recorder.board.write(layout.PHASE_NAMES, list(names))
    return names[name]


def _publish_declared(recorder: Recorder) -> float:
    slots, declared = recorder.slots, recorder.declared
    slots[layout.PROGRESS_AT] = now = monotonic()
    slots[layout.DECLARED_PHASE] = declared[-1][0] if declared else 0
    slots[layout.DECLARED_LIMIT] = next((limit for _, limit in reversed(declared) if limit), 0)
    recorder.apply_base(now)
    return now


def watched(exporter: Exporter, iterable: Iterable[Batch]) -> Iterable[Batch]:
    if isinstance(iterable, Iterator):
        return _WatchedIterator(exporter, iterable)
    wrapper: Any = _WatchedSized if isinstance(iterable, Sized) else _Watched
    if exporter.torch is not None and isinstance(iterable, dataset := exporter.torch.utils.data.IterableDataset):
        wrapper = type(wrapper.__name__, (wrapper, dataset), {})  # a DataLoader goes by the type
    return cast("Iterable[Batch]", wrapper(exporter, iterable))


class _Watched(Generic[Batch]):
    """Can be iterated again, and has the attributes of what it wraps."""

    def __init__(self, exporter: Exporter, iterable: Any) -> None:
        self._exporter, self._iterable = exporter, iterable

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterable"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        from train_exporter.attach import watch

        return watch, (self._iterable,)

    def __iter__(self) -> Iterator[Batch]:
        return _WatchedIterator(self._exporter, iter(self._iterable))


class _WatchedSized(_Watched[Batch]):
    def __len__(self) -> int:
        return len(self._iterable)

    def __getitem__(self, index: Any) -> Any:
        return self._iterable[index]


class _WatchedIterator(_Watched[Batch]):
    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        exporter = self._exporter
        recorder = exporter.recorder or exporter.activate()
        if recorder is None or (entered := begin_wait(recorder, began := monotonic())) is None:
            return next(self._iterable)  # type: ignore[no-any-return]
        recorder.manual_input |= entered
        try:
            batch: Batch = next(self._iterable)
        finally:
            end_wait(recorder, entered, now := monotonic())
        try:
            count_batch(recorder, began, now, leading_size(batch))
        except Exception as error:
            exporter.failed("loader", error)
        return batch
