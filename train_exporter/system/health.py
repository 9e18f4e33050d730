"""Contains the watcher's own failures: the first of each part is logged, and all are counted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from train_exporter.system.terminal import printable


class Health:
    """Records which collectors work. Any thread may call it, so `log` must never block."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self.up: dict[str, bool] = {}
        self.errors: dict[str, int] = {}

    def worked(self, collector: str) -> None:
        self.up[collector] = True

    def failed(self, collector: str, problem: str, log: bool = True) -> None:
        self.up[collector] = False
        self.errors[collector] = count = self.errors.get(collector, 0) + 1
        if count == 1 and log:
            self._log(f"train-exporter: {printable(problem)}")

    @contextmanager
    def guard(self, collector: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(collector, f"{collector} failed ({type(error).__name__}: {error}); training is not affected")
        else:
            self.worked(collector)
