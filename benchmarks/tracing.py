"""What tracing adds to one step on the training thread.

    python benchmarks/tracing.py [--rounds 300] [--steps 200]

Microseconds are lost in the noise of a real step. So the hooks run here around a batch, a backward pass and an
optimizer call that do nothing, through torch's own hook dispatch, in alternating blocks with and without tracing.
Collectives are left out, since they enter the ring either way. The result is the median difference in CPU time.
"""

import argparse
import contextlib
import statistics
import time

import torch

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.rank.context import Context
from train_exporter.rank.patching import Patches
from train_exporter.rank.probes import backward, loader, steps
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.signals import Signals


class IdleOptimizer(torch.optim.Optimizer):
    def step(self):
        pass


def microseconds_a_step(tracing, count):
    recorder, patches = Recorder(Board(), time.monotonic(), tracing), Patches()
    context = Context(patches, Signals(), lambda: recorder, tracing)
    context.torch, context.recorder = torch, recorder
    patches.replace(torch.autograd.graph, "_engine_run_backward", lambda: None)
    backward.install(context)
    steps.install(context)
    optimizer, run_backward = IdleOptimizer([torch.zeros(1)], {}), torch.autograd.graph._engine_run_backward

    def train(steps):
        for _ in range(steps):
            entered = loader.begin_wait(recorder, now := time.monotonic())
            loader.end_wait(recorder, entered, now)
            run_backward()
            optimizer.step()

    train(20)
    began = time.thread_time()
    train(count)
    seconds = time.thread_time() - began
    assert recorder.slots[layout.STEPS] == count + 20
    assert recorder.slots[layout.RING_HEAD] == (4 * (count + 20) if tracing else 0)
    assert not context.first_errors
    patches.undo()
    recorder.board.close()
    return seconds / count * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    # The profiler's range around each optimizer call costs far more than we do, and would only add noise.
    torch.autograd.profiler.record_function = lambda name: contextlib.nullcontext()
    added = []
    for number in range(arguments.rounds):
        order = (False, True) if number % 2 else (True, False)
        costs = {tracing: microseconds_a_step(tracing, arguments.steps) for tracing in order}
        added.append(costs[True] - costs[False])
    low, median, high = statistics.quantiles(added)
    print(f"tracing adds {median:.2f} µs to a step of 4 events (quartiles {low:.2f} and {high:.2f}); the budget is 5")
    return median > 5


if __name__ == "__main__":
    raise SystemExit(main())
