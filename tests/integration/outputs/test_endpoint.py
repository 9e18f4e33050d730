import base64
import gzip
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import evidence, samples
from tests.support.evidence import get, serving
from tests.support.waiting import free_port, wait_for
from train_exporter.model.snapshot import Failure, Snapshot
from train_exporter.outputs.decoding import decode
from train_exporter.outputs.http.access import SecurityError, load_security
from train_exporter.outputs.http.endpoint import Endpoint
from train_exporter.outputs.http.server import MOST_CONNECTIONS
from train_exporter.settings import Settings

ROOT = Path(__file__).parents[3]
STRANGER = {"Host": "pages.example"}  # what a browser sends for a page whose domain was pointed at this node
TOKEN = {"Authorization": "Bearer s3cret"}


@pytest.fixture
def served():
    with serving(evidence.stalled()) as served:
        yield served


def connect(stack, port, data=b""):
    sock = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
    sock.sendall(data)
    return sock


def test_routes_are_read_only(served):
    assert get(served.port, "/healthz").body == b"ok\n"
    assert b'train_steps_total{rank="1",train_job="llama-ft"} 1200' in get(served.port, "/metrics?x=1").body
    assert get(served.port, "/").headers["Content-Type"] == "text/html; charset=utf-8"
    assert get(served.port, "/metrics", method="HEAD").body == b""
    assert get(served.port, "/../etc/passwd").status == 404
    assert get(served.port, "/metrics", method="POST").status == 405


def test_the_format_and_compression_are_the_callers_choice(served):
    zipped = get(served.port, "/metrics", {"Accept-Encoding": "gzip", "Accept": "application/openmetrics-text"})
    assert gzip.decompress(zipped.body).endswith(b"# EOF\n")
    assert zipped.headers["Content-Type"].startswith("application/openmetrics-text")
    assert get(served.port, "/metrics", {"Accept-Encoding": "gzip;q=0"}).body.startswith(b"# HELP")


def test_only_answered_scrapes_count_and_by_when_they_began(served):
    observed = []
    served.observation = lambda: observed.append(time.monotonic()) or samples.healthy()
    get(served.port, "/snapshot")
    get(served.port, "/metrics", method="HEAD")
    before = time.monotonic()
    get(served.port, "/metrics")
    get(served.port, "/healthz")
    ((began,),) = served.endpoint.scrapers.scrapes.values()
    assert before <= began <= observed[-1]


@pytest.mark.parametrize(
    "garbage", [b"\x00\xff\n\n", b"GET\r\n\r\n", b"\x16\x03\x01", b"GET /" + b"a" * 40_000], ids=len
)
def test_garbage_is_refused_quietly(served, garbage, capfd):
    with ExitStack() as stack:
        assert connect(stack, served.port, garbage).recv(10) == b"HTTP/1.1 4"
    assert get(served.port, "/healthz").status == 200
    assert (served.health.lines, capfd.readouterr().err) == ([], "")


