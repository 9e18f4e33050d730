"""The one thread that we run in a rank: the heartbeat, polling for completions, and the connection to the watcher."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from train_exporter.board import layout
from train_exporter.rank.frames import current_frames, describe_stack
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.watcher_connection import WatcherConnection
from train_exporter.system.threads import UnlistedThread

PERIOD_SECONDS = 0.2
_BETWEEN_SECONDS = 0.0003
_MOST_THREADS = 64
_PAUSE_SECONDS = 0.1  # the longest that a fork waits for our thread to end


class Housekeeper:
    def __init__(
        self, recorder: Recorder, connection: WatcherConnection, failed: Callable[[str, BaseException], None]
    ) -> None:
        self._connection = connection
        self._recorder, self._failed = recorder, failed
        self._thread: UnlistedThread | None = None
        self._running = threading.Lock()  # held while the thread should go on; the cheapest thing to wait on
        self._tick_at = 0.0
        recorder.on_request["stacks"] = self._publish_stacks

    def start(self) -> None:
        # The first contact is made on the caller's thread, so that the watcher knows a rank that freezes at once.
        self._run("watcher", self._tend_connection, monotonic())
        self._tick_at = monotonic() + PERIOD_SECONDS
        self.resume()

    def stop(self) -> None:
        """A daemon thread that is inside torch when the interpreter exits aborts the process, so it is joined."""
        self._end_thread(2.0)
        self._connection.close()

    def pause_for_fork(self) -> None:
        """From Python 3.12, a fork warns if the process has a second thread. Ours must not be the reason.

        Only Python's threads are counted here, since native pools, such as numpy's, end later in the fork.
        """
        if threading.active_count() == 1 and (thread := self._thread) is not None:
            deadline = monotonic() + _PAUSE_SECONDS
            self._end_thread(_PAUSE_SECONDS)
            while os.path.exists(f"/proc/self/task/{thread.native_id}") and monotonic() < deadline:
                sleep(0.0001)  # the kernel counts a thread for a moment after its last line of Python

    def resume(self) -> None:
        """If a signal handler cuts this short, it may be called again."""
        if self._thread is None:
            with suppress(RuntimeError):
                self._running.release()  # ends a thread that such a call has started
            self._running = running = threading.Lock()
            running.acquire()
            self._thread = UnlistedThread(self._loop, running)

    def _end_thread(self, seconds: float) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._running.release()
            thread.join(seconds)

    def _loop(self, running: Any) -> None:
        recorder = self._recorder
        while not running.acquire(timeout=_BETWEEN_SECONDS if recorder.between_ticks else self._seconds_to_tick()):
            if recorder.between_ticks and self._seconds_to_tick():
                self._run("steps", recorder.between_ticks, monotonic())
                continue
            recorder.slots[layout.HEARTBEAT_AT] = now = monotonic()
            self._run("watcher", self._tend_connection, now)
            self._run("lifecycle", self._follow_training_thread, now)
            for probe, task in recorder.tasks:
                self._run(probe, task, now)
            self._tick_at = monotonic() + PERIOD_SECONDS  # kept across pauses, or frequent forks would stop the ticks

    def _seconds_to_tick(self) -> float:
        return max(self._tick_at - monotonic(), 0.0)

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
            if (frame := frames.get(thread.ident or 0))
        ]
        del frames
        threads.sort(key=lambda thread: thread["ident"] != self._recorder.training_thread)
        while threads and not self._recorder.board.write(layout.STACKS, {"at": now, "threads": threads}):
            del threads[len(threads) // 2 :]
