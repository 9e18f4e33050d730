"""Our CPU cost for each step of a tiny 2-rank DDP job, against the same job with no exporter, in one run.

    python benchmarks/overhead.py [--rounds 40] [--steps 400]

The same two processes alternate between blocks of steps with the exporter started and stopped, so that drift cancels.
A block's cost is the CPU time of all the rank's threads, ours included. The result is the median over pairs of blocks.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import train_exporter

WARM_UP_STEPS = 40


def tiny_job(around_step=lambda model: nullcontext(), clips=False, scales=False):
    """A function that takes some steps: a batch from a DataLoader, a small MLP, one all_reduce and SGD."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(1 << 16, 32), torch.randn(1 << 16, 1)), batch_size=16)
    scaler = torch.amp.GradScaler("cpu") if scales else None

    def train(steps):
        for _, (inputs, targets) in zip(range(steps), loader, strict=False):
            with around_step(model):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                (scaler.scale(loss) if scaler else loss).backward()
                if scaler:
                    scaler.unscale_(optimizer)
                if clips:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                if scaler:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.step()

    return train


def measure(rank, arguments, folder, results):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    train = tiny_job()
    costs = {False: [], True: []}
    for number in range(arguments.rounds):
        for exporting in (False, True) if number % 2 else (True, False):
            if exporting:
                train_exporter.start(job="overhead", incident_dir=folder)
            train(WARM_UP_STEPS)
            began = time.process_time()
            train(arguments.steps)
            costs[exporting].append((time.process_time() - began) / arguments.steps * 1e6)
            train_exporter.stop()
    results.put(costs)
    dist.destroy_process_group()


def median_with_error(values):
    """The standard error comes from the median absolute deviation, which a few disturbed blocks do not move."""
    median = statistics.median(values)
    return median, 1.86 * statistics.median(abs(value - median) for value in values) / len(values) ** 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (arguments, folder, results), 2)
    ranks = [results.get(), results.get()]
    without, exporting = (
        [statistics.fmean(block) for block in zip(*(r[on] for r in ranks), strict=True)] for on in (False, True)
    )
    cost, error = median_with_error([on - off for on, off in zip(exporting, without, strict=True)])
    step = statistics.median(without)
    print(f"no exporter: {step:.0f} us of CPU for each rank and step")
    print(f"exporter:    {cost:+.0f} us (standard error {error:.0f}), {cost / step:.1%} of the step")


if __name__ == "__main__":
    main()
