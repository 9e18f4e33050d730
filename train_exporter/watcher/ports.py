"""Chooses the watcher's port."""

import errno
import math
import os
import socket
from contextlib import suppress

from train_exporter.board.reader import Identity
from train_exporter.launch.identity import Launch
from train_exporter.outputs.http.access import SecurityError
from train_exporter.outputs.http.endpoint import Endpoint
from train_exporter.settings import DEFAULT_PORT, Settings, parse_address
from train_exporter.system import sockets
from train_exporter.system.endpoints import announcement
from train_exporter.system.health import Health

PORT_REQUEST = b"port"  # one watcher sends this to ask for another's port, and gets it back if that is granted
_PORTS_TRIED = 200
_RETRY_SECONDS = 1.0


class Port:
    """`requests` announces the port to commands, and is readable when another watcher asks for it."""

    def __init__(self, settings: Settings, launch: Launch, first: Identity, health: Health) -> None:
        host, port = parse_address(settings.listen) if settings.listen else (None, None)
        default_host = "" if launch.scheduled or launch.multi_node else "127.0.0.1"
        self.host = default_host if host is None else host
        local_rank = first.rank if first.local_rank is None and not launch.multi_node else first.local_rank
        offset = (local_rank or 0) if settings.serve == "rank" else 0  # each rank then needs a port of its own
        self._first, self._explicit = (port or DEFAULT_PORT) + offset, port is not None
        self._health = health
        self.number: int | None = None
        self.requests: socket.socket | None = None
        self._retry_at = 0.0

    def open(self, server: Endpoint, now: float) -> bool:
        """Tries to listen, at most once a second. Returns True from the one call that succeeds."""
        if self.number is not None or now < self._retry_at:
            return False
        self._retry_at, problem = now + _RETRY_SECONDS, os.strerror(errno.EADDRINUSE)
        for port in range(self._first, min(self._first + (1 if self._explicit else _PORTS_TRIED), 65536)):
            try:
                self._listen(server, port)
            except SecurityError as error:
                self._retry_at = math.inf
                self._health.failed("listen", f"nothing is served, and training goes on: {error}")
                return False
            except OSError as error:
                problem = error.strerror or str(error)
                if error.errno != errno.EADDRINUSE:
                    break
            else:
                self.number = port
                with suppress(OSError):
                    self.requests = sockets.listen(announcement(self.host, port))
                self._health.worked("listen")
                return True
        address = f"{self.host}:{self._first}"
        self._health.failed("listen", f"cannot serve on {address} ({problem}); will keep trying, and training goes on")
        return False

    def release(self, server: Endpoint, retry_at: float) -> None:
        server.close()
        if self.requests is not None:
            self.requests.close()
        self.number, self.requests, self._retry_at = None, None, retry_at

    def _listen(self, server: Endpoint, port: int) -> None:
        try:
            server.listen(self.host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not self._ask_for(port):
                raise
            server.listen(self.host, port)

    def _ask_for(self, port: int) -> bool:
        """A watcher whose job is over gives its port up, or each new run would move to one that nobody scrapes."""
        for host in dict.fromkeys((self.host, "", "127.0.0.1")):
            with suppress(OSError), sockets.connect(announcement(host, port)) as holder:
                holder.settimeout(2.0)
                holder.send(PORT_REQUEST, socket.MSG_NOSIGNAL)
                if holder.recv(16) == PORT_REQUEST:
                    return True
        return False
