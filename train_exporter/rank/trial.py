"""A tiny job of one rank under the real probes. `doctor` reads its board to learn what they can see on this torch.

It changes the process for good, so it must have a process of its own. It has no watcher, and its store is in memory.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from time import monotonic, sleep
from typing import Any

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.rank.context import Context
from train_exporter.rank.patching import Patches
from train_exporter.rank.probes.collectives.calls import Calls
from train_exporter.rank.probes.registry import install_torch_probes
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.signals import Signals
from train_exporter.rank.torch_compat import FUNCTIONAL_COLLECTIVES
from train_exporter.settings import Settings

STEPS, TIMEOUT_SECONDS = 6, 47
_WEIGHTS, _DIRECT, _FUNCTIONAL = 8, 100, 1000  # the floats in a step's three all_reduces; the first is DDP's
ALL_REDUCES, BYTES = 3 * STEPS, 4 * (_WEIGHTS + _DIRECT + _FUNCTIONAL) * STEPS

# Whatever the user's own variables say, the backends stay on loopback and write no files.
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


class Trial:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.recorder = settings, Recorder(Board(), monotonic(), tracing=False)
        self._context = context = Context(Patches(), Signals(), lambda *args, **kwargs: self.recorder, tracing=False)
        context.settings, context.recorder = settings, self.recorder
        self.backward_passes = 0  # the board has no count of them, only a flag that is set during one

    @property
    def failures(self) -> dict[str, str]:
        """The first error of each probe."""
        return {probe: _first_line(text) for probe, text in self._context.first_errors.items()}

    def train(self, torch: Any, backend: str) -> None:
        functional = import_module(FUNCTIONAL_COLLECTIVES)
        os.environ.update(_VARIABLES)
        for name in _UNSET:
            os.environ.pop(name, None)
        install_torch_probes(self._context, torch)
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
            reduced = functional.all_reduce(torch.ones(_FUNCTIONAL, device=device), "sum", dist.group.WORLD)
            functional.wait_tensor(reduced)
            optimizer.step()
            if backend == "nccl":
                torch.cuda.synchronize()  # so that the next step finds this one's times, and CUDA's errors show

    def _count_backward_pass(self, gradient: Any) -> None:
        self.backward_passes += bool(self.recorder.slots[layout.IN_BACKWARD])

    def poll_until(self, done: Callable[[], bool], seconds: float) -> None:
        """Does the housekeeping thread's work until no op is pending and `done()` holds, or the time is up."""
        deadline, calls = monotonic() + seconds, self.recorder.part(Calls)
        while True:
            for probe, task in self.recorder.tasks:
                with self._context.guard(probe):
                    task(monotonic())
            if (not (calls and calls.tracker.pending) and done()) or monotonic() > deadline:
                return
            sleep(0.05)


def why_no_nccl(torch: Any) -> str | None:
    """Returns None if this torch can run NCCL here."""
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return f"torch {torch.__version__} was built without NCCL"
    try:
        torch.cuda.init()  # unlike is_available(), it says what is wrong
    except Exception as error:
        return f"torch can use no GPU here ({first_line(error).partition('. ')[0]})"
    return None


def first_line(error: BaseException) -> str:
    return _first_line(f"{type(error).__name__}: {error}")


def _first_line(text: str) -> str:
    """The later lines of a CUDA error are boilerplate."""
    return text.partition("\n")[0][:300]
