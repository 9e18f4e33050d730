"""The job's stderr, written from a thread so that a full pipe blocks nothing else."""

import os
import select
import threading
import time
from collections import deque
from contextlib import suppress

from train_exporter.system.terminal import printable
from train_exporter.system.threads import UnlistedThread


class Console:
    def __init__(self) -> None:
        self._fd: int | None = None
        self._texts: deque[str] = deque(maxlen=64)
        self._changed = threading.Condition()
        self._close_at: float | None = None
        self._writing = False

    def open(self, fd: int) -> None:
        """Takes ownership of a rank's stderr. If another rank's is open already, that one stays in use."""
        with self._changed:
            self._close_at = None
            if self._fd is not None:
                os.close(fd)
                return
            self._fd = fd
        try:
            UnlistedThread(self._run, fd)
        except RuntimeError:  # out of threads; the next rank to connect brings its stderr again
            self._close_at = time.monotonic() + 0.2
            with suppress(OSError):
                self._write(fd, b"train-exporter: the watcher cannot start a thread; see `ulimit -u` and `ulimit -v`\n")
            self._fd = None
            os.close(fd)
            raise

    def say(self, line: str) -> None:
        self.write(f"train-exporter: {printable(line)}")

    def write(self, text: str) -> None:
        with self._changed:
            self._texts.append(text.rstrip("\n") + "\n")
            self._changed.notify_all()

    def close(self, seconds: float = 1.0) -> None:
        """Closes the stderr within `seconds`, without waiting. A reader of the job's output gets no EOF until then."""
        with self._changed:
            self._close_at = self._close_at or time.monotonic() + seconds
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fd is None or not (self._texts or self._writing), seconds)

    def close_in_forked_child(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def _run(self, fd: int) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._texts or self._close_at is not None)
                if not self._texts:
                    os.close(fd)
                    self._fd = None
                    return
                data, self._writing = self._texts.popleft().encode(errors="replace"), True
            with suppress(OSError):
                self._write(fd, data)

    def _write(self, fd: int, data: bytes) -> None:
        # O_NONBLOCK would change the job's own stderr too, so we write only what poll says will fit.
        poller = select.poll()
        poller.register(fd, select.POLLOUT)
        while data and (self._close_at is None or time.monotonic() < self._close_at):
            if poller.poll(200):
                data = data[os.write(fd, data[: select.PIPE_BUF]) :]
