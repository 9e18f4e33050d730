"""The one thread that we run in a rank: the heartbeat, polling for completions, and the connection to the watcher."""

import os
import signal
import threading
from collections.abc import Callable
from time import monotonic

from train_exporter.board import layout
from train_exporter.rank.frames import current_frames, describe_stack
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.watcher_connection import WatcherConnection

PERIOD_SECONDS = 0.2
_MOST_THREADS = 64
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}  # these must never be blocked


class Housekeeper:
    def __init__(
        self, recorder: Recorder, connection: WatcherConnection, failed: Callable[[str, BaseException], None]
    ) -> None:
        self._connection = connection
        self._recorder, self._failed = recorder, failed
        self._running = threading.Lock()  # a bare lock is the cheapest thing to wait on
        self._thread = threading.Thread(target=self._loop, name="train-exporter", daemon=True)
        recorder.on_request["stacks"] = self._publish_stacks

    def start(self) -> None:
        # The first contact is made on the caller's thread, so that the watcher knows a rank that freezes at once.
        self._run("watcher", self._tend_connection, monotonic())
        self._running.acquire()
        self._thread.start()

    def stop(self) -> None:
        """A daemon thread that is inside torch when the interpreter exits aborts the process, so it is joined."""
        if self._thread.is_alive():
            self._running.release()
            self._thread.join(timeout=2.0)
        self._connection.close()

    def _loop(self) -> None:
        # If the kernel chose this thread for a signal, the training thread's system call would not be interrupted.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        recorder = self._recorder
        while not self._running.acquire(timeout=PERIOD_SECONDS):
            recorder.slots[layout.HEARTBEAT_AT] = now = monotonic()
            self._run("watcher", self._tend_connection, now)
            self._run("lifecycle", self._follow_training_thread, now)
            for probe, task in recorder.tasks:
                self._run(probe, task, now)

    def _run(self, probe: str, task: Callable[[float], object], now: float) -> None:
        try:
            task(now)
        except Exception as error:
            self._failed(probe, error)

    def _follow_training_thread(self, now: float) -> None:
        """If the script trained on a thread that has since ended, its main thread is the one to watch."""
        recorder, main = self._recorder, threading.main_thread()
        task = f"/proc/self/task/{int(recorder.slots[layout.TRAINING_THREAD])}"
        if recorder.training_thread != main.ident and not os.path.exists(task):
            recorder.set_training_thread(main)

    def _tend_connection(self, now: float) -> None:
        if answer := self._recorder.on_request.get(self._connection.tend(now) or ""):
            answer(now)

    def _publish_stacks(self, now: float) -> None:
        """The watcher asks for these when py-spy may not read the process."""
        frames = current_frames()
        threads = [
            {"name": thread.name[:80], "ident": thread.ident, "id": thread.native_id, "frames": describe_stack(frame)}
            for thread in threading.enumerate()[:_MOST_THREADS]
            if thread is not self._thread and (frame := frames.get(thread.ident or 0))
        ]
        del frames
        threads.sort(key=lambda thread: thread["ident"] != self._recorder.training_thread)
        while threads and not self._recorder.board.write(layout.STACKS, {"at": now, "threads": threads}):
            del threads[len(threads) // 2 :]
