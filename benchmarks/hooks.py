"""The time inside each of our hooks, in real steps of the tiny 2-rank DDP job, where caches are cold.

    python -m benchmarks.hooks [--rounds 10] [--steps 400] [--clip] [--scale] [--against CHECKOUT]

Each hook is put between two clocks, and the same clocks with no hook between them are subtracted. That leaves out the
noise of the step itself. It also leaves out the hooks of DDP's all_reduce, which run inside the backward pass, and what
our code evicts from the caches, so `peers` is the total.

Two launches differ by more than most changes do. To measure a change, give `--against` a checkout from before it: both
versions then take turns in the same ranks.
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

import train_exporter
from benchmarks.overhead import WARM_UP_STEPS, tiny_job

PARTS = ("loader", "backward", "optimizer", "gradient norm", "loss scaler", "housekeeping thread")
OTHER = "other_exporter"


def clocked(function, totals, part, sign):
    def call(*args, **kwargs):
        began = time.thread_time()
        result = function(*args, **kwargs)
        totals[part] += sign * (time.thread_time() - began)
        return result

    return call


def add_clocks(stack, totals, sign):
    """With -1 before our hooks are installed, and with 1 after."""

    def after_step(*_):
        totals["optimizer"] += sign * time.thread_time()

    stack.callback(register_optimizer_step_post_hook(after_step).remove)
    next_batch = clocked(_BaseDataLoaderIter.__next__, totals, "loader", sign)
    stack.enter_context(patch.object(_BaseDataLoaderIter, "__next__", next_batch))
    backward = clocked(torch.autograd._engine_run_backward, totals, "backward", sign)
    for module in (torch.autograd, torch.autograd.graph):
        stack.enter_context(patch.object(module, "_engine_run_backward", backward))
    for owner, name, part in (
        (torch.nn.utils.clip_grad, "_get_total_norm", "gradient norm"),
        (torch.amp.GradScaler, "scale", "loss scaler"),
        (torch.amp.GradScaler, "step", "loss scaler"),
    ):
        stack.enter_context(patch.object(owner, name, clocked(getattr(owner, name), totals, part, sign)))


def our_thread_seconds():
    """Our thread is the one that runs Python without being listed by `threading`."""
    ours = sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours)


def copy_renamed(checkout, folder):
    package = Path(checkout, "train_exporter")
    shutil.copytree(package, Path(folder, OTHER), ignore=shutil.ignore_patterns("__pycache__"))
    for path in Path(folder, OTHER).rglob("*.py"):
        path.write_text(re.sub(r"\btrain_exporter\b", OTHER, path.read_text()))


def block(train, steps, exporter, folder):
    totals = defaultdict(float)
    with ExitStack() as stack:
        add_clocks(stack, totals, -1)
        if exporter:
            exporter.start(job="hooks", incident_dir=folder)
            stack.callback(exporter.stop)
        add_clocks(stack, totals, 1)
        train(WARM_UP_STEPS)
        totals.clear()
        totals["housekeeping thread"] = -our_thread_seconds()
        train(steps)
        totals["housekeeping thread"] += our_thread_seconds()
    return {part: totals[part] / steps * 1e6 for part in PARTS}


def measure(rank, arguments, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    train = tiny_job(clips=arguments.clip, scales=arguments.scale)
    sys.path.append(folder)
    turns = import_module(OTHER) if arguments.against else None, train_exporter
    rounds = [[block(train, arguments.steps, turn, folder) for turn in turns] for _ in range(arguments.rounds)]
    if rank == 0:
        costs = {part: statistics.median(on[part] - off[part] for off, on in rounds) for part in PARTS}
        for part, cost in {**costs, "in all": sum(costs.values())}.items():
            print(f"{part:20} {cost:5.1f} us of CPU for each step")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--clip", action="store_true", help="the job also clips its gradients")
    parser.add_argument("--scale", action="store_true", help="the job also has a GradScaler")
    parser.add_argument("--against", metavar="CHECKOUT", help="subtract what that version's hooks take")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.against:
            copy_renamed(arguments.against, folder)
        mp.spawn(measure, (arguments, folder), 2)


if __name__ == "__main__":
    main()
