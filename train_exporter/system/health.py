"""Contains the watcher's own failures: the first of each part is logged, and all are counted."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from train_exporter.system.terminal import printable

# Some parts run only while the job is in trouble, and may get no chance to show that an exception has passed. This is
# longer than their longest period, and shorter than the wait of TrainingCollectorFailing.
EXCEPTION_STANDS_SECONDS = 360.0


class Health:
    """Records which collectors work. Any thread may call it, so `log` must never block."""

    def __init__(self, log: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._log, self._clock = log, clock
        self._outcomes: dict[str, tuple[bool, float]] = {}  # the latest of each collector, and until when it stands
        self.errors: dict[str, int] = {}

    @property
    def up(self) -> dict[str, bool]:
        now = self._clock()
        return {collector: up for collector, (up, until) in self._outcomes.copy().items() if now < until}

    def worked(self, collector: str) -> None:
        self._outcomes[collector] = True, inf

    def failed(self, collector: str, problem: str, log: bool = True) -> None:
        self._outcomes[collector] = False, inf
        self.errors[collector] = count = self.errors.get(collector, 0) + 1
        if count == 1 and log:
            self._log(f"train-exporter: {printable(problem)}")

    @contextmanager
    def guard(self, collector: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(collector, f"{collector} failed ({type(error).__name__}: {error}); training is not affected")
            self._outcomes[collector] = False, self._clock() + EXCEPTION_STANDS_SECONDS
        else:
            self.worked(collector)
