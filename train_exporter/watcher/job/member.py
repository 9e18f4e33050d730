"""One attached process, and its board read into a `Rank`."""

from __future__ import annotations

import math
import socket
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from train_exporter.board import layout
from train_exporter.board.device_progress import DeviceProgress
from train_exporter.board.reader import BoardReader
from train_exporter.model.snapshot import (
    DeviceTime,
    Failure,
    Frame,
    Gpu,
    Group,
    Histogram,
    OpTotals,
    PastOp,
    PeerCounts,
    PendingOp,
    Rank,
    Rendezvous,
)
from train_exporter.model.vocabulary import OPS, PEERS, PHASES, PROBES, SEND
from train_exporter.system.procfs import ancestors
from train_exporter.watcher.job.history import History
from train_exporter.watcher.job.phase_clock import PhaseClock

_LAST_OPS = 8
_STALE_SECONDS = 2.0  # without a heartbeat, after which the rank's own list of pending ops is out of date
_STEPS_AHEAD = 3  # that the CPU may still take after its GPU has stopped


class Member:
    def __init__(self, pid: int, board_fd: int, link: socket.socket | None) -> None:
        self.pid, self.link = pid, link
        self.board = BoardReader(board_fd)
        self.ancestors = ancestors(pid)
        self.number: int | None = None
        self.ended_at: float | None = None
        self.status: int | None = None
        self.oom_killed = False
        self.progress_floor = 0.0  # progress that only the watcher can see, such as a checkpoint's bytes
        self.device = DeviceProgress(self.board)
        self.history = History()
        self._clock = PhaseClock()
        self._gpu_trouble: tuple[object, int] = None, 0  # its latest errors, and the step at which they first showed

    @property
    def identity(self) -> dict[str, Any]:
        return self.board.read(layout.IDENTITY) or {}

    @property
    def progress_at(self) -> float:
        return max(float(self.board.slots[layout.PROGRESS_AT]), self.progress_floor, self.device.moved_at)

    @property
    def last_alive_at(self) -> float:
        return float(max(self.board.slots[layout.HEARTBEAT_AT], self.board.slots[layout.PROGRESS_AT]))

    @property
    def worker_pids(self) -> list[int]:
        return self.board.read(layout.WORKERS) or []

    def phase_names(self) -> list[str]:
        return [*PHASES, *(self.board.read(layout.PHASE_NAMES) or ())]

    def read(self, now: float, host: str) -> Rank:
        """What the board alone says. Its state, limit and processes are for the caller to fill in."""
        values = self.board.numbers()
        identity, names = self.identity, self.phase_names()
        queued = self.device.queued()
        groups = self._with_queues(self._groups(values), queued)
        heartbeat_age = max(now - max(values[layout.HEARTBEAT_AT], values[layout.PROGRESS_AT]), 0.0)
        pending = self._pending(values, groups, queued, heartbeat_age > _STALE_SECONDS, now)
        until = now if self.ended_at is None else self.ended_at
        phase = min(int(values[layout.PHASE]), len(names) - 1)
        totals = values[layout.PHASE_SECONDS : layout.PHASE_SECONDS + len(names)]
        running_seconds = max(until - values[layout.PHASE_SINCE], 0.0)
        totals[phase] += running_seconds
        # DDP's reducer waits in C++, where no hook marks it.
        on_host = {group.name for group in groups.values() if not group.runs_ahead}
        reducing_seconds = min((op.age_seconds for op in pending if op.group in on_host and op.peer is None), default=0)
        if values[layout.IN_BACKWARD] and reducing_seconds > 1 and self.ended_at is None:
            totals[phase] -= min(reducing_seconds, running_seconds)
            totals[PEERS] += min(reducing_seconds, running_seconds)
            phase = PEERS
        declared, left_at = int(values[layout.DECLARED_PHASE]), values[layout.LEFT_GROUP_AT]
        joining = self.board.read(layout.RENDEZVOUS) or {}
        idle = bool(values[layout.IDLE])
        return Rank(
            self.number or 0,
            host,
            local_rank=identity.get("local_rank"),
            torch_version=identity.get("torch", ""),
            phase=names[phase],
            declared_phase=names[declared] if 0 < declared < len(names) else None,
            phase_seconds=dict(
                zip(names, self._clock.advance(totals, until - values[layout.STARTED_AT]), strict=False)
            ),
            **_board_values(values),
            step_durations=_histogram(values, layout.STEP_HISTOGRAM),
            loader_waits=_histogram(values, layout.LOADER_HISTOGRAM),
            collectives=_collectives(values),
            device=_device_time(values),
            idle=idle,
            progress_age_seconds=0.0 if idle else max(now - self.progress_at, 0.0),
            step_age_seconds=0.0 if idle else max(now - values[layout.STEP_AT], 0.0),
            heartbeat_age_seconds=heartbeat_age,
            groups=tuple(groups.values()),
            links=_links(values, groups),
            pending=pending,
            in_backward=bool(values[layout.IN_BACKWARD]),
            rendezvous=_rendezvous(joining, now),
            rendezvous_calls=joining.get("number", 0),
            left_group=left_at > 0 and left_at >= values[layout.STEP_AT],
            returned=values[layout.RETURNED_AT] > 0 or values[layout.STOPPED_AT] > 0,
            failure=self._failure(values, now),
            training_thread=int(values[layout.TRAINING_THREAD]),
            awaited_worker=int(values[layout.AWAITED_WORKER]) - 1 if values[layout.AWAITED_WORKER] else None,
            probe_errors={probe: int(values[layout.PROBE_ERRORS + index]) for index, probe in enumerate(PROBES)},
        )

    def judge_gpu(self, gpu: Gpu | None, steps: int) -> Gpu | None:
        if gpu is None or gpu.fault is None:
            return gpu
        errors = gpu.fault, gpu.xids, gpu.ecc_errors.get("uncorrected")
        if errors != self._gpu_trouble[0]:
            self._gpu_trouble = errors, steps
        return replace(gpu, outlived=not gpu.lost and steps > self._gpu_trouble[1] + _STEPS_AHEAD)

    def groups(self) -> dict[int, Group]:
        return self._groups(self.board.numbers())

    def _groups(self, values: Sequence[float]) -> dict[int, Group]:
        groups = {}
        for slot, base in enumerate(range(layout.GROUPS, layout.SPARE_GROUP, layout.GROUP_SLOTS)):
            if values[base + layout.GROUP_USED] and (facts := self.board.read(layout.GROUP_FACTS[slot])):
                groups[slot] = Group(
                    facts["name"],
                    tuple(map(tuple, facts["members"])),
                    facts["backend"],
                    values[base + layout.GROUP_TIMEOUT] or None,
                    int(values[base + layout.GROUP_ENTERED]),
                    int(values[base + layout.GROUP_COMPLETED]),
                    facts["runs_ahead"],
                    bool(values[base + layout.GROUP_READABLE]),
                )
        return groups

    def _with_queues(self, groups: dict[int, Group], queued: list[int]) -> dict[int, Group]:
        for op in self.device.queued_ops(queued):
            if op.kind < SEND and (group := groups.get(op.slot)) and not group.queued:
                groups[op.slot] = replace(group, queued=max(group.entered - op.position + 1, 0))
        return groups

    def _pending(
        self, values: Sequence[float], groups: dict[int, Group], queued: list[int], stale: bool, now: float
    ) -> tuple[PendingOp, ...]:
        """The housekeeping thread's list, which may lag, and what the training thread has written, which does not."""
        ops: dict[tuple[int, ...], PendingOp] = {}
        unreached = set(queued)

        def add(
            since: float, kind: int, slot: int, position: int, peer: int, size: int, mark: int, **more: Any
        ) -> None:
            if slot in groups and 0 <= kind < len(OPS):
                key = slot, kind if kind >= SEND else 0, peer, position
                op = PendingOp(OPS[kind], groups[slot].name, position, now - since, peer if peer >= 0 else None, size)
                frames = more.pop("frames", ops.get(key, op).frames)
                ops[key] = replace(op, queued=mark in unreached, frames=frames, **more)

        def is_open(kind: int, slot: int, position: int) -> bool:
            return kind < SEND and slot in groups and position > groups[slot].completed

        for op in self.device.ops_at_front(queued) if stale else ():
            if op.mark in unreached or is_open(op.kind, op.slot, op.position):
                add(*op)
        for *listed, issuer in self.board.read(layout.PENDING) or ():
            since, kind, slot, position = listed[:4]
            if kind >= SEND or is_open(kind, slot, position) or now - since > 1:
                add(*listed, frames=tuple(Frame(*frame) for frame in issuer))
        if values[layout.BLOCKING_SERIAL]:
            since, *numbers, timeout = values[layout.BLOCKING : layout.BLOCKING + 8]
            add(since, *map(int, numbers), blocking=True, timeout_seconds=timeout or None)
        return tuple(sorted(ops.values(), key=lambda op: -op.age_seconds))

    @property
    def interrupted(self) -> bool:
        return bool((self.board.read(layout.FAILURE) or {}).get("interrupted"))

    def _failure(self, values: Sequence[float], now: float) -> Failure | None:
        failure = self.board.read(layout.FAILURE)
        if not failure or failure["interrupted"]:
            return None
        if values[layout.STEP_AT] > failure["at"]:
            return None
        # One that the script was handling when it left the group, or called sys.exit, counts if it ends badly.
        ended_badly = self.ended_at is not None and self.status != 0
        if failure["caught"] and not ended_badly and not (failure["from_peer"] and self.ended_at is None):
            return None
        frames = tuple(Frame(*frame) for frame in failure["frames"])
        return Failure(failure["type"], failure["message"], frames, now - failure["at"], failure["from_peer"])

    def last_ops(self, now: float, most: int = _LAST_OPS) -> tuple[PastOp, ...]:
        names = {slot: group.name for slot, group in self._groups(self.board.numbers()).items()}
        events = [event for event in self.board.events(most=8 * _LAST_OPS) if event.kind < len(OPS)][-most:]
        return tuple(
            PastOp(
                OPS[int(e.kind)],
                names.get(int(e.group), ""),
                int(e.position),
                now - e.end,
                e.end - e.start,
                int(e.bytes),
            )
            for e in events
        )


