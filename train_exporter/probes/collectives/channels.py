"""The process groups that a rank is in. A group has one channel for each of its backends."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.board.runs import as_runs
from train_exporter.board.vocabulary import SEND
from train_exporter.probes.collectives import flight_recorder


class Channel:
    """A backend numbers its ops itself. Positions are those numbers less what only some members do (`offset`)."""

    def __init__(self, name: str, backend: Any, device_type: str, ranks: Any, torch: Any) -> None:
        self.name, self.ranks = name, ranks  # ranks maps global ranks to the group's
        self.backend = backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        self.backend_name = str(backend.name()).lower()
        self.runs_ahead = device_type != "cpu" and self.backend_name != "gloo"
        self.recorder_id: str | None = None
        if self.backend_name == "nccl" and flight_recorder.has_status(torch, "nccl") and not _blocking_wait():
            self.recorder_id = str(backend.uid) if hasattr(backend, "uid") else None
        self.counted = 0
        self.sequence: Callable[[], int] = lambda: self.counted
        self.has_counter = self.backend_name in ("gloo", "nccl")
        if self.has_counter:
            self.sequence = backend._get_sequence_number_for_group
        self.seen = self.segment_start = self.polled = self.sequence()  # the number at our last look
        self.unseen = 0  # ops of this segment that no hook saw
        self.offset = 0
        self.p2p_sequence = 0  # NCCL numbers send/recv apart, once for each batch
        self.completed = 0
        self.links: dict[int, list[int]] = {}  # by peer: sends, receives, and where they are on the board
        self.batch: list[Any] | None = None  # the ops of an open coalescing block
        self.calls = 0
        self.graphed = False  # ops were captured in a CUDA graph, whose replays nobody records
        self.background = False  # a side thread uses it, so its completions are not the loop's progress
        self.used_at = 0.0
        self.slot, self.base = -1, layout.SPARE_GROUP
        self._global_ranks: dict[int, int] | None = None

    @property
    def readable(self) -> bool:
        return not self.runs_ahead or (self.recorder_id is not None and not self.graphed)

    def global_rank(self, group_rank: int) -> int:
        if self._global_ranks is None:
            self._global_ranks = {local: rank for rank, local in self.ranks.items()}
        return self._global_ranks.get(group_rank, -1)

    def timeout_seconds(self) -> float:
        """The timeout in force, or 0 for a backend that does not show it."""
        timeout = getattr(getattr(self.backend, "options", None), "_timeout", None)
        return 0.0 if timeout is None else float(timeout.total_seconds())

    def release(self) -> None:
        """The backend's destructor must run when it would without us."""
        self.counted, self.has_counter = self.seen, False
        self.backend, self.sequence = None, lambda: self.counted


def _blocking_wait() -> bool:
    """It removes NCCL's watchdog, which is what records completions."""
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names)


class Channels:
    """Finds a call's channel, and keeps the most recently used ones on the board."""

    def __init__(self, board: Board, torch: Any) -> None:
        self._board, self._torch = board, torch
        self._groups: dict[int, tuple[dict[str, Channel], Channel | None, Any]] = {}
        self.on_board: list[Channel | None] = [None] * layout.MAX_GROUPS
        self._free_links = [layout.LINKS + index * layout.LINK_SLOTS for index in range(layout.MAX_LINKS)]

    def find(self, group: Any, device: Any) -> Channel | None:
        """`device` is anything that has one, such as a tensor."""
        by_device, only, _ = self._groups.get(id(group)) or self.add_group(group)
        channel = only or by_device.get(getattr(getattr(device, "device", device), "type", "cpu"))
        if channel is not None and channel.slot < 0:
            self._show(channel, evict=True)
        return channel

    def add_group(self, group: Any) -> tuple[dict[str, Channel], Channel | None, Any]:
        key, c10d = id(group), self._torch.distributed.distributed_c10d
        if key in self._groups:
            return self._groups[key]
        if type(group) is not c10d.ProcessGroup:  # a group that we are not in, or one written in Python
            return {}, None, None
        ranks, name = c10d._world.pg_group_ranks.get(group, {}), c10d._world.pg_names.get(group, "unnamed")
        by_device: dict[str, Channel] = {}
        by_backend: dict[str, Channel] = {}
        for device in sorted(group._device_types, key=lambda device: device.type == "cpu"):
            backend = group._get_backend(device)
            if (kind := backend.name()) not in by_backend:
                label = f"{name}/{kind}" if by_backend else name
                by_backend[kind] = Channel(label, backend, device.type, ranks, self._torch)
                self._show(by_backend[kind], evict=False)
            by_device[device.type] = by_backend[kind]
        only = next(iter(by_backend.values())) if len(by_backend) == 1 else None
        self._groups[key] = entry = by_device, only, weakref.ref(group, lambda _: self.remove(key))
        return entry

    def remove(self, key: int | None) -> None:
        """With None, all go but stay on the board, which then shows how far the rank had come."""
        for gone in list(self._groups) if key is None else [key]:
            for channel in set(self._groups.pop(gone, ({},))[0].values()):
                channel.release()
                if key is not None:
                    self._hide(channel)

    def clear_board(self) -> None:
        for channel in self.on_board:
            if channel is not None and channel.backend is None:
                self._hide(channel)

    def count_link(self, channel: Channel, peer: int, kind: int) -> int:
        slots = self._board.slots
        if (link := channel.links.get(peer)) is None:
            link = channel.links[peer] = [0, 0, 0]
        if not link[2] and self._free_links:
            link[2] = self._free_links.pop()
            slots[link[2] + layout.LINK_PEER], slots[link[2] + layout.LINK_GROUP] = peer, channel.slot + 1
        link[kind != SEND] += 1
        if link[2]:
            slots[link[2] + layout.LINK_SENT], slots[link[2] + layout.LINK_RECEIVED] = link[:2]
        return link[kind != SEND]

    def _show(self, channel: Channel, evict: bool) -> None:
        if None not in self.on_board:
            if not evict:
                return
            self._hide(min(filter(None, self.on_board), key=lambda other: other.used_at))
        channel.slot = slot = self.on_board.index(None)
        channel.base = base = layout.GROUPS + slot * layout.GROUP_SLOTS
        self.on_board[slot], slots = channel, self._board.slots
        facts = {"name": channel.name[:100], "backend": channel.backend_name, "runs_ahead": channel.runs_ahead}
        if not self._board.write(layout.GROUP_FACTS[slot], {**facts, "members": as_runs(sorted(channel.ranks))}):
            self._board.write(layout.GROUP_FACTS[slot], {**facts, "members": []})
        slots[base + layout.GROUP_ENTERED] = channel.seen - channel.offset
        slots[base + layout.GROUP_COMPLETED] = channel.completed
        slots[base + layout.GROUP_TIMEOUT] = channel.timeout_seconds()
        slots[base + layout.GROUP_READABLE] = channel.readable
        slots[base + layout.GROUP_USED] = 1

    def _hide(self, channel: Channel) -> None:
        if channel.slot < 0:
            return
        self._board.slots[channel.base + layout.GROUP_USED] = 0
        for link in channel.links.values():
            if link[2]:
                self._board.slots[link[2] + layout.LINK_GROUP] = 0
                self._free_links.append(link[2])
                link[2] = 0
        self.on_board[channel.slot] = None
        channel.slot, channel.base = -1, layout.SPARE_GROUP
