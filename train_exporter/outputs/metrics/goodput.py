"""Where the job's wall time went, as each node sees it."""

from train_exporter.outputs.metrics.model import Rows, View, watcher_rows


@watcher_rows(
    "train_goodput_seconds_total",
    "counter",
    "The node's wall time, across restarts: productive, startup, input, stragglers, checkpoint, compile, stall, "
    "restart, slowdown, diverged or other. Input and stragglers are absent while unknown, and slowdown and diverged "
    "while 0. In compact mode a watcher of one rank has it only if that is rank 0.",
    "category",
    compact="reduced",
)
def goodput(view: View) -> Rows:
    ranks = view.snapshot.ranks
    if not view.compact or len(ranks) > 1 or any(rank.rank == 0 for rank in ranks):
        yield from (((category,), seconds) for category, seconds in view.node.goodput_seconds.items())


METRICS = (goodput,)
