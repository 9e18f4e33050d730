"""Serves many connections on one thread, so that slow or idle callers hold nothing that a scrape needs.

The standard library's servers give each caller a thread, and asyncio logs to stderr and keeps global state: neither is
fit to run inside a rank. Responses are made in lanes, each with a thread that answers all its waiting requests at once.
"""

from __future__ import annotations

import queue
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from train_exporter.outputs.http.connection import Connection, Request, Response, plain

if TYPE_CHECKING:
    import ssl

    from train_exporter.system.health import Health

MOST_CONNECTIONS = 64  # that are still to send a request, and again for each lane
_REQUEST_SECONDS = 10.0
_RESPONSE_SECONDS = 30.0


class Lane:
    """`rest` is how long its thread pauses for each second of work, which bounds what callers can cost the job."""

    def __init__(self, name: str, answer: Callable[[Sequence[Request]], list[Response]], rest: float) -> None:
        self.name, self.answer, self.rest = name, answer, rest
        self.waiting: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()


class Loop:
    """`route` must not block. A request in the first of `lanes` is never dropped to make room while it waits."""

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        route: Callable[[Request], Response | Lane],
        lanes: Sequence[Lane],
        health: Health,
    ) -> None:
        self._listener, self._tls, self._route, self._lanes, self._health = listener, tls, route, lanes, health
        self._connections: dict[Connection, Lane | None] = {}  # oldest first
        self._answered: queue.SimpleQueue[tuple[Connection, Response]] = queue.SimpleQueue()
        self._bell, self._button = socket.socketpair()
        self._accept_after = 0.0
        self._closed = False
        for sock in (listener, self._bell, self._button):
            sock.setblocking(False)
        self._thread = threading.Thread(target=self._serve, name="train-exporter-endpoint", daemon=True)

    def start(self) -> None:
        self._thread.start()
        for lane in self._lanes:
            threading.Thread(target=self._work, args=(lane,), name=f"train-exporter-{lane.name}", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # frees the port now, even if a forked child holds the socket
        self._ring()
        for lane in self._lanes:
            lane.waiting.put(None)
        if self._thread.is_alive():
            self._thread.join(1.0)
        if not self._thread.is_alive():
            self.drop_sockets()

    def drop_sockets(self) -> None:
        """Closes our descriptors without a word to any peer, and takes no lock."""
        for sock in (self._listener, self._bell, self._button, *(each.socket for each in list(self._connections))):
            with suppress(OSError):
                sock.close()

    def _ring(self) -> None:
        with suppress(OSError):
            self._button.send(b".", socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        while not self._closed:
            try:
                self._turn()
            except Exception as error:
                if not self._closed:
                    self._health.failed("endpoint", f"the endpoint failed ({type(error).__name__}: {error})")
                    time.sleep(0.5)
        for connection in list(self._connections):
            self._drop(connection)
        self.drop_sockets()

    def _turn(self) -> None:
        poll, now = select.poll(), time.monotonic()
        poll.register(self._bell, select.POLLIN)
        if now >= self._accept_after and not self._first_lane_is_full():
            poll.register(self._listener, select.POLLIN)
        polled = {}
        for connection in list(self._connections):
            if now - connection.since > (_RESPONSE_SECONDS if connection.request else _REQUEST_SECONDS):
                self._drop(connection)
            elif connection.wants_to_write or not connection.request:
                poll.register(connection.socket, select.POLLOUT if connection.wants_to_write else select.POLLIN)
                polled[connection.socket.fileno()] = connection
        ready = dict(poll.poll(500 if self._connections or now < self._accept_after else None))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        while not self._answered.empty():
            self._advance(*self._answered.get())
        for descriptor in ready.keys() & polled.keys():
            self._advance(polled[descriptor])
        if self._listener.fileno() in ready and not self._closed:
            self._accept()

    def _first_lane_is_full(self) -> bool:
        first = self._lanes[0]
        return sum(lane is first and not each.response for each, lane in self._connections.items()) >= MOST_CONNECTIONS

    def _accept(self) -> None:
        try:
            sock, peer = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors or memory: the listener stays readable, so we would spin
            self._accept_after = time.monotonic() + 0.5
            raise
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = Connection(sock, peer[:2], self._tls)
        self._admit(connection, None)
        self._advance(connection)

    def _admit(self, connection: Connection, lane: Lane | None) -> None:
        """Makes room at the cost of the oldest connection from the address that has the most."""
        spare = [
            other
            for other, its_lane in self._connections.items()
            if its_lane is lane and (lane is not self._lanes[0] or other.response)
        ]
        if len(spare) >= MOST_CONNECTIONS:
            counts = Counter(other.peer[0] for other in spare)
            self._drop(max(spare, key=lambda other: counts[other.peer[0]]))
        self._connections[connection] = lane

    def _advance(self, connection: Connection, response: Response | None = None) -> None:
        if connection not in self._connections:
            return
        try:
            if not (connection.request or connection.response) and (request := connection.read()):
                if isinstance(routed := self._route(request), Lane):
                    self._admit(connection, routed)
                    routed.waiting.put(connection)
                else:
                    response = routed
            if response:
                connection.respond(response)
            if not connection.write():
                return
            if connection.request and connection.response and connection.response.delivered:
                connection.response.delivered(connection.request)
        except OSError:  # the caller left, or does not speak our TLS
            pass
        self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        connection.close()
        del self._connections[connection]

    def _work(self, lane: Lane) -> None:
        while not self._closed:
            batch = [lane.waiting.get()]
            while not lane.waiting.empty():
                batch.append(lane.waiting.get())
            asked = {each: each.request for each in batch if each and each.request and each in self._connections}
            if self._closed or not asked:
                continue
            began = time.thread_time()
            responses = [plain(500, "The exporter failed to answer; the job's log says why.")] * len(asked)
            with self._health.guard("endpoint"):
                responses = lane.answer(list(asked.values()))
            for (connection, request), response in zip(asked.items(), responses, strict=True):
                if request.accepts_gzip:
                    _ = response.gzipped  # here, so that the loop need not wait for it
                self._answered.put((connection, response))
            self._ring()
            time.sleep(min((time.thread_time() - began) * lane.rest, 1.0))
