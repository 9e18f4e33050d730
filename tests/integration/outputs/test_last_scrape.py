"""Whose single scrape makes a job's end wait for another."""

import os
import socket
import time

import pytest

from tests.support import samples
from tests.support.evidence import serving
from tests.support.waiting import wait_for


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize(
    ("user", "source", "header", "awaited"),
    [
        (0, "127.0.0.1", "", True),
        (12345, "127.0.0.1", "", False),
        (12345, "127.0.0.9", "Via: proxy\r\n", False),
        (12345, "127.0.0.1", "Authorization: Bearer s3cret\r\n", True),
    ],
    ids=["our user", "another user", "another user in disguise", "another user with the token"],
)
def test_one_scrape_by_another_user_of_the_node_holds_nothing_up(tmp_path, user, source, header, awaited):
    (token := tmp_path / "token").write_text("s3cret")
    os.seteuid(user)  # a socket belongs to whoever made it
    try:
        sock = socket.socket()
    finally:
        os.seteuid(0)
    with sock, serving(samples.healthy(), token_file=str(token) if "Bearer" in header else None) as served:
        sock.bind((source, 0))
        sock.connect(("127.0.0.1", served.port))
        sock.sendall(f"GET /metrics HTTP/1.1\r\nX-Prometheus-Scrape-Timeout-Seconds: 10\r\n{header}\r\n".encode())
        wait_for(lambda: served.endpoint.scrapers.scrapes)
        assert (served.endpoint.scrapers.last_due(time.monotonic()) is not None) == awaited
