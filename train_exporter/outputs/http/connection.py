"""One request and its response, over a socket that never blocks."""

from __future__ import annotations

import socket
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl

Address = tuple[str, int]

HTTPS_ONLY = "This endpoint speaks HTTPS."
_LONGEST_REQUEST = 32 << 10
_CHUNK = 64 << 10
_TLS_HANDSHAKE = b"\x16"


@dataclass(frozen=True, eq=False)
class Request:
    method: str
    path: str
    headers: Mapping[str, str]  # by lower-case name
    peer: Address
    local: Address
    began: float  # time.monotonic()

    @property
    def accepts_gzip(self) -> bool:
        for offer in self.headers.get("accept-encoding", "").lower().replace(" ", "").split(","):
            coding, _, weight = offer.partition(";q=")
            if coding == "gzip":
                return not weight or bool(weight.strip("0."))
        return False


@dataclass
class Response:
    """May be shared by many connections."""

    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[str, ...] = field(default=())
    delivered: Callable[[Request], None] | None = None  # called once a caller has been sent all of the body

    @cached_property
    def gzipped(self) -> bytes:
        compressor = zlib.compressobj(3, wbits=31)
        return compressor.compress(self.body) + compressor.flush()


def plain(status: int, text: str, *headers: str) -> Response:
    return Response(status, f"{text}\n".encode(), headers=headers)


class Connection:
    """Any method may raise OSError, after which only `close` is of use."""

    def __init__(self, sock: socket.socket, peer: Address, tls: ssl.SSLContext | None) -> None:
        self.socket, self.peer = sock, peer
        self.since = time.monotonic()  # when it connected, or its request or response began
        self.request: Request | None = None
        self.response: Response | None = None
        self._context = tls
        self._tls: ssl.SSLObject | None = None
        self._received = b""
        self._wire = memoryview(b"")  # ready for the socket
        self._unsent = memoryview(b"")  # of the body, not yet encrypted

    @property
    def wants_to_write(self) -> bool:
        return bool(self._wire or self._unsent)

    def read(self) -> Request | None:
        """The request, when this call completes it. A bad one is answered here."""
        try:
            data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return None
        if not data:
            raise ConnectionResetError
        if self._context and not self._tls and not data.startswith(_TLS_HANDSHAKE):
            self.respond(plain(400, HTTPS_ONLY))
            return None
        self._received += self._decrypt(data, self._context) if self._context else data
        head, complete, _ = self._received.replace(b"\r\n", b"\n").partition(b"\n\n")
        if len(head) > _LONGEST_REQUEST:
            self.respond(plain(431, "The request is too long."))
        elif complete or head.startswith(_TLS_HANDSHAKE):
            self._parse(head.decode("latin-1"))
        return self.request

    def _decrypt(self, data: bytes, context: ssl.SSLContext) -> bytes:
        import ssl

        if self._tls is None:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._incoming.write(data)
        clear = b""
        with suppress(ssl.SSLWantReadError):
            while chunk := self._tls.read(_CHUNK):  # this also advances the handshake
                clear += chunk
        self._wire = memoryview(bytes(self._wire) + self._outgoing.read())
        return clear

    def _parse(self, head: str) -> None:
        first, *lines = head.split("\n")
        words = first.split()
        if len(words) != 3 or not words[2].startswith("HTTP/1."):
            self.respond(plain(400, "That is not an HTTP request."))
            return
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        self.since = time.monotonic()
        path, local = words[1].partition("?")[0], self.socket.getsockname()[:2]
        self.request = Request(words[0], path, headers, self.peer, local, self.since)

    def respond(self, response: Response) -> None:
        self.response, self.since = response, time.monotonic()
        zipped = self.request is not None and self.request.accepts_gzip and response.status == 200
        body = response.gzipped if zipped else response.body
        lines = [
            f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}",
            f"Content-Type: {response.content_type}",
            f"Content-Length: {len(body)}",
            *["Content-Encoding: gzip"] * zipped,
            "Cache-Control: no-store",
            "X-Content-Type-Options: nosniff",
            "Connection: close",
            *response.headers,
        ]
        self._wire = memoryview(bytes(self._wire) + self._encrypted("\r\n".join([*lines, "", ""]).encode()))
        if self.request is None or self.request.method != "HEAD":
            self._unsent = memoryview(body)

    def _encrypted(self, data: bytes) -> bytes:
        if self._tls is None:
            return data
        self._tls.write(data)
        return self._outgoing.read()

    def write(self) -> bool:
        """Sends what the socket takes, and says whether the response is complete."""
        while self.wants_to_write:
            if not self._wire:
                self._wire = memoryview(self._encrypted(bytes(self._unsent[:_CHUNK])))
                self._unsent = self._unsent[_CHUNK:]
            try:
                # The user's program may have restored the default action of SIGPIPE.
                self._wire = self._wire[self.socket.send(self._wire, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                return False
        return self.response is not None

    def close(self) -> None:
        if self._tls and self.response and not self.wants_to_write:
            with suppress(OSError):
                self._tls.unwrap()
            with suppress(OSError):
                self.socket.send(self._outgoing.read(), socket.MSG_NOSIGNAL)
        with suppress(OSError):
            self.socket.recv(_CHUNK)  # closing with unread input would reset the connection, and lose the response
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket too
        self.socket.close()
