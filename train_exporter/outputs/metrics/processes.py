"""The operating system's view of a rank, its loader workers and their node. Workers are summed: no pid is a label."""

from collections.abc import Callable, Iterator, Sequence

from train_exporter.model.snapshot import Node, Process, Rank
from train_exporter.outputs.metrics.model import Metric, Rows, Type, View, rank_rows


def _roles(rank: Rank) -> Iterator[tuple[str, Sequence[Process]]]:
    if rank.process:
        yield "rank", [rank.process]
    if rank.workers:
        yield "loader", rank.workers


def _node(name: str, type: Type, help: str, read: Callable[[Node], float | None]) -> Metric:
    return Metric(name, type, help, of_watcher=lambda view: [((), read(view.node))])


@rank_rows(
    "train_process_state",
    "gauge",
    "Processes by role (rank or loader) and kernel state, such as running, sleeping, disk-sleep, stopped or gone.",
    "role",
    "state",
)
def states(rank: Rank, _: View) -> Rows:
    if not rank.live:
        return [(("rank", "gone"), 1)]
    return (((role, process.state), 1) for role, processes in _roles(rank) for process in processes)


@rank_rows(
    "train_process_cpu_seconds_total",
    "counter",
    "CPU time of the rank, or of all the loader workers that it has had. A worker's last seconds may be missed.",
    "role",
)
def cpu(rank: Rank, _: View) -> Rows:
    yield ("rank",), rank.process.cpu_seconds if rank.process else None
    yield ("loader",), rank.loader_cpu_seconds


@rank_rows(
    "train_process_resident_memory_bytes",
    "gauge",
    "Resident memory of the rank, or of its workers together. Pages that workers share count once for each.",
    "role",
)
def memory(rank: Rank, _: View) -> Rows:
    return (((role,), process.memory_bytes) for role, processes in _roles(rank) for process in processes)


@rank_rows("train_process_allowed_cores", "gauge", "Cores that the rank, or its workers together, may run on.", "role")
def cores(rank: Rank, _: View) -> Rows:
    for role, processes in _roles(rank):
        yield (role,), len({core for process in processes for core in process.cores}) or None


METRICS = (
    states,
    cpu,
    memory,
    cores,
    _node(
        "train_node_memory_available_bytes",
        "gauge",
        "Memory that the job may still take on this node, within its cgroup's limit.",
        lambda node: node.memory_available_bytes,
    ),
    _node("train_node_shm_free_bytes", "gauge", "Free space in /dev/shm.", lambda node: node.shm_free_bytes),
    _node("train_node_oom_kills_total", "counter", "Processes killed for lack of memory.", lambda node: node.oom_kills),
    _node(
        "train_node_cpu_throttled_seconds_total",
        "counter",
        "Time for which the cgroup's CPU quota held the job back.",
        lambda node: node.quota_throttled_seconds,
    ),
)
