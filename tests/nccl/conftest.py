"""Plays one rank after another in this process: the real probes, board and reader, on a synthetic NCCL."""

import os
import time
from dataclasses import replace
from unittest import mock

import pytest

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.probes.exporter import Exporter
from train_exporter.probes.patching import Patches
from train_exporter.probes.recorder import Recorder
from train_exporter.settings import Settings
from train_exporter.snapshot import Process, Thread
from train_exporter.watcher.member import Member

STALLED_SECONDS = 400.0


class _Exporter(Exporter):
    """With no thread and no watcher: the test says when it polls."""

    def activate(self, joining="", rank=None):
        return self.recorder


class Player:
    def __init__(self, number, world_size, recorder=True, release=None, **settings):
        import torch
        from torch.testing._internal.distributed.fake_pg import FakeStore

        from tests.programs.like_nccl import Nccl

        self.torch, self.dist, self.nccl = torch, torch.distributed, Nccl(recorder)
        self._version = mock.patch.object(torch, "__version__", release or torch.__version__)
        self._version.start()
        self._polls = 0
        self._exporter = exporter = _Exporter(Patches(), {}, {}, None)
        exporter.settings = Settings(**settings)
        exporter.recorder = self._recorder = Recorder(Board(), time.monotonic(), False)
        self._member = Member(os.getpid(), self._recorder.board.fd, None)
        self._member.number = number
        exporter.hook_torch(torch)
        self.dist.init_process_group("fake", rank=number, world_size=world_size, store=FakeStore())

    def tensor(self):
        return self.torch.ones(4)

    def all_reduce(self, times=1, **options):
        return [self.dist.all_reduce(self.tensor(), **options) for _ in range(times)]

    def complete(self, *indices, seconds=0.25):
        """The device finishes these of its open ops, or all, and NCCL's watchdog notices."""
        for index in indices or range(len(self.nccl.open)):
            self.nccl.open[index].seconds = seconds
        self.nccl.retire()

    def poll(self):
        self._polls += 1
        for _, task in self._recorder.tasks:
            task(time.monotonic() + 1.001 * self._polls)

    def seen(self, blocked_on=None, holds_gil=False):
        """The rank as the watcher finds it after a long stall. Unless it is `blocked_on` something, it spins."""
        now = time.monotonic() + STALLED_SECONDS
        if not holds_gil:
            self.poll()
            self._recorder.slots[layout.HEARTBEAT_AT] = now
        rank = self._member.read(now, "gpu-0")
        assert not any(rank.probe_errors.values())
        thread = Thread("MainThread", (), rank.training_thread, blocked_on)
        return replace(rank, process=Process(1, "sleeping" if blocked_on else "running", threads=(thread,)))

    def close(self):
        if self.dist.is_initialized():
            self.dist.destroy_process_group()
        self._recorder.ledger.close()
        self._recorder.board.close()
        self._exporter.recorder = None
        self._exporter.patches.undo()
        self.nccl.remove()
        self._version.stop()


@pytest.fixture
def play():
    """`play(rank)` ends the rank that was being played, and begins the next."""
    players = []

    def begin(number, world_size=2, **options):
        while players:
            players.pop().close()
        players.append(Player(number, world_size, **options))
        return players[-1]

    with mock.patch.dict(os.environ):
        yield begin
        while players:
            players.pop().close()
