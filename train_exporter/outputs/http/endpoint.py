"""The read-only endpoint: its routes, and what each caller may see.

It also runs inside a rank, so it writes to no stream and touches neither signals nor global state.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from train_exporter.diagnosis.redaction import redacted, redacted_verdict
from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.http.access import SecurityError, from_own_user, has_token, read_token, server_tls
from train_exporter.outputs.http.connection import Request, Response, plain
from train_exporter.outputs.http.loop import Lane, Loop
from train_exporter.outputs.http.scrapers import Scrapers
from train_exporter.settings import Settings
from train_exporter.version import __version__

if TYPE_CHECKING:
    from train_exporter.system.health import Health

__all__ = ["WITHHELD", "Endpoint", "SecurityError", "check_security"]

WITHHELD = (
    "Full stacks, profiles and exception text are withheld: "
    "they go only to the job's own user on the node, or to a caller with the token (token_file)."
)
_UNAUTHORIZED = plain(
    401,
    "This endpoint needs its token: as a bearer token, or as the password of any user.",
    'WWW-Authenticate: Bearer realm="train-exporter"',
    'WWW-Authenticate: Basic realm="train-exporter"',
)


def check_security(settings: Settings) -> None:
    """Raises the SecurityError that `Endpoint.listen` would."""
    if settings.token_file:
        read_token(settings.token_file)
    server_tls(settings)


class Endpoint:
    """`observe(detailed)` is called from our threads."""

    def __init__(self, settings: Settings, health: Health, observe: Callable[[bool], tuple[Snapshot, Verdict]]) -> None:
        self.scrapers = Scrapers()
        self._settings, self._health, self._observe = settings, health, observe
        self._token: str | None = None
        self._loop: Loop | None = None

    def listen(self, host: str, port: int) -> None:
        """Raises SecurityError, or OSError if the address cannot be had. "" is every interface, IPv4 and IPv6."""
        self._token = read_token(self._settings.token_file) if self._settings.token_file else None
        tls = server_tls(self._settings)
        self._metrics = Lane("metrics", self._answer_scrapes, rest=1.0)
        self._pages = Lane("pages", self._answer_pages, rest=4.0)
        self._loop = Loop(_bind(host, port), tls, self._route, (self._metrics, self._pages), self._health)
        try:
            self._loop.start()
        except RuntimeError as error:
            self.close()
            raise OSError(f"cannot start a thread: {error}") from None

    def close(self) -> None:
        if loop := self._loop:
            self._loop = None
            loop.close()

    def close_in_forked_child(self) -> None:
        if loop := self._loop:
            self._loop = None
            loop.drop_sockets()

    def _route(self, request: Request) -> Response | Lane:
        if request.method not in ("GET", "HEAD"):
            return plain(405, "This endpoint is read-only.", "Allow: GET, HEAD")
        if request.path == "/healthz":
            return plain(200, "ok")
        if request.path == "/metrics":
            return self._metrics
        if request.path in ("/", "/snapshot"):
            return self._pages
        return plain(404, "The routes are /, /metrics, /snapshot and /healthz.")

    def _trusted(self, requests: Sequence[Request]) -> set[Request]:
        holders = {request for request in requests if self._token and has_token(request, self._token)}
        return holders | from_own_user(request for request in requests if request not in holders)

    def _answer_scrapes(self, requests: Sequence[Request]) -> list[Response]:
        from train_exporter.outputs.metrics.exposition import render

        observe = cache(self._observe)

        @cache
        def answer(accept: str) -> Response:
            body, content_type = render(*observe(False), self._settings.compact, accept)
            return Response(200, body, content_type, delivered=self._scraped)

        allowed = self._trusted(requests) if self._token else set(requests)
        return [answer(each.headers.get("accept", "")) if each in allowed else _UNAUTHORIZED for each in requests]

    def _scraped(self, request: Request) -> None:
        if request.method == "GET":
            scraper = request.peer[0], request.headers.get("user-agent")
            self.scrapers.add(scraper, "x-prometheus-scrape-timeout-seconds" in request.headers, request.began)

    def _answer_pages(self, requests: Sequence[Request]) -> list[Response]:
        observe = cache(self._observe)

        @cache
        def answer(path: str, trusted: bool) -> Response:
            if self._token and not trusted:
                return _UNAUTHORIZED
            snapshot, verdict = observe(True) if trusted else _for_strangers(*observe(True))
            return (_status_page if path == "/" else _snapshot)(snapshot, verdict, None if trusted else WITHHELD)

        trusted = self._trusted(requests)
        return [answer(request.path, request in trusted) for request in requests]


def _for_strangers(snapshot: Snapshot, verdict: Verdict) -> tuple[Snapshot, Verdict]:
    return redacted(snapshot), redacted_verdict(verdict, snapshot)


def _status_page(snapshot: Snapshot, verdict: Verdict, withheld: str | None) -> Response:
    from train_exporter.outputs.report.page.document import POLICY, status_page

    policy = f"Content-Security-Policy: {POLICY}; frame-ancestors 'none'"
    return Response(200, status_page(snapshot, verdict, withheld), "text/html; charset=utf-8", (policy,))


def _snapshot(snapshot: Snapshot, verdict: Verdict, withheld: str | None) -> Response:
    from train_exporter.outputs.codec import dump_document, encode

    # Timelines would be most of the bytes, and only the status page draws them.
    snapshot = replace(snapshot, ranks=tuple(replace(rank, timeline=()) for rank in snapshot.ranks))
    content = {"version": __version__, "withheld": withheld, "verdict": encode(verdict), "snapshot": encode(snapshot)}
    return Response(200, dump_document(content), "application/json")


def _bind(host: str, port: int) -> socket.socket:
    if host in ("", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    options = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(options, key=lambda option: option[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=1024)