def test_a_malformed_header_cannot_hide_a_proxy(served):
    with ExitStack() as stack:
        sock = connect(stack, served.port, b"GET /snapshot HTTP/1.1\r\nBad name: 1\r\nVia: proxy\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("kind", ["message/rfc822", "multipart/mixed; boundary*=idna''%ff"])
def test_a_requests_content_type_is_not_interpreted(served, kind):
    assert get(served.port, "/healthz", {"Content-Type": kind}).status == 200


def test_a_request_may_arrive_in_pieces_but_not_for_ever(served, monkeypatch):
    with ExitStack() as stack:
        slow = connect(stack, served.port, b"GET /healthz HTTP/1.1\r\n\r")
        assert get(served.port, "/healthz").status == 200
        slow.sendall(b"\n")
        assert slow.recv(12) == b"HTTP/1.1 200"
        monkeypatch.setattr("train_exporter.outputs.http.connection._REQUEST_SECONDS", 0.1)
        assert connect(stack, served.port, b"GET /healthz HTTP/1.1\r\n").recv(1) == b""


def test_a_large_answer_over_tls_arrives_whole_and_ends_cleanly(tmp_path):
    files, authority = evidence.security_files(tmp_path)
    snapshot, verdict = samples.healthy(1)
    with serving((replace(snapshot, silent_hosts=("x" * 20_000_000,)), verdict), **files) as served:
        tls, raw = ssl.create_default_context(cafile=authority), socket.create_connection(("127.0.0.1", served.port))
        with tls.wrap_socket(raw, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as sock:
            sock.sendall(b"GET /snapshot HTTP/1.1\r\n\r\n")
            assert sock.recv(12) == b"HTTP/1.1 200"
            assert get(served.port, "/metrics", tls=tls).status == 200
            body = sock.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert json.loads(body)["snapshot"]["silent_hosts"] == ["x" * 20_000_000]


def test_callers_that_leave_do_not_kill_a_program_that_dies_of_sigpipe():
    program = f"""
import signal, socket
from {evidence.__name__} import get, serving
from tests.support import samples
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
with serving(samples.healthy()) as served:
    for _ in range(5):
        with socket.create_connection(("127.0.0.1", served.port)) as sock:
            sock.sendall(b"GET /metrics HTTP/1.1\\r\\n\\r\\n")
    print(get(served.port, "/metrics").status)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True, timeout=120) == "200\n"


def test_a_python_without_ssl_serves_plain_http():
    program = """
import socket, sys
sys.modules["_ssl"] = None
from tests.support.waiting import free_port
from train_exporter.outputs.http.endpoint import Endpoint
from train_exporter.settings import Settings
from train_exporter.system.health import Health
Endpoint(Settings(), Health(print), None).listen("127.0.0.1", port := free_port())
with socket.create_connection(("127.0.0.1", port), timeout=30) as sock:
    sock.sendall(b"GET /healthz HTTP/1.1\\r\\n\\r\\n")
    print(sock.recv(12).decode())
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "HTTP/1.1 200\n"


def test_a_failure_to_observe_is_a_500_and_one_line(served):
    served.observation = lambda: 1 / 0
    assert [get(served.port, path).status for path in ("/metrics", "/snapshot")] == [500, 500]
    assert len(served.health.lines) == 1
    assert not served.endpoint.scrapers.scrapes
    served.observation = samples.healthy()
    assert get(served.port, "/metrics").status == 200


@pytest.mark.parametrize("secure", [False, True])
def test_idle_slow_and_deaf_callers_do_not_starve_a_scrape(tmp_path, secure):
    files, authority = evidence.security_files(tmp_path)
    tls = ssl.create_default_context(cafile=authority) if secure else None
    unfinished = b"\x16\x03\x01\x02\x00" if secure else b"GET /metrics HTTP/1.1\r\nX: "
    with serving(samples.healthy(), **(files if secure else {})) as served, ExitStack() as stack:
        threads = threading.active_count()
        oldest = connect(stack, served.port)
        for _ in range(2 * MOST_CONNECTIONS):
            connect(stack, served.port)
            connect(stack, served.port, unfinished)
            connect(stack, served.port, b"GET /metrics HTTP/1.1\r\n\r\n")
        newest = connect(stack, served.port, unfinished)
        assert get(served.port, "/metrics", TOKEN, tls=tls).status == 200
        assert threading.active_count() <= threads
        assert oldest.recv(1) == b""
        newest.setblocking(False)
        with pytest.raises(BlockingIOError):  # the scrape did not have to wait for it to time out
            newest.recv(1)


def test_a_caller_that_stops_reading_a_large_answer_holds_up_nobody(served):
    snapshot, verdict = samples.healthy(1)
    served.observation = replace(snapshot, silent_hosts=("x" * 20_000_000,)), verdict
    with ExitStack() as stack:
        assert connect(stack, served.port, b"GET /snapshot HTTP/1.1\r\n\r\n").recv(12) == b"HTTP/1.1 200"
        assert get(served.port, "/metrics").status == 200
        assert json.loads(get(served.port, "/snapshot").body)["snapshot"]["silent_hosts"] == ["x" * 20_000_000]


def test_a_page_that_hangs_does_not_hold_up_a_scrape(served):
    entered, released = threading.Event(), threading.Event()

    def hang_once():
        served.observation = samples.healthy()
        entered.set()
        released.wait(60)
        return served.observation

    served.observation = hang_once
    with ExitStack() as stack:
        stack.callback(released.set)
        connect(stack, served.port, b"GET / HTTP/1.1\r\n\r\n")
        assert entered.wait(60)
        assert get(served.port, "/metrics").status == 200


def test_many_scrapers_at_once_are_all_answered(served):
    with ThreadPoolExecutor(48) as pool:
        assert set(pool.map(lambda _: get(served.port, "/metrics").status, range(200))) == {200}


def test_a_busy_port_raises_and_closing_frees_it(served):
    second = Endpoint(Settings(), served.health, lambda _: samples.healthy())
    with pytest.raises(OSError, match="in use"):
        second.listen("127.0.0.1", served.port)
    get(served.port, "/metrics")
    served.endpoint.close()
    second.listen("127.0.0.1", served.port)
    assert get(served.port, "/healthz").status == 200
    second.close()


def test_a_forked_child_lets_go_of_the_port_without_disturbing_its_parent():
    program = """
import os, sys
from tests.support.evidence import get, serving
from tests.support import samples
def sockets():
    return [fd for fd in os.listdir("/proc/self/fd") if "socket:" in os.path.realpath(f"/proc/self/fd/{fd}")]
before = sockets()
with serving(samples.healthy()) as served:
    if (child := os.fork()) == 0:
        served.endpoint.close_in_forked_child()
        served.endpoint.close()
        os._exit(sockets() != before)
    print(os.waitpid(child, 0)[1], get(served.port, "/metrics").status)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True, timeout=120) == "0 200\n"


def test_all_interfaces_means_ipv4_and_ipv6_and_we_are_known_on_both():
    with serving(evidence.stalled(), host="") as served:
        for host in ["127.0.0.1", "localhost"] + ["::1"] * socket.has_dualstack_ipv6():
            assert json.loads(get(served.port, "/snapshot", host=host).body)["withheld"] is None


@pytest.fixture
def secretive(served):
    snapshot, verdict = served.observation
    failed = replace(snapshot.ranks[7], failure=Failure("KeyError", "patient-4711", evidence.STUCK_WORKER))
    served.observation = (
        replace(snapshot, ranks=(*snapshot.ranks[:7], failed)),
        replace(verdict, details=("patient-4711",)),
    )
    return served


@pytest.mark.parametrize("path", ["/", "/snapshot"])
@pytest.mark.parametrize("headers", [STRANGER, {"X-Forwarded-For": "192.0.2.1"}, STRANGER | TOKEN])
def test_stacks_and_exception_text_are_only_for_our_own_user(secretive, path, headers):
    ours, theirs = get(secretive.port, path).body, get(secretive.port, path, headers).body
    for secret in (b"patient-4711", b"private_helper"):
        assert secret in ours
        assert secret not in theirs
    assert b"are withheld" in theirs
    assert b"are withheld" not in ours


def test_another_local_user_is_a_stranger(secretive, monkeypatch):
    if os.geteuid() == 0:  # a socket belongs to whoever made it
        os.seteuid(12345)
        try:
            sock = socket.socket()
        finally:
            os.seteuid(0)
    else:
        sock = socket.socket()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with sock:
        sock.connect(("127.0.0.1", secretive.port))
        sock.sendall(b"GET /snapshot HTTP/1.1\r\nHost: localhost\r\n\r\n")
        answer = sock.makefile("rb").read()
    assert b"are withheld" in answer
    assert b"patient-4711" not in answer


def test_a_stranger_still_learns_the_cause_and_the_line(served):
    document = json.loads(get(served.port, "/snapshot", STRANGER).body)
    assert document["verdict"]["cause"] == "dataloader"
    assert document["verdict"]["suspects"][0]["where"]["function"] == "read_sample"
    assert len(decode(Snapshot, document["snapshot"]).ranks) == 8


def test_a_token_guards_all_but_healthz_from_strangers(tmp_path):
    files, authority = evidence.security_files(tmp_path)
    tls = ssl.create_default_context(cafile=authority)
    password = {"Authorization": f"Basic {base64.b64encode(b'anyone:s3cret').decode()}"}
    with serving(evidence.stalled(), **files) as served:

        def statuses(headers):
            return [
                get(served.port, path, headers, tls=tls).status for path in ("/healthz", "/metrics", "/", "/snapshot")
            ]

        for wrong in ("", "Bearer", "Bearer s3cre", "Bearer \xe9", "Basic !\xe9", "s3cret"):
            assert statuses(STRANGER | {"Authorization": wrong}) == [200, 401, 401, 401]
        assert not served.endpoint.scrapers.scrapes
        for headers in ({}, STRANGER | TOKEN, STRANGER | password):
            assert statuses(headers) == [200] * 4
        assert b"private_helper" in get(served.port, "/snapshot", STRANGER | TOKEN, tls=tls).body
        assert get(served.port, "/metrics", TOKEN).body == b"This endpoint speaks HTTPS.\n"
        wait_for(lambda: sum(map(len, served.endpoint.scrapers.scrapes.values())) == 3)


def other_key(path):
    (folder := path.parent / "other").mkdir()
    os.replace(evidence.security_files(folder)[0]["tls_key"], path)


@pytest.mark.parametrize(
    ("name", "spoil", "problem"),
    [
        ("token_file", lambda path: None, "cannot read token_file .*No such file"),
        ("token_file", lambda path: path.write_text(" \n"), "is empty"),
        ("token_file", lambda path: path.write_text("one\ntwo\n"), "one line"),
        ("token_file", lambda path: path.write_bytes(b"\xff\xfe"), "not text"),
        ("token_file", os.mkfifo, "a pipe"),
        ("tls_cert", Path.touch, "tls_cert .* is empty"),
        ("tls_cert", Path.mkdir, "a folder"),
        ("tls_key", lambda path: path.write_text("-----BEGIN nonsense"), "not a usable PEM"),
        ("tls_key", other_key, "do not belong together"),
        ("tls_key", None, "tls_cert is set but tls_key is not"),
        ("tls_cert", None, "tls_key is set but tls_cert is not"),
    ],
)
def test_nothing_is_served_with_unusable_security_settings(tmp_path, name, spoil, problem):
    files, _ = evidence.security_files(tmp_path)
    os.unlink(files[name])
    spoil(Path(files[name])) if spoil else files.pop(name)
    settings, port = Settings(**files), free_port()
    with pytest.raises(SecurityError, match=problem):
        load_security(settings)
    with pytest.raises(SecurityError, match=problem):
        Endpoint(settings, evidence.logging_health(), lambda _: samples.healthy()).listen("127.0.0.1", port)
    socket.create_server(("127.0.0.1", port)).close()
