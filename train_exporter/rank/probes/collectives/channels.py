"""The process groups that a rank is in. A group has one channel for each of its backends."""

from __future__ import annotations

import os
import weakref
from typing import Any

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.model.rank_ranges import as_runs
from train_exporter.model.vocabulary import SEND
from train_exporter.rank.probes.collectives import flight_recorder


class Channel:
    """Positions count a channel's collectives from 1, alike on all members. Sends and receives are counted by link."""

    def __init__(self, name: str, backend: Any, device_type: str, ranks: Any, torch: Any) -> None:
        self.name, self.ranks = name, ranks  # ranks maps global ranks to the group's
        self.backend = backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        self.backend_name = str(backend.name()).lower()
        self.runs_ahead = device_type != "cpu" and self.backend_name != "gloo"
        self.readable = not (self.runs_ahead and _blocking_wait())  # whether we can see its ops complete
        self.has_result_futures = True  # until a Work shows otherwise
        has_status = self.backend_name == "nccl" and flight_recorder.is_offered(torch) and hasattr(backend, "uid")
        self.recorder_id = str(backend.uid) if has_status else None
        # Ranks may call start() at different times, so positions go on from the backend's own count.
        self.first_position = self.entered = self.completed = self.sequence()
        self.links: dict[int, list[int]] = {}  # by peer: sends, receives, and where they are on the board
        self.batch: list[Any] | None = None  # the ops of an open coalescing block
        self.captured = False  # some of its ops are in a CUDA graph
        self.device_index: int | None = None
        self.used_at = 0.0
        self.slot, self.base = -1, layout.SPARE_GROUP
        self._global_ranks: dict[int, int] | None = None

    def sequence(self) -> int:
        """The backend's own count of its ops, or 0 if it keeps none."""
        try:
            return int(self.backend._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return 0

    def global_rank(self, group_rank: int) -> int:
        if self._global_ranks is None:
            self._global_ranks = {local: rank for rank, local in self.ranks.items()}
        return self._global_ranks.get(group_rank, -1)

    def timeout_seconds(self) -> float:
        """The timeout in force, or 0 for a backend that does not show it."""
        timeout = getattr(getattr(self.backend, "options", None), "_timeout", None)
        return 0.0 if timeout is None else float(timeout.total_seconds())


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
        """`device` is a device, its type's name, a tensor, or None for the group's accelerator."""
        by_device, channel, _ = self._groups.get(id(group)) or self.add_group(group)
        if channel is None and by_device:
            device = getattr(device, "device", device)
            channel = by_device.get(getattr(device, "type", device)) if device else next(iter(by_device.values()))
        if channel is not None and channel.slot < 0:
            self._show(channel, evict=True)
        return channel

    def is_native(self, group: Any) -> bool:
        """False for a group that this rank is not in, and for one written in Python."""
        return type(group) is self._torch.distributed.ProcessGroup

    def add_group(self, group: Any) -> tuple[dict[str, Channel], Channel | None, Any]:
        key, c10d = id(group), self._torch.distributed.distributed_c10d
        if key in self._groups:
            return self._groups[key]
        if not self.is_native(group):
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
                channel.backend = None  # its destructor must run when it would without us
                if key is not None:
                    self._hide(channel)

    def clear_board(self) -> None:
        for channel in self.on_board:
            if channel is not None and channel.backend is None:
                self._hide(channel)

    def give_up_on(self, channel: Channel) -> None:
        """Its completions cannot be seen. The watcher reports that, and blames no rank that may be waiting there."""
        self._board.slots[channel.base + layout.GROUP_READABLE] = channel.readable = False

    def count_link(self, channel: Channel, peer: int, kind: int, change: int) -> int:
        """The position of a send or receive. One from any source has none."""
        if peer < 0:
            return 0
        slots = self._board.slots
        if (link := channel.links.get(peer)) is None:
            link = channel.links[peer] = [0, 0, 0]
        if not link[2] and self._free_links:
            link[2] = self._free_links.pop()
            slots[link[2] + layout.LINK_PEER], slots[link[2] + layout.LINK_GROUP] = peer, channel.slot + 1
        link[kind != SEND] += change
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
        slots[base + layout.GROUP_ENTERED] = channel.entered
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
