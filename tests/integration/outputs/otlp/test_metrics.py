"""Every declared metric, pushed through the real exporter, against the scrape of the same snapshot."""

import errno
import math
import os
import struct
import time
from dataclasses import replace

from tests.integration.outputs.otlp.collector import scraped_series
from tests.support import samples
from tests.support.generated import everything
from tests.support.jobs import Metrics
from train_exporter.outputs.metrics.catalog import collect
from train_exporter.outputs.metrics.exposition import render
from train_exporter.outputs.otlp import sdk
from train_exporter.outputs.otlp.sending import MetricSender

PROMETHEUS_STALE_MARKER = struct.pack("<Q", 0x7FF0000000000002)


def test_pushed_series_match_scraped_ones_and_end_when_those_do(collector, monkeypatch):
    receiver, states, reports = collector(), [everything(), samples.healthy(2), samples.healthy(2)], []
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    for name, value in receiver.env.items():
        monkeypatch.setenv(name, value)
    upcoming = iter(states)
    sender = MetricSender("http/protobuf", {}, lambda *r: reports.append(r), lambda: (0, collect(*next(upcoming))))
    sender.start()
    for _ in states:
        sender.push()
        sender.flush(time.monotonic() + 60)
    sender.stop()

    assert reports == [("metrics", None, 0)] * 3
    scrapes = [scraped_series(Metrics(render(*state)[0].decode())) for state in states]
    assert (receiver.series(0), receiver.series(2)) == (scrapes[0], scrapes[2])
    ended = {series: value for series, value in receiver.series(1).items() if series not in scrapes[1]}
    assert "train_culprit_info" in {name for name, _ in ended}
    assert {struct.pack("<d", value) for value in ended.values()} == {PROMETHEUS_STALE_MARKER}


def test_a_sender_that_starts_with_no_free_descriptor_sends_later(collector, monkeypatch):
    receiver, reports, shortages, client = collector(), [], [OSError(errno.EMFILE, "Too many open files")], sdk.Client

    def connect(*arguments):
        if shortages:
            raise shortages.pop()
        return client(*arguments)

    monkeypatch.setattr(sdk, "Client", connect)
    for name, value in receiver.env.items():
        monkeypatch.setenv(name, value)
    sender = MetricSender("http/protobuf", {}, lambda *r: reports.append(r), lambda: (0, collect(*samples.healthy(2))))
    sender.start()
    sender.push()
    sender.flush(time.monotonic() + 60)
    sender.stop()
    assert [problem for _, problem, _ in reports] == ["the exporter cannot start yet (Too many open files)", None]


def test_a_loss_that_is_not_finite_arrives_as_what_it_is_and_does_not_end_its_series(collector, monkeypatch):
    receiver, losses = collector(), (math.nan, math.inf, -math.inf)
    for name, value in receiver.env.items():
        monkeypatch.setenv(name, value)
    snapshot, verdict = samples.healthy(3)
    snapshot = replace(snapshot, ranks=tuple(replace(rank, loss=losses[rank.rank]) for rank in snapshot.ranks))
    sender = MetricSender("http/protobuf", {}, lambda *_: None, lambda: (0, collect(snapshot, verdict)))
    sender.start()
    sender.push()
    sender.flush(time.monotonic() + 60)
    sender.stop()
    pushed = [value for (name, _), value in receiver.series(0).items() if name == "train_loss"]
    scraped = list(Metrics(render(snapshot, verdict)[0].decode()).by_rank("train_loss").values())
    assert repr(pushed) == repr(scraped) == repr(list(losses))
    assert struct.pack("<d", pushed[0]) != PROMETHEUS_STALE_MARKER
