"""Asks Prometheus where a job's nodes are."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from train_exporter.cluster.targets import Target, parse_target
from train_exporter.model.errors import CommandError
from train_exporter.settings import unquoted
from train_exporter.system.urls import RequestError, request

# A node that hangs or dies leaves the instant vector within a scrape, and is the one we most need to ask.
_LOOK_BACK = "1h"


@dataclass(frozen=True)
class Instance:
    job: str
    namespace: str  # empty outside Kubernetes
    target: Target
    host: str  # as its ranks call it
    ranks: frozenset[int]
    current: bool  # it answered Prometheus' last scrape


def find_instances(url: str, job: str | None, namespace: str | None) -> list[Instance]:
    base = _base(url)
    wanted = {name: value for name, value in (("train_job", job), ("namespace", namespace)) if value}
    matchers = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in wanted.items())
    selector = f"train_rank_info{{{matchers}}}"
    labels = "namespace, train_job, instance, host, rank"
    now, lately = (
        f"group by ({labels}) ({selector})",
        f"0 * group by ({labels}) (last_over_time({selector}[{_LOOK_BACK}]))",
    )
    found: dict[tuple[str, str, str], list[tuple[dict[str, str], bool]]] = {}
    for series, current in _query(base, f"{now} or {lately}"):
        if "instance" in series:
            key = series.get("train_job", ""), series.get("namespace", ""), series["instance"]
            found.setdefault(key, []).append((series, current))
    if not found:
        which = f"the job {job!r}" if job else "any training job"
        which += f" in the namespace {namespace!r}" if namespace else ""
        raise CommandError(
            f"Prometheus at {_shown(base)} has no train_rank_info series of {which} from the last {_LOOK_BACK}; "
            "check the name, and that it scrapes the job"
        )
    return [
        Instance(
            name,
            space,
            _target(instance),
            members[0][0].get("host", ""),
            frozenset(
                int(series["rank"]) for series, _ in members if re.fullmatch("[0-9]{1,9}", series.get("rank", ""))
            ),
            any(current for _, current in members),
        )
        for (name, space, instance), members in found.items()
    ]


def _target(instance: str) -> Target:
    try:
        return parse_target(instance.lower())
    except CommandError:
        raise CommandError(
            f"Prometheus knows a node as {instance[:100]!r}, which is no address; name the nodes yourself"
        ) from None


def _base(url: str) -> str:
    """Also from the address of one of its pages, as copied from a browser."""
    url = unquoted(url)
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = ":9090" if "://" not in url and parts.port is None else ""
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise CommandError("--prometheus must be an http:// or https:// URL, such as http://prometheus:9090") from None
    path = re.sub(r"/(graph|query|alerts|targets|api/v1(/query)?)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{port}{path}"


def _shown(base: str) -> str:
    return urlsplit(base).netloc.rpartition("@")[2]


def _query(base: str, query: str) -> list[tuple[dict[str, str], bool]]:
    try:
        body = request(
            f"{base}/api/v1/query?{urlencode({'query': query}, errors='replace')}",
            None,
            "",
            seconds=20,
            most_bytes=256 << 20,
        )
        return [
            ({str(name): str(value) for name, value in series["metric"].items()}, series["value"][1] == "1")
            for series in json.loads(body)["data"]["result"]
        ]
    except RequestError as error:
        raise CommandError(f"cannot ask Prometheus at {_shown(base)}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CommandError(f"{_shown(base)} did not answer like Prometheus; check the URL") from None