def _board_values(values: Sequence[float]) -> dict[str, Any]:
    """The entries of `BoardValues` that have been written. The others keep their defaults."""
    written = {}
    for slot, value in layout.VALUES.items():
        number = values[slot]
        if not math.isnan(number) and (number or value.metadata["type"] == "gauge"):
            written[value.name] = int(number) if value.type in (int, int | None) else number
    return written


def _histogram(values: Sequence[float], start: int) -> Histogram:
    return Histogram(tuple(map(int, values[start + 1 : start + layout.HISTOGRAM_SLOTS])), values[start])


def _collectives(values: Sequence[float]) -> tuple[OpTotals, ...]:
    totals = (
        OpTotals(
            op,
            int(values[layout.OP_BYTES + index]),
            _histogram(values, layout.HOST_HISTOGRAMS + index * layout.HISTOGRAM_SLOTS),
            _histogram(values, layout.DEVICE_HISTOGRAMS + index * layout.HISTOGRAM_SLOTS),
        )
        for index, op in enumerate(OPS)
    )
    return tuple(each for each in totals if each.host.count or each.device.count)


def _device_time(values: Sequence[float]) -> DeviceTime | None:
    slots = layout.DEVICE_TIMED_SECONDS, layout.DEVICE_COMPUTE_SECONDS, layout.DEVICE_WAIT_SECONDS
    steps = values[layout.DEVICE_TIMED_STEPS]
    return DeviceTime(steps, *(values[slot] for slot in slots)) if steps else None


def _links(values: Sequence[float], groups: dict[int, Group]) -> tuple[PeerCounts, ...]:
    starts = range(layout.LINKS, layout.LINKS + layout.MAX_LINKS * layout.LINK_SLOTS, layout.LINK_SLOTS)
    records = (map(int, values[start : start + layout.LINK_SLOTS]) for start in starts if values[start])
    return tuple(PeerCounts(groups[slot - 1].name, *counts) for slot, *counts in records if slot - 1 in groups)


def _rendezvous(joining: dict[str, Any], now: float) -> Rendezvous | None:
    if "call" not in joining:
        return None
    return Rendezvous(joining["call"], joining["address"], joining["number"], now - joining["at"], joining["timeout"])
