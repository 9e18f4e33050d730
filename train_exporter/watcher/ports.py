"""Chooses the watcher's port."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from train_exporter.launch.identity import Launch
from train_exporter.settings import DEFAULT_PORT, Settings, parse_address
from train_exporter.system import sockets
from train_exporter.system.endpoints import announcement
from train_exporter.system.health import Health

PORT_REQUEST = b"port"  # sent back if it is granted
_PORTS_TRIED = 200
_RETRY_SECONDS = 1.0


class _Server(Protocol):
    def listen(self, host: str, port: int) -> None: ...


class Port:
    """Keeps trying until the server listens. `sign` is readable when another watcher asks for our port."""

    def __init__(self, settings: Settings, launch: Launch, offset: int, health: Health) -> None:
        host, port = parse_address(settings.listen) if settings.listen else (None, None)
        self.host = host if host is not None else "" if launch.scheduled or launch.multi_node else "127.0.0.1"
        self._first, self._explicit = (port or DEFAULT_PORT) + offset, port is not None
        self._health = health
        self.number: int | None = None
        self.sign: socket.socket | None = None
        self._retry_at = 0.0

    def open(self, server: _Server, now: float, on_open: Callable[[], None]) -> None:
        if self.number is not None or now < self._retry_at:
            return
        self._retry_at = now + _RETRY_SECONDS
        for port in range(self._first, min(self._first + (1 if self._explicit else _PORTS_TRIED), 65536)):
            try:
                self._listen(server, port)
            except OSError as error:
                problem = error.strerror or str(error)
                if error.errno != errno.EADDRINUSE:
                    break
            else:
                self.number = port
                with suppress(OSError):
                    self.sign = sockets.listen(announcement(self.host, port))
                self._health.worked("listen")
                on_open()
                return
        else:
            problem = os.strerror(errno.EADDRINUSE)
        address = f"{self.host}:{self._first}"
        self._health.failed("listen", f"cannot serve on {address} ({problem}); will keep trying, and training goes on")

    def _listen(self, server: _Server, port: int) -> None:
        try:
            server.listen(self.host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not self._ask_for(port):
                raise
            server.listen(self.host, port)

    def _ask_for(self, port: int) -> bool:
        """A watcher whose job is over gives its port up, or each new run would move away from Prometheus."""
        for host in dict.fromkeys((self.host, "", "127.0.0.1")):
            with suppress(OSError), sockets.connect(announcement(host, port)) as holder:
                holder.settimeout(2.0)
                holder.send(PORT_REQUEST, socket.MSG_NOSIGNAL)
                if holder.recv(16) == PORT_REQUEST:
                    return True
        return False
