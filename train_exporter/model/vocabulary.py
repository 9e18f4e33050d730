"""The fixed lists whose indices are stored on a board."""

import re

BUCKET_BOUNDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)

PHASES = ("startup", "input", "compute", "peers", "checkpoint", "compile", "finishing")
STARTUP, INPUT, COMPUTE, PEERS, CHECKPOINT, COMPILE, FINISHING = range(len(PHASES))

OPS = (
    "unknown",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "barrier",
    "all_to_all",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)
ALL_REDUCE, BARRIER, SEND, RECV = (OPS.index(name) for name in ("all_reduce", "barrier", "send", "recv"))

# An event's kind is an index into OPS, or EVENT_PHASE plus a phase's index, or one of the others here.
EVENT_STEP, EVENT_BACKWARD, EVENT_OPTIMIZER, EVENT_DEVICE_OP, EVENT_DEVICE_STEP, EVENT_PHASE = (
    len(OPS) + index for index in range(6)
)
RING_EVENTS = 4096  # a board keeps this many of the latest events

RUNNING_BATCHES = 3  # a job with no optimizer is running from this batch on; before that it may only be peeking

# The names under which a rank counts our own errors. Several probes may share one.
PROBES = ("steps", "backward", "loader", "collectives", "checkpoints", "compile", "device", "lifecycle", "watcher")


def names_an_evaluation(name: str) -> bool:
    """For the name of a phase or a function. "retrieval" and "value" do not."""
    return re.search(r"(?<![a-z])(eval|valid|test|val(?![a-z]))", name, re.IGNORECASE) is not None
