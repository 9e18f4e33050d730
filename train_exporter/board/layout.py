"""Where each number and text lies on a board.

Numbers are doubles, each written by one aligned store, so a reader sees the old or the new value. Times are
`time.monotonic()`, which all processes of a node share. Records of several numbers, and texts, carry a serial number
that the reader checks on both sides of its read.
"""

from __future__ import annotations

import mmap
import struct
from dataclasses import fields
from typing import NamedTuple

from train_exporter.model.board_values import BoardValues
from train_exporter.model.vocabulary import BUCKET_BOUNDS, OPS, PHASES, PROBES

MAX_PHASES = len(PHASES) + 16
MAX_GROUPS = 64
MAX_LINKS = 64
RING_EVENTS = 4096

_slots = 0


def _take(count: int = 1) -> int:
    global _slots
    _slots += count
    return _slots - count


VALUES = {_take(): value for value in fields(BoardValues)}


def slot_of(name: str) -> int:
    """The slot of an entry of `BoardValues`. Look it up once, when the probe is installed."""
    return {value.name: slot for slot, value in VALUES.items()}[name]


STEPS, BATCHES, SAMPLES, TOKENS = map(slot_of, ("steps", "batches", "samples", "tokens"))
LOADER_STARTUP_SECONDS, GC_SECONDS, COMPILES = map(slot_of, ("loader_startup_seconds", "gc_seconds", "compiles"))

STARTED_AT = _take()
HEARTBEAT_AT = _take()
PROGRESS_AT = _take()
STEP_AT = _take()
PHASE = _take()
PHASE_SINCE = _take()
IN_BACKWARD = _take()
SLOW_BATCHES = _take()
RING_HEAD = _take()
AWAITED_WORKER = _take()  # its id + 1, or 0
TRAINING_THREAD = _take()
DECLARED_PHASE = _take()  # 0 if none is open
DECLARED_LIMIT = _take()  # 0 if none applies
COMPILING = _take()
UNTIMED_STEPS = _take()
RETURNED_AT = _take()
LEFT_GROUP_AT = _take()
STOPPED_AT = _take()
SIGNALLED_AT = _take()  # a handler of SIGTERM, SIGINT or SIGHUP last ran
PREFETCHING_THREAD = _take()  # the native id of another thread while it waits for a batch, or 0
IDLE = _take()  # an interactive session waits at its prompt
PHASE_SECONDS = _take(MAX_PHASES)
PROBE_ERRORS = _take(len(PROBES))

# A histogram is its sum, then its buckets.
HISTOGRAM_SLOTS = len(BUCKET_BOUNDS) + 2
STEP_HISTOGRAM = _take(HISTOGRAM_SLOTS)
LOADER_HISTOGRAM = _take(HISTOGRAM_SLOTS)

# For each op: its bytes, a histogram by the host's clock, and one by the device's.
OP_BYTES = _take(len(OPS))
HOST_HISTOGRAMS = _take(len(OPS) * HISTOGRAM_SLOTS)
DEVICE_HISTOGRAMS = _take(len(OPS) * HISTOGRAM_SLOTS)

# The training stream's time in the steps that were timed: in all, in its own work, and in waits for peers.
DEVICE_TIMED_SECONDS, DEVICE_COMPUTE_SECONDS, DEVICE_WAIT_SECONDS = _take(), _take(), _take()
DEVICE_TIMED_STEPS = _take()
LAST_MARK = _take()  # see marks.py; 0 while there is none
PING, PING_AT = _take(), _take()  # the value that the GPU is to write behind the marks, and when it was asked to

# The op that the training thread is blocked in: since, op, group slot, position, peer or -1, bytes, mark, timeout or 0.
BLOCKING_SERIAL = _take()  # 0 while there is none
BLOCKING_RECORD = struct.Struct("8d")
BLOCKING = _take(8)

GROUP_USED, GROUP_ENTERED, GROUP_COMPLETED, GROUP_TIMEOUT, GROUP_READABLE, GROUP_SLOTS = range(6)
GROUPS = _take(MAX_GROUPS * GROUP_SLOTS)
SPARE_GROUP = _take(GROUP_SLOTS)  # takes the writes of groups that have no slot

LINK_GROUP, LINK_PEER, LINK_SENT, LINK_RECEIVED, LINK_SLOTS = range(5)  # LINK_GROUP is the group's slot + 1, or 0
LINKS = _take(MAX_LINKS * LINK_SLOTS)

HEADER_SLOTS = _slots

# An event: serial, kind, start, end, step, then for a collective its group slot, position and bytes.
EVENT_RECORD = struct.Struct("8d")
RING_OFFSET = HEADER_SLOTS * 8
# A kind is an index into OPS, EVENT_PHASE + a phase's index, or one of the rest.
EVENT_STEP, EVENT_BACKWARD, EVENT_OPTIMIZER, EVENT_DEVICE_OP, EVENT_DEVICE_STEP, EVENT_PHASE = range(
    len(OPS), len(OPS) + 6
)
# The GPU's times come later than the events that they belong to, and use the fields start, end and group otherwise:
# EVENT_DEVICE_OP has the op's start on the host, its seconds and its kind; EVENT_DEVICE_STEP has the seconds of
# compute, those of waiting, and the step's number.

# For each mark: when it was queued, then the op that follows it, as in BLOCKING, or -1.
MARKS = 2048  # CUDA lets the CPU queue about a thousand launches on a stream
MARK_RECORD = struct.Struct("6d")
MARK_RECORDS_OFFSET = RING_OFFSET + RING_EVENTS * EVENT_RECORD.size

_size = MARK_RECORDS_OFFSET + MARKS * MARK_RECORD.size


class Cell(NamedTuple):
    """Room for one JSON value, after two doubles: a version that is odd during a write, and the length."""

    offset: int
    capacity: int


def _cell(capacity: int) -> Cell:
    global _size
    _size += 16 + capacity
    return Cell(_size - 16 - capacity, capacity)


IDENTITY = _cell(1024)
DEVICE = _cell(2048)
PHASE_NAMES = _cell(16384)
WORKERS = _cell(4096)
RENDEZVOUS = _cell(1024)
PENDING = _cell(16384)
FAILURE = _cell(32768)
STACKS = _cell(131072)
GROUP_FACTS = tuple(_cell(1024) for _ in range(MAX_GROUPS))

# The GPU writes the marks, so they have a page to themselves.
MARKS_OFFSET, MARKS_SIZE = -(-_size // mmap.PAGESIZE) * mmap.PAGESIZE, mmap.PAGESIZE
SIZE = MARKS_OFFSET + MARKS_SIZE
