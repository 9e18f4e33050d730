"""Serves all connections on one thread, so that slow or idle callers hold nothing that a scrape needs.

This loop stands in for two that the standard library offers. `socketserver` needs a thread for each slow caller, and
`asyncio` would add 2 MB to the watcher.
"""

from __future__ import annotations

import queue
import select
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from train_exporter.outputs.http.messages import Request, Response, plain
from train_exporter.system.health import Health
from train_exporter.system.threads import UnlistedThread

if TYPE_CHECKING:  # these take 3 MB, which a watcher that nobody calls does without
    import ssl

    from train_exporter.outputs.http.connection import Connection

MOST_CONNECTIONS = 64  # that have yet to send a request, and as many again for each worker


@dataclass(eq=False)
class Worker:
    """A thread that makes the responses to all its waiting requests at once."""

    answer: Callable[[Sequence[Request]], list[Response]]
    rest_ratio: float  # its pause for each second of work, which bounds the CPU that callers can take from the job
    never_drops: bool = False  # when it is full, new callers wait in the kernel's backlog and displace no request
    waiting: queue.SimpleQueue[Connection | None] = field(default_factory=queue.SimpleQueue)


class Server:
    """`route` runs on the server's one thread, so it must not block."""

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        route: Callable[[Request], Response | Worker],
        workers: Sequence[Worker],
        health: Health,
    ) -> None:
        self._listener, self._tls, self._route, self._workers, self._health = listener, tls, route, workers, health
        self._connections: dict[Connection, Worker | None] = {}  # oldest first
        self._answered: queue.SimpleQueue[tuple[Connection, Response]] = queue.SimpleQueue()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._own_sockets = listener, self._wakeup_reader, self._wakeup_writer
        for sock in self._own_sockets:
            sock.setblocking(False)
        self._accept_after = 0.0
        self._closed = False
        self._thread: UnlistedThread | None = None

    def start(self) -> None:
        # These threads block SIGPIPE, which writing to a caller that has left raises, and which could kill a rank.
        self._thread = UnlistedThread(self._serve)
        for each in self._workers:
            UnlistedThread(self._work, each)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # frees the port now, even if a forked child holds the socket
        self._wake()
        for worker in self._workers:
            worker.waiting.put(None)
        if self._thread is not None:
            self._thread.join(1.0)
        if self._thread is None or not self._thread.is_alive():
            self.close_descriptors()

    def close_descriptors(self) -> None:
        """Takes no lock and sends nothing to any caller, so a forked child can call it and not disturb its parent."""
        for sock in (*self._own_sockets, *(each.socket for each in list(self._connections))):
            with suppress(OSError):
                sock.close()

    def _wake(self) -> None:
        with suppress(OSError):
            self._wakeup_writer.send(b".", socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        while not self._closed:
            try:
                self._poll()
            except Exception as error:
                if not self._closed:
                    self._health.failed("endpoint", f"the endpoint failed ({type(error).__name__}: {error})")
                    time.sleep(0.5)
        for connection in list(self._connections):
            self._drop(connection)
        self.close_descriptors()

    def _poll(self) -> None:
        poll, now = select.poll(), time.monotonic()
        poll.register(self._wakeup_reader, select.POLLIN)
        if now >= self._accept_after and sum(map(self._must_keep, self._connections)) < MOST_CONNECTIONS:
            poll.register(self._listener, select.POLLIN)
        for connection in list(self._connections):
            if now > connection.deadline:
                self._drop(connection)
            elif connection.awaited_event:
                poll.register(connection.socket, connection.awaited_event)
        ready = dict(poll.poll(500 if self._connections or now < self._accept_after else None))
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        while not self._answered.empty():
            connection, response = self._answered.get()
            connection.respond(response)
            self._advance(connection)
        for connection in [each for each in self._connections if each.socket.fileno() in ready]:
            self._advance(connection)
        if self._listener.fileno() in ready and not self._closed:
            self._accept()

    def _accept(self) -> None:
        try:
            from train_exporter.outputs.http.connection import Connection

            sock, peer = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors or memory: the listener stays readable, so polling it would spin
            self._accept_after = time.monotonic() + 0.5
            raise
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(sock, peer[:2], self._tls, self._dispatch)
        self._admit(connection, None)
        self._advance(connection)

    def _dispatch(self, connection: Connection, request: Request) -> Response | None:
        routed = self._route(request)
        if isinstance(routed, Response):
            return routed
        self._admit(connection, routed)
        routed.waiting.put(connection)
        return None

    def _must_keep(self, connection: Connection) -> bool:
        worker = self._connections[connection]
        return worker is not None and worker.never_drops and not connection.response

    def _admit(self, connection: Connection, worker: Worker | None) -> None:
        """If the worker has no room, this drops its oldest connection from the address that has the most."""
        others = [each for each, its in self._connections.items() if its is worker and not self._must_keep(each)]
        if len(others) >= MOST_CONNECTIONS:
            counts = Counter(each.peer[0] for each in others)
            self._drop(max(others, key=lambda each: counts[each.peer[0]]))
        self._connections[connection] = worker

    def _advance(self, connection: Connection) -> None:
        if connection in self._connections and connection.advance():
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        connection.close()
        del self._connections[connection]

    def _work(self, worker: Worker) -> None:
        while not self._closed:
            batch = [worker.waiting.get()]
            while not worker.waiting.empty():
                batch.append(worker.waiting.get())
            requests = {each: each.request for each in batch if each in self._connections and each.request}
            if self._closed or not requests:
                continue
            began = time.thread_time()
            responses = [plain(500, "The exporter failed to answer; the job's log says why.")] * len(requests)
            with self._health.guard("endpoint"):
                responses = worker.answer(list(requests.values()))
            for (connection, request), response in zip(requests.items(), responses, strict=True):
                if request.accepts_gzip:
                    _ = response.gzipped  # compressed here and cached, so that the server's thread is not held up
                self._answered.put((connection, response))
            self._wake()
            time.sleep(min((time.thread_time() - began) * worker.rest_ratio, 1.0))
