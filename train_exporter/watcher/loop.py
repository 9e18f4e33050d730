"""The watcher's event loop: ranks arrive and end, `run` reports the end of the job, and time passes."""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from train_exporter.board import layout
from train_exporter.launch.identity import Launch
from train_exporter.settings import Settings
from train_exporter.system import exits, sockets
from train_exporter.system.terminal import printable
from train_exporter.watcher.console import Console
from train_exporter.watcher.job.member import Member
from train_exporter.watcher.ports import PORT_REQUEST
from train_exporter.watcher.session import Session

TICK_SECONDS, ALERT_TICK_SECONDS = 1.0, 0.4
_SETTLE_SECONDS = 0.3  # after a rank's end, so that one verdict covers all that end together
LINGER_SECONDS = 35.0  # two scrapes at 15 s or one at 30 s
_RESTART_SECONDS = 300.0  # how long a living launcher may take to bring failed ranks back


class Watcher:
    def __init__(self, listener: socket.socket) -> None:
        self.listener, self.console = listener, Console()
        self.session: Session | None = None
        self.selector = selectors.DefaultSelector()
        self.done = False
        self._pidfds: dict[Member, int | None] = {}
        self._problems: set[str] = set()
        self._tick_at = time.monotonic() + TICK_SECONDS
        self._empty_since: float | None = time.monotonic()
        self._over = False
        self._ending_runs: list[socket.socket] = []
        self._sign: socket.socket | None = None
        listener.setblocking(False)
        self._on(listener, self._accept)

    @property
    def has_ranks(self) -> bool:
        return bool(self._pidfds)

    def _on(self, source: Any, handler: Callable[[], None]) -> None:
        self.selector.register(source, selectors.EVENT_READ, handler)

    def run(self) -> None:
        while not self.done:
            wait_seconds = self._tick_at - time.monotonic()
            for key, _ in self.selector.select(min(wait_seconds, 0.05) if self._ending_runs else wait_seconds):
                if key.fd in self.selector.get_map():
                    self._guarded(key.data)
            if time.monotonic() >= self._tick_at:
                self._guarded(self.tick)
            self._guarded(self._release_runs)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if self.session is None:
                self.console.write(f"train-exporter: the watcher cannot start ({printable(repr(error))})")
                self.done = True
            else:
                self.session.health.failed("watcher", f"the watcher met an error, and goes on: {error!r}")

    def _accept(self) -> None:
        while (link := sockets.accept(self.listener)) is not None:
            self._on(link, partial(self._receive, link))

    def _receive(self, link: socket.socket) -> None:
        message, fds = sockets.receive(link)
        try:
            if message is None:
                self._hung_up(link)
            elif message.get("type") == "rank" and fds:
                if len(fds) > 1:
                    self.console.open(fds.pop())
                self._admit(link, message, fds[0])
            elif message.get("type") == "cancel" and self.session is not None:
                self.session.job.cancelled_at = message["at"]
            elif message.get("type") == "end":
                self._command_ended(link, message)
        finally:
            for fd in fds:
                os.close(fd)

    def _admit(self, link: socket.socket, hello: dict[str, Any], board_fd: int) -> None:
        member, launch = Member(sockets.peer_pid(link), board_fd, link), Launch(**hello["launch"])
        for problem in hello["problems"]:
            if problem not in self._problems:
                self._problems.add(problem)
                self.console.write(f"train-exporter: {printable(problem)}")
        if self.session is None:
            self.session = Session(launch, Settings(**hello["settings"]), member, self.console)
        self._note_exits()
        self.session.admit(member, launch.attempt, hello["since"])
        self._empty_since, self._over = None, False
        self._pidfds[member] = pidfd = exits.open_pidfd(member.pid)
        if pidfd is not None:
            self._on(pidfd, partial(self._ended, member))
        sockets.send(link, {"type": "welcome", "pid": os.getpid()})
        self._tick_at = min(self._tick_at, time.monotonic() + 0.02)

    def _hung_up(self, link: socket.socket) -> None:
        self.selector.unregister(link)
        link.close()
        for member in [member for member in self._pidfds if member.link is link]:
            member.link = None
        self._note_exits()

    def _note_exits(self) -> None:
        for member in list(self._pidfds):
            if member.board.slots[layout.STOPPED_AT] or exits.has_ended(member.pid):
                self._ended(member)

    def _ended(self, member: Member) -> None:
        if member not in self._pidfds or self.session is None:
            return
        pidfd, now = self._pidfds.pop(member), time.monotonic()
        status = 0 if member.board.slots[layout.STOPPED_AT] else exits.exit_status(member.pid, pidfd)
        with self.session.lock:
            self.session.job.ended(member, status, now)
        if pidfd is not None:
            self.selector.unregister(pidfd)
            os.close(pidfd)
        self._tick_at = now + (_SETTLE_SECONDS if self._pidfds else 0.05)

    def tick(self) -> None:
        now = time.monotonic()
        self._tick_at = now + TICK_SECONDS
        session = self.session
        if session is not None:
            for member in [
                member for member, pidfd in self._pidfds.items() if pidfd is None and exits.has_ended(member.pid)
            ]:
                self._ended(member)
            if session.tick():
                self._tick_at = now + ALERT_TICK_SECONDS
            if session.port.sign is not None and self._sign is None:
                self._sign = session.port.sign
                self._on(self._sign, self._port_wanted)
        if self._pidfds:
            return
        self.console.close()
        self._empty_since = self._empty_since or now
        restart_expected = (
            session is not None and self._may_restart(session) and now - self._empty_since < _RESTART_SECONDS
        )
        if not restart_expected:
            self._job_over()
            self.done = now - self._empty_since > LINGER_SECONDS

    def _may_restart(self, session: Session) -> bool:
        launcher = session.launch.launcher_pid
        unfinished = any(member.status != 0 for member in session.job.ranks)
        return not self._over and unfinished and launcher is not None and not exits.has_ended(launcher)

    def _job_over(self) -> None:
        if self.session is not None and not self._over:
            self._over = True
            self.session.job_over()

    def _command_ended(self, run: socket.socket, message: dict[str, Any]) -> None:
        self._note_exits()
        if self.session is not None:
            for member in self.session.job.members:
                if member.pid == message["pid"] and member.status is None:
                    member.status = message["status"]
        if self._pidfds or self.session is None:  # other tasks of the job, under other `run`s, go on
            sockets.send(run, {"type": "done"})
            return
        self.tick()
        self._job_over()
        self.session.responder.flush(2.0)
        self.console.flush(0.5)
        sockets.send(run, {"type": "summary", "lines": self.session.last_words()})
        due = self._last_scrape_due()
        sockets.send(run, {"type": "waiting", "seconds": max(due - time.monotonic(), 0.0) if due else 0.0})
        self._ending_runs.append(run)

    def _last_scrape_due(self) -> float | None:
        return self.session.endpoint.scrapers.last_due(self._empty_since or 0.0) if self.session else None

    def _release_runs(self) -> None:
        if not self._ending_runs or self.session is None:
            return
        due = self._last_scrape_due()
        if due is None or time.monotonic() > due:
            self.session.withdraw()
            while self._ending_runs:
                sockets.send(self._ending_runs.pop(), {"type": "done"})

    def rank_is_leaving(self) -> None:
        """Under serve=rank, where the watcher cannot wait to see its rank's exit."""
        for member in list(self._pidfds):
            self._ended(member)
        if self.session is not None:
            self.session.tick()
            for line in self.session.last_words(summary=sockets.RUN_VARIABLE in os.environ):
                self.console.write(f"train-exporter: {printable(line)}")
        self.tick()
        while (due := self._last_scrape_due()) and time.monotonic() < due:
            time.sleep(0.05)

    def _port_wanted(self) -> None:
        while self._sign is not None and (asker := sockets.accept(self._sign)) is not None:
            with asker, suppress(OSError):
                asker.settimeout(0.1)
                if asker.recv(16) != PORT_REQUEST or self.session is None:  # a command that looks for watchers
                    continue
                self._note_exits()
                if not (self._pidfds or self._ending_runs or self._may_restart(self.session)):
                    self.tick()
                    self.session.endpoint.close()
                    self._sign.close()
                    self._sign, self.done = None, True
                    asker.send(PORT_REQUEST)

    def close(self, flush_seconds: float) -> None:
        self.listener.close()
        self._job_over()
        if self.session is not None:
            self.session.close(flush_seconds)
        self.console.close()
        self.console.flush(1.0)
        for key in list(self.selector.get_map().values()):
            key.fileobj.close() if isinstance(key.fileobj, socket.socket) else os.close(key.fd)
        self.selector.close()
