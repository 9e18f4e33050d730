"""The body of `/metrics`, in the format that the scraper asks for."""

from collections.abc import Iterator

from prometheus_client import Metric as Family
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.outputs.metrics.catalog import collect
from train_exporter.outputs.metrics.model import Buckets, Metric, Point


def render(snapshot: Snapshot, verdict: Verdict, compact: str = "auto", accept: str = "") -> tuple[bytes, str]:
    """The body and its content type. `accept` is the request's Accept header."""
    try:
        encode, content_type = choose_encoder(accept)
    except (TypeError, ValueError):  # The library raises these if the header names a malformed version.
        encode, content_type = choose_encoder("")
    return encode(_Scrape(collect(snapshot, verdict, compact))), content_type


class _Scrape(Collector):
    def __init__(self, collected: list[tuple[Metric, list[Point]]]) -> None:
        self._collected = collected

    def collect(self) -> Iterator[Family]:
        for metric, points in self._collected:
            family = Family(metric.name.removesuffix("_total"), metric.help, metric.type)
            for point in points:
                labels = dict(point.labels)
                if isinstance(point.value, Buckets):
                    for bound, count in zip((*point.value.bounds, "+Inf"), point.value.cumulative, strict=True):
                        family.add_sample(f"{metric.name}_bucket", labels | {"le": str(bound)}, count)
                    family.add_sample(f"{metric.name}_count", labels, point.value.cumulative[-1])
                    family.add_sample(f"{metric.name}_sum", labels, point.value.total)
                else:
                    family.add_sample(metric.name, labels, point.value)
            yield family
