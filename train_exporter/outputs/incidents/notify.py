"""Tells Alertmanager, Slack or a webhook when an incident is due and when it ends. Never sends stacks or exceptions."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from train_exporter.model.incident import Incident
from train_exporter.model.wording import capitalised
from train_exporter.outputs.codec import FORMAT
from train_exporter.outputs.incidents.file import public_fields
from train_exporter.outputs.report.facts import ending
from train_exporter.system.health import Health
from train_exporter.system.retry_queue import DeliveryError, RetryQueue
from train_exporter.system.terminal import printable

Receiver = Literal["alertmanager", "slack", "webhook"]

# Each alert's severity and summary, which must match the rules in alerts/.
ALERTS = {
    "TrainingStalled": ("critical", "A training job has stopped making progress."),
    "TrainingJobDown": ("warning", "A training job is gone or keeps crashing, and neither finished nor was cancelled."),
    "TrainingSlow": ("warning", "One rank holds a training job back, or the whole job has become slower."),
    "TrainingNearTimeout": ("warning", "Ranks have used much of a collective's timeout."),
    "TrainingDiverged": ("critical", "A training job's loss stays NaN or infinite, or all its updates are skipped."),
    "TrainingNearLimit": (
        "warning",
        "A training job will run out of host memory, GPU memory or disk for its checkpoints.",
    ),
}
_ALERT_OF_KIND = {
    "stall": "TrainingStalled",
    "slow": "TrainingSlow",
    "near_timeout": "TrainingNearTimeout",
    "diverged": "TrainingDiverged",
    "near_limit": "TrainingNearLimit",
}
_REPOST_SECONDS = 60.0
_ALERT_LIFE_SECONDS = 300.0  # if the watcher is killed, Alertmanager ends the alert this long after its last post
_SHORTEST_ALERT_SECONDS = 90.0  # Alertmanager tells nobody of an alert that ends within `group_wait`


@dataclass
class _Announced:
    alert: str  # the name must not change, or Alertmanager would take it for a new alert
    at: float
    repost_at: float
    ended: bool = False


class Notifier:
    def __init__(self, url: str, health: Health, repost_seconds: float = _REPOST_SECONDS) -> None:
        self._receiver, self._url = receiver_of(url)
        self._repost_seconds = repost_seconds
        self._queue = RetryQueue("notify", health)
        self._announced: dict[float, _Announced] = {}

    def update(self, incident: Incident) -> None:
        """Never blocks. Call it from one thread, often while the incident is open, and once when it has ended."""
        state, now = self._announced.get(incident.detected_at), time.monotonic()
        if state is None:
            if not incident.verdict.page_due or _is_told_by_others(incident):
                return
            state = _Announced(alert_name(incident), time.time(), now + self._repost_seconds)
            self._announced = dict([*self._announced.items(), (incident.detected_at, state)][-64:])
            self._send(incident, state, "firing")
        if state.ended:
            return
        if incident.resolved_at is not None:
            state.ended = True
            self._send(incident, state, "resolved")
        elif self._receiver == "alertmanager" and now >= state.repost_at:
            state.repost_at = now + self._repost_seconds
            self._send(incident, state, "firing")

    def flush(self, seconds: float) -> bool:
        return self._queue.flush(seconds)

    def _send(self, incident: Incident, state: _Announced, status: str) -> None:
        self._queue.put((incident.detected_at, status), lambda: self._post(self._message(incident, state, status)))

    def _message(self, incident: Incident, state: _Announced, status: str) -> object:
        if self._receiver == "alertmanager":
            return [_alert(incident, state, status)]
        if self._receiver == "slack":
            return _slack_message(incident, state.alert, status)
        ongoing = {"resolved_at": None, "outcome": None} if status == "firing" else {}
        return {"format": FORMAT, "status": status, "alert": state.alert} | public_fields(incident) | ongoing

    def _post(self, message: object) -> None:
        from train_exporter.system.urls import RequestError, request  # ssl and email are heavy, and seldom needed

        try:
            request(self._url, json.dumps(message).encode(), "application/json", seconds=10, most_bytes=0)
        except RequestError as error:
            retry = error.status is None or error.status in (408, 429) or error.status >= 500
            advice = "will keep trying" if retry else "check the notify setting"
            raise DeliveryError(f"cannot notify {_host(self._url)}: {error}; {advice}", retry) from None


def receiver_of(url: str) -> tuple[Receiver, str]:
    """Guesses from a URL which kind of receiver it is, and returns that with the URL to post to."""
    try:
        parts = urlsplit(url)
        host, port, path = parts.hostname or "", parts.port, parts.path.rstrip("/")
    except ValueError:
        return "webhook", url
    root = re.sub(r"/api/v[12](/alerts)?$", "", path)
    named = path.endswith("/alertmanager") or (not root and (port == 9093 or "alertmanager" in host))
    if named or re.search(r"/api/v[12]/alerts$", path):
        return "alertmanager", parts._replace(path=f"{root}/api/v2/alerts").geturl()
    if host in ("hooks.slack.com", "hooks.slack-gov.com") or re.match(r"/services/T\w+/B\w+/", path):
        return "slack", url
    return "webhook", url


def alert_name(incident: Incident) -> str:
    if incident.verdict.kind in _ALERT_OF_KIND:
        return _ALERT_OF_KIND[incident.verdict.kind]
    return "TrainingStalled" if any(rank.live for rank in incident.snapshot.ranks) else "TrainingJobDown"


def _is_told_by_others(incident: Incident) -> bool:
    """Every node sees a divergence or a slowdown. Of those with no culprit, only the first and the last send it.

    The last does because in a pipeline it is the one with the loss.
    """
    verdict, snapshot = incident.verdict, incident.snapshot
    at_an_end = any(rank.rank in (0, snapshot.world_size - 1) for rank in snapshot.ranks)
    return verdict.cause in ("not_finite", "slowdown") and not verdict.suspects and not at_an_end


def _host(url: str) -> str:
    """Names the receiver in the log without giving away any secret in its URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        # If a password has an unescaped slash, what looks like the host is part of the secret.
        if parts.hostname and "@" not in parts.path + parts.query + parts.fragment:
            return parts.hostname
    return "the notify URL"


def _alert(incident: Incident, state: _Announced, status: str) -> dict[str, object]:
    ends = time.time()
    if status == "firing":
        ends += _ALERT_LIFE_SECONDS
    elif incident.outcome in ("aborted", "ended", "restarted"):
        ends = max(ends, state.at + _SHORTEST_ALERT_SECONDS)
    severity, summary = ALERTS[state.alert]
    return {
        "labels": {"alertname": state.alert, "severity": severity, "train_job": incident.snapshot.job},
        "annotations": {
            "summary": summary,
            "description": incident.verdict.summary,
            "runbook_url": f"docs/runbooks/{state.alert}.md",
        },
        "startsAt": _rfc3339(min(state.at, ends)),
        "endsAt": _rfc3339(ends),
    }


def _rfc3339(wall_clock: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(wall_clock)) + f".{int(wall_clock % 1 * 1000):03}Z"


def _slack_message(incident: Incident, alert: str, status: str) -> dict[str, object]:
    job, summary = printable(incident.snapshot.job), printable(incident.verdict.summary)
    if status == "firing":
        text = f"{alert}: {job}\n{summary}"
    else:
        text = f"{alert} is over: {job}\n{capitalised(ending(incident))}. It was: {summary}"
    # A job's name must not mention anyone or make a link. Those need angle brackets, or Slack's own parsing.
    escaped = text[:3000].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {"text": escaped, "mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
