"""Hands work that may block or fail, such as writing to a hung mount, to a thread of its own."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic

from train_exporter.system.health import Health
from train_exporter.system.threads import UnlistedThread

_MOST_WAITING = 32
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 30.0


class DeliveryError(Exception):
    """A task's failure. Its text goes into the job's log, so it must hold no secret."""

    def __init__(self, problem: str, retry: bool = True) -> None:
        super().__init__(problem)
        self.retry = retry


class RetryQueue:
    """Delivers in order, retrying with back-off. A newer task takes the place of a waiting one with the same key."""

    def __init__(self, collector: str, health: Health) -> None:
        self._collector, self._health = collector, health
        self._changed = threading.Condition()
        self._tasks: dict[Hashable, Callable[[], None]] = {}
        self._running = False
        self._retry_at = 0.0

    def put(self, key: Hashable, deliver: Callable[[], None]) -> None:
        with self._changed:
            self._tasks[key] = partial(deliver)  # a new object, so that the worker can tell if it was replaced
            if len(self._tasks) > _MOST_WAITING:
                del self._tasks[list(self._tasks)[1]]  # the oldest stays: it is running, and shows how trouble began
            self._start()

    def flush(self, seconds: float) -> bool:
        """Retries at once, and returns whether every task was done within `seconds`."""
        with self._changed:
            self._retry_at = 0.0
            self._changed.notify_all()
            self._start()
            return self._changed.wait_for(lambda: not self._tasks, seconds)

    def _start(self) -> None:
        if self._tasks and not self._running:
            try:
                UnlistedThread(self._work)
                self._running = True
            except RuntimeError as error:  # out of threads, or the interpreter is shutting down
                self._health.failed(self._collector, f"{self._collector} cannot start a thread ({error})")

    def _work(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                while (pause := self._retry_at - monotonic()) > 0:
                    self._changed.wait(pause)
                if not self._tasks:
                    self._running = False
                    return
                key, task = next(iter(self._tasks.items()))
            done = self._attempt(task)
            with self._changed:
                if done and self._tasks.get(key) is task:
                    del self._tasks[key]
                self._retry_at = 0.0 if done else monotonic() + delay
                delay = _FIRST_RETRY_SECONDS if done else min(2 * delay, _LAST_RETRY_SECONDS)
                self._changed.notify_all()

    def _attempt(self, task: Callable[[], None]) -> bool:
        """Runs the task, and returns False if it should be retried."""
        try:
            task()
        except DeliveryError as error:
            self._health.failed(self._collector, str(error))
            return not error.retry
        except Exception as error:  # a bug of ours, whose text might quote a secret
            self._health.failed(self._collector, f"{self._collector} failed ({type(error).__name__})")
        else:
            self._health.worked(self._collector)
        return True
