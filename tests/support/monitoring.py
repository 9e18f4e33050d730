"""A real Prometheus and Alertmanager on loopback, with the shipped rules and routing.

    with monitoring(tmp_path, ["127.0.0.1:10520"]) as stack:
        page = wait_for(stack.pages)[0]

Every duration is divided by `speedup`, and every address is replaced by one of ours. Nothing else differs.
"""

import json
import re
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from time import time

import yaml

from tests.support.waiting import free_port, wait_for

ALERTS = Path(__file__).parents[2] / "alerts"
SPEEDUP = 10
_DURATION = re.compile(r"(\[|offset |for: |_wait: |interval: |timeout: )(\d+)([smh])\b")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def shortened(text, speedup):
    def shorten(found):
        milliseconds = int(found[2]) * {"s": 1000, "m": 60_000, "h": 3_600_000}[found[3]]
        return f"{found[1]}{round(milliseconds / speedup)}ms"

    return _DURATION.sub(shorten, text)


@dataclass(frozen=True)
class Notification:
    """One alert of one webhook call."""

    receiver: str
    status: str  # firing or resolved
    labels: dict
    annotations: dict
    received_at: float

    @property
    def description(self):
        return self.annotations["description"]


@contextmanager
def serving(handler):
    """Yields the address of a loopback HTTP server."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        server.socket.listen(1024)
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def webhook():
    """Yields its URL, and the list of notifications that it adds to."""
    received = []

    class Recorder(BaseHTTPRequestHandler):
        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(
                Notification(call["receiver"], alert["status"], alert["labels"], alert["annotations"], time())
                for alert in call["alerts"]
            )
            self.send_response(200)
            self.end_headers()

    with serving(Recorder) as address:
        yield f"http://{address}/", received


def fetch(url, payload=None):
    body = None if payload is None else json.dumps(payload).encode()
    with _DIRECT.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=60) as reply:
        return reply.read()


@contextmanager
def _server(names, arguments, folder):
    """Yields the address and process of the first of these programs that is installed, once it is ready."""
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, f"{' or '.join(names)} is not installed; on Debian: apt-get install {names[0]}"
    address, log = f"127.0.0.1:{free_port()}", folder / f"{names[0]}.log"
    with log.open("ab") as output:
        process = subprocess.Popen(
            [program, f"--web.listen-address={address}", f"--web.external-url=http://{address}", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def ready():
        assert process.poll() is None, log.read_text()
        try:
            return fetch(f"http://{address}/-/ready")
        except OSError:
            return False

    try:
        wait_for(ready, what=log.read_text)
        yield address, process
    finally:
        process.kill()
        process.wait()


@contextmanager
def alertmanager(folder, webhook_url, speedup=SPEEDUP):
    """Yields its address."""
    config = yaml.safe_load(shortened((ALERTS / "alertmanager.yml").read_text(), speedup))
    for receiver in config["receivers"]:
        for hook in receiver["webhook_configs"]:
            hook["url"] = webhook_url
    (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
    arguments = [
        f"--config.file={folder / 'alertmanager.yml'}",
        f"--storage.path={folder / 'alertmanager-data'}",
        "--cluster.listen-address=",
    ]
    with _server(["prometheus-alertmanager", "alertmanager"], arguments, folder) as (address, _):
        yield address


class Prometheus:
    def __init__(self, address, pid, received=()):
        self.url, self.pid, self.received = f"http://{address}", pid, received

    def api(self, path, **parameters):
        return json.loads(fetch(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def query(self, expression):
        """The labels and value of each series of an instant query."""
        return [(row["metric"], float(row["value"][1])) for row in self.api("query", query=expression)["result"]]

    def value(self, expression):
        """That of the first series, or None."""
        return next((value for _, value in self.query(expression)), None)

    def pages(self, status="firing"):
        return [each for each in self.received if (each.receiver, each.status) == ("training-pager", status)]

    def rule_errors(self):
        rules = (rule for group in self.api("rules")["groups"] for rule in group["rules"])
        return {rule["name"]: rule["lastError"] for rule in rules if rule.get("lastError")}


@contextmanager
def prometheus(folder, targets, alertmanager_address=None, speedup=SPEEDUP, scrape=None, received=()):
    """`targets` are HOST:PORT. `scrape` adds to their scrape config, such as `file_sd_configs` or `scheme`."""
    for rules in ALERTS.glob("*.rules.yml"):
        (folder / rules.name).write_text(shortened(rules.read_text(), speedup))
    config = yaml.safe_load(shortened((ALERTS / "prometheus.yml").read_text(), speedup))
    ours = config["scrape_configs"][0] | {"static_configs": [{"targets": list(targets)}]} | (scrape or {})
    config["scrape_configs"] = [ours]
    config["global"]["scrape_timeout"] = config["global"]["scrape_interval"]
    config["alerting"]["alertmanagers"] = (
        [{"static_configs": [{"targets": [alertmanager_address]}]}] if alertmanager_address else []
    )
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    arguments = [
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'prometheus-data'}",
        f"--rules.alert.resend-delay={round(60_000 / speedup)}ms",
    ]
    with _server(["prometheus"], arguments, folder) as (address, process):
        yield Prometheus(address, process.pid, received)


@contextmanager
def monitoring(folder, targets, speedup=SPEEDUP, scrape=None):
    """Both servers and the recorder. Prometheus finds its targets and Alertmanager about 5 s after this yields."""
    with (
        webhook() as (url, received),
        alertmanager(folder, url, speedup) as address,
        prometheus(folder, targets, address, speedup, scrape, received) as server,
    ):
        yield server
