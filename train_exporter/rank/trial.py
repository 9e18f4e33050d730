"""A tiny job of one rank under the real probes, from whose board `doctor` learns what they can see.

It changes the process for good, so it runs in one of its own. It has no watcher, and its store is in memory.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from time import monotonic, sleep
from typing import Any

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.rank.exporter import Exporter
from train_exporter.rank.patching import Patches
from train_exporter.rank.recorder import Recorder
from train_exporter.settings import Settings

STEPS, TIMEOUT_SECONDS = 6, 47
_WEIGHTS, _DIRECT, _FUNCTIONAL = 8, 100, 1000  # the floats in a step's three all_reduces; the first is DDP's
ALL_REDUCES, BYTES = 3 * STEPS, 4 * (_WEIGHTS + _DIRECT + _FUNCTIONAL) * STEPS
# Whatever the job's own variables say, the backends stay on loopback and write no files.
_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_UNSET = ("NCCL_COMM_ID", "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE")


class Trial(Exporter):
    recorder: Recorder

    def __init__(self, settings: Settings) -> None:
        super().__init__(Patches(), {}, {}, lambda _: None)
        self.settings, self.recorder = settings, Recorder(Board(), monotonic(), False)
        self.failures: dict[str, str] = {}  # the first of each probe
        self.backward_passes = 0  # the board has no count of them, only a flag that is up during one

    def activate(self, joining: str = "", rank: int | None = None) -> Recorder:
        return self.recorder

    def failed(self, probe: str, error: BaseException) -> None:
        self.failures.setdefault(probe, first_line(error))

    def train(self, torch: Any, backend: str) -> None:
        from torch.distributed import _functional_collectives as functional

        os.environ.update(_VARIABLES)
        for name in _UNSET:
            os.environ.pop(name, None)
        self.hook_torch(torch)
        dist, device = torch.distributed, "cuda:0" if backend == "nccl" else "cpu"
        timeout = timedelta(seconds=TIMEOUT_SECONDS)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(_WEIGHTS, 1, bias=False, device=device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in torch.utils.data.DataLoader(torch.ones(STEPS, _WEIGHTS)):
            loss = model(batch.to(device)).sum()
            loss.register_hook(self._count_backward_pass)
            loss.backward()
            dist.all_reduce(torch.ones(_DIRECT, device=device))
            functional.wait_tensor(
                functional.all_reduce(torch.ones(_FUNCTIONAL, device=device), "sum", dist.group.WORLD)
            )
            optimizer.step()
            if backend == "nccl":
                torch.cuda.synchronize()  # so that the next step finds this one's times, and CUDA's errors show

    def _count_backward_pass(self, gradient: Any) -> None:
        self.backward_passes += bool(self.recorder.slots[layout.IN_BACKWARD])

    def poll_until(self, done: Callable[[], bool], seconds: float) -> None:
        """Does the housekeeping thread's work, which finds the completions that come late."""
        deadline = monotonic() + seconds
        while True:
            for probe, task in self.recorder.tasks:
                with self.guard(probe):
                    task(monotonic())
            if done() or monotonic() > deadline:
                return
            sleep(0.05)


def why_no_nccl(torch: Any) -> str | None:
    """None if this torch can run NCCL here."""
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return f"torch {torch.__version__} was built without NCCL"
    try:
        torch.cuda.init()  # unlike is_available(), it says what is wrong
    except Exception as error:
        return f"torch can use no GPU here ({first_line(error).partition('. ')[0]})"
    return None


def first_line(error: BaseException) -> str:
    """The later lines of a CUDA error are boilerplate."""
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]
