"""What a metric declaration is made of. Nothing here knows a client library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from train_exporter.model.snapshot import Histogram, Node, Rank, Snapshot
from train_exporter.model.verdict import Verdict
from train_exporter.model.vocabulary import BUCKET_BOUNDS

Type = Literal["gauge", "counter", "histogram"]
Compact = Literal["no", "yes", "reduced"]  # whether compact mode keeps a metric; "reduced" is up to its reader


@dataclass(frozen=True, slots=True)
class Buckets:
    bounds: tuple[float, ...]  # upper bounds, without +Inf
    cumulative: tuple[int, ...]  # one longer than `bounds`: the last is the count
    total: float

    @classmethod
    def of(cls, histogram: Histogram, bounds: tuple[float, ...]) -> "Buckets":
        """`bounds` must be some of the board's own, so nothing is interpolated."""
        running = list(accumulate(histogram.counts))
        kept = (running[BUCKET_BOUNDS.index(bound)] for bound in bounds)
        return cls(bounds, (*kept, running[-1]), histogram.total_seconds)


class Point(NamedTuple):
    labels: Mapping[str, str]
    value: float | Buckets


class View(NamedTuple):
    """What the function that reads a metric may look at."""

    snapshot: Snapshot
    verdict: Verdict
    compact: bool

    @property
    def node(self) -> Node:
        """The watcher's own node, or a blank record."""
        return self.snapshot.nodes[0] if self.snapshot.nodes else Node("")


Value = float | Buckets | None  # None is unknown, and gives no series
Rows = Iterable[tuple[Sequence[object], Value]]  # values of the metric's own labels (None leaves one out), and a value
RankReader = Callable[[Rank, View], Rows]
WatcherReader = Callable[[View], Rows]


@dataclass(frozen=True, slots=True)
class Metric:
    """`name` is the Prometheus name, with its unit and `_total`. Exactly one reader is set."""

    name: str
    type: Type
    help: str
    labels: tuple[str, ...] = ()
    compact: Compact = "no"
    of_rank: RankReader | None = None
    of_watcher: WatcherReader | None = None

    @property
    def all_labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(("train_job", "rank" if self.of_rank else "host", *self.labels)))


def rank_value(name: str, type: Type, help: str, read: Callable[[Rank], Value], compact: Compact = "no") -> Metric:
    """A metric with one series for each rank."""
    return Metric(name, type, help, (), compact, of_rank=lambda rank, _: [((), read(rank))])


def rank_rows(
    name: str, type: Type, help: str, *labels: str, compact: Compact = "no"
) -> Callable[[RankReader], Metric]:
    """Turns a function that gives one rank's rows into a metric."""
    return lambda read: Metric(name, type, help, labels, compact, of_rank=read)


def watcher_rows(
    name: str, type: Type, help: str, *labels: str, compact: Compact = "yes"
) -> Callable[[WatcherReader], Metric]:
    """Turns a function that gives the rows of the whole endpoint into a metric."""
    return lambda read: Metric(name, type, help, labels, compact, of_watcher=read)
