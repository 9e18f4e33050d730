"""What the watcher hands to OTLP."""

from collections.abc import Mapping
from typing import NamedTuple

from train_exporter.model.events import ReadEvents
from train_exporter.model.snapshot import Snapshot
from train_exporter.model.verdict import Verdict


class Origin(NamedTuple):
    job: str
    host: str
    pid: int  # of the first rank that attached
    launch_key: str  # tells this launch from others on the same node
    multi_node: bool


class Tick(NamedTuple):
    at: float
    snapshot: Snapshot
    verdict: Verdict
    readers: Mapping[int, ReadEvents]  # by rank; two readers are equal if they read the same process
    local_size: int  # how many ranks the launcher says that this node has
