"""The communicators that a rank is in. A process group has one for each of its backends, so usually just one."""

import os
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.model.rank_ranges import as_runs
from train_exporter.model.vocabulary import SEND
from train_exporter.rank import torch_compat


@dataclass
class PeerCount:
    sent: int = 0
    received: int = 0
    first_slot: int = 0  # where it is on the board, or 0 if there was no room


class Communicator:
    """An op's position is its number here, counted from 1.

    All members must call the same collectives in the same order, so one collective has the same position on every
    rank. Sends and receives involve only two ranks, so they are numbered for each peer and direction instead.

    `ends_visible` turns false for good when we cannot see ops complete: under blocking wait, when `device_ops` finds no
    way to learn of an op's end, or when `polling` finds that the backend hides its ops. Ops are then counted at their
    launch, and the watcher calls the group unreadable and blames no rank that may be waiting in it.
    """

    def __init__(self, name: str, backend: Any, device_type: str, ranks: dict[int, int]) -> None:
        self.name, self.ranks = name, ranks  # `ranks` maps global ranks to the group's own
        self.backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a wrapper
        self.backend_name = str(self.backend.name()).lower()
        self.on_gpu = device_type != "cpu" and self.backend_name != "gloo"  # its ops are queued on a GPU
        self.ends_visible = not (self.on_gpu and _uses_blocking_wait())
        self.has_result_futures = True  # until one of its Work objects shows otherwise
        # Ranks may call `train_exporter.start()` at different times, so positions go on from the backend's count.
        self.initial_count = self.entered = self.completed = torch_compat.sequence_number(self.backend)
        self.peers: dict[int, PeerCount] = {}  # by global rank
        self.coalesced: list[Any] | None = None  # the ops of an open coalescing block, as in `batch_isend_irecv`
        self.in_graph = False  # some of its ops have been captured in a CUDA graph
        self.device_index: int | None = None
        self.used_at = 0.0
        self.row, self.first_slot = -1, layout.SPARE_GROUP  # its place in the board's table of groups

    @cached_property
    def global_ranks(self) -> dict[int, int]:
        return {own: rank for rank, own in self.ranks.items()}


def _uses_blocking_wait() -> bool:
    """Blocking wait turns off NCCL's watchdog, which is the thread that notices completions."""
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names)


class _Group(NamedTuple):
    by_device: dict[str, Communicator]
    only: Communicator | None = None  # set if the group has one backend
    reference: Any = None  # a weak one, whose callback removes the group when the script drops it


