"""The one thread that we run in a rank: the heartbeat, polling for completions, and the link to the watcher."""

from __future__ import annotations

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


class Housekeeper:
    def __init__(
        self, recorder: Recorder, link: WatcherConnection, failed: Callable[[str, BaseException], None]
    ) -> None:
        self.link = link
        self._recorder, self._failed = recorder, failed
        self._running = threading.Lock()  # a bare lock is the cheapest thing to wait on
        self._thread = threading.Thread(target=self._loop, name="train-exporter", daemon=True)

    def start(self) -> None:
        # On the caller's thread, so that a rank that forks or freezes at once is already known to the watcher.
        self._run("watcher", self._tend_link, monotonic())
        self._running.acquire()
        self._thread.start()

    def stop(self) -> None:
        """A daemon thread that is inside torch when the interpreter exits aborts the process, so it is joined."""
        if self._thread.is_alive():
            self._running.release()
            self._thread.join(timeout=2.0)
        self.link.close()

    def _loop(self) -> None:
        # A signal delivered to this thread would not interrupt the training thread's system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        recorder = self._recorder
        while not self._running.acquire(timeout=PERIOD_SECONDS):
            recorder.slots[layout.HEARTBEAT_AT] = now = monotonic()
            self._run("watcher", self._tend_link, now)
            self._run("lifecycle", self._follow_training_thread, now)
            for probe, task in recorder.tasks:
                self._run(probe, task, now)

    def _run(self, probe: str, task: Callable[[float], None], now: float) -> None:
        try:
            task(now)
        except Exception as error:
            self._failed(probe, error)

    def _follow_training_thread(self, now: float) -> None:
        """When a thread that trained has ended, the script goes on in the main one."""
        recorder, main = self._recorder, threading.main_thread()
        task = f"/proc/self/task/{int(recorder.slots[layout.TRAINING_THREAD])}"
        if recorder.thread != main.ident and not os.path.exists(task):
            recorder.adopt_thread(main)

    def _tend_link(self, now: float) -> None:
        request = self.link.tend(now)
        if request == "stacks":
            self._publish_stacks(now)
        elif request == "ping_device" and (clock := self._recorder.device) is not None:
            clock.ask(now)

    def _publish_stacks(self, now: float) -> None:
        """For where py-spy is denied. Only function, file and line are taken."""
        frames = current_frames()
        threads = [
            {"name": thread.name[:80], "ident": thread.ident, "id": thread.native_id, "frames": describe_stack(frame)}
            for thread in threading.enumerate()[:_MOST_THREADS]
            if thread is not self._thread and (frame := frames.get(thread.ident or 0))
        ]
        del frames
        threads.sort(key=lambda thread: thread["ident"] != self._recorder.thread)
        while threads and not self._recorder.board.write(layout.STACKS, {"at": now, "threads": threads}):
            del threads[len(threads) // 2 :]


_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