class Communicators:
    """Finds the communicator of a call. The board has room for a fixed number, and shows those used last."""

    def __init__(self, board: Board, torch: Any) -> None:
        self._board, self._native_type = board, torch.distributed.ProcessGroup
        self._groups: dict[int, _Group] = {}  # by the id of the ProcessGroup
        self.on_board: list[Communicator | None] = [None] * layout.MAX_GROUPS
        self._free_peer_slots = [layout.LINKS + index * layout.LINK_SLOTS for index in range(layout.MAX_LINKS)]

    def find(self, group: Any, device: Any) -> Communicator | None:
        """`device` is a torch.device, the name of its type, a tensor, or None for the group's accelerator."""
        by_device, found, _ = self._groups.get(id(group)) or self.add_group(group)
        if found is None and by_device:
            device = getattr(device, "device", device)
            found = by_device.get(getattr(device, "type", device)) if device else next(iter(by_device.values()))
        if found is not None and found.row < 0:
            self._show(found, evict=True)
        return found

    def is_supported(self, group: Any) -> bool:
        """We cannot follow a group written in Python, nor the placeholder for one that this rank is not in."""
        return type(group) is self._native_type

    def add_group(self, group: Any) -> _Group:
        key = id(group)
        if key in self._groups or not self.is_supported(group):
            return self._groups.get(key, _Group({}))
        ranks = torch_compat.GROUP_RANKS.get().get(group, {})
        name = torch_compat.GROUP_NAMES.get().get(group, "unnamed")
        by_device: dict[str, Communicator] = {}
        by_backend: dict[str, Communicator] = {}
        for device_type, backend in torch_compat.backends(group).items():
            if (kind := backend.name()) not in by_backend:
                by_backend[kind] = Communicator(f"{name}/{kind}" if by_backend else name, backend, device_type, ranks)
                self._show(by_backend[kind], evict=False)
            by_device[device_type] = by_backend[kind]
        only = next(iter(by_backend.values())) if len(by_backend) == 1 else None
        self._groups[key] = entry = _Group(by_device, only, weakref.ref(group, lambda _: self.remove(key)))
        return entry

    def remove(self, key: int | None) -> None:
        """Forgets the group with this id. None forgets all, but leaves on the board how far the rank had come."""
        for gone in list(self._groups) if key is None else [key]:
            for communicator in set(self._groups.pop(gone, _Group({})).by_device.values()):
                communicator.backend = None  # holding the backend would delay its destructor, and so change the job
                if key is not None:
                    self._hide(communicator)

    def hide_removed(self) -> None:
        for communicator in self.on_board:
            if communicator is not None and communicator.backend is None:
                self._hide(communicator)

    def mark_ends_invisible(self, communicator: Communicator) -> None:
        self._board.slots[communicator.first_slot + layout.GROUP_READABLE] = communicator.ends_visible = False

    def count_with_peer(self, communicator: Communicator, peer: int, kind: int, change: int) -> int:
        """Returns the position of a send or recv. A recv from any source has no peer, and gets 0."""
        if peer < 0:
            return 0
        slots, count = self._board.slots, communicator.peers.get(peer)
        if count is None:
            count = communicator.peers[peer] = PeerCount()
        if not count.first_slot and self._free_peer_slots:
            count.first_slot = self._free_peer_slots.pop()
            slots[count.first_slot + layout.LINK_PEER] = peer
            slots[count.first_slot + layout.LINK_GROUP] = communicator.row + 1
        if kind == SEND:
            count.sent += change
        else:
            count.received += change
        if count.first_slot:
            slots[count.first_slot + layout.LINK_SENT] = count.sent
            slots[count.first_slot + layout.LINK_RECEIVED] = count.received
        return count.sent if kind == SEND else count.received

    def _show(self, shown: Communicator, evict: bool) -> None:
        if None not in self.on_board:
            if not evict:
                return
            self._hide(min(filter(None, self.on_board), key=lambda other: other.used_at))
        shown.row = row = self.on_board.index(None)
        shown.first_slot = first = layout.GROUPS + row * layout.GROUP_SLOTS
        self.on_board[row], slots = shown, self._board.slots
        facts = {"name": shown.name[:100], "backend": shown.backend_name, "runs_ahead": shown.on_gpu}
        if not self._board.write(layout.GROUP_FACTS[row], {**facts, "members": as_runs(sorted(shown.ranks))}):
            self._board.write(layout.GROUP_FACTS[row], {**facts, "members": []})
        slots[first + layout.GROUP_ENTERED] = shown.entered
        slots[first + layout.GROUP_COMPLETED] = shown.completed
        slots[first + layout.GROUP_TIMEOUT] = torch_compat.timeout_seconds(shown.backend)
        slots[first + layout.GROUP_READABLE] = shown.ends_visible
        slots[first + layout.GROUP_SIDE] = slots[first + layout.GROUP_BYTES] = 0
        slots[first + layout.GROUP_USED] = 1

    def _hide(self, communicator: Communicator) -> None:
        if communicator.row < 0:
            return
        self._board.slots[communicator.first_slot + layout.GROUP_USED] = 0
        for count in communicator.peers.values():
            if count.first_slot:
                self._board.slots[count.first_slot + layout.LINK_GROUP] = 0
                self._free_peer_slots.append(count.first_slot)
                count.first_slot = 0
        self.on_board[communicator.row] = None
        communicator.row, communicator.first_slot = -1, layout.SPARE_GROUP
