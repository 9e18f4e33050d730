"""Teaches a small network to continue a page of Python's manual, on two ranks, and then breaks rank 1.

It is an ordinary PyTorch program that knows nothing of the exporter. Its arguments name the fault and the device.
"""

import argparse
import ctypes
import os
import signal
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

CONTEXT, BATCH, FAULT_STEP = 8, 64, 60
cache_lock = threading.Lock()


class Text:
    def __init__(self, breaks: bool) -> None:
        self.bytes = torch.tensor(list(str(argparse.__doc__).encode() * 200))
        self.breaks, self.reads = breaks, 0

    def __len__(self) -> int:
        return len(self.bytes) - CONTEXT

    def __getitem__(self, index: int) -> Any:
        self.reads += 1
        if self.breaks and self.reads == FAULT_STEP * BATCH:
            cache_lock.acquire()  # an error path that forgets to release it
        return self.read_sample(index)

    def read_sample(self, index: int) -> Any:
        with cache_lock:
            return self.bytes[index : index + CONTEXT], self.bytes[index + CONTEXT]


def log_validation_loss() -> None:
    dist.all_gather_object([None, None], 0.0)


def native_augment() -> None:
    ctypes.PyDLL(None).sleep(3600)


def parse_label(text: str) -> int:
    return int(text)


def rebuild_index() -> None:
    time.sleep(0.15)


def misbehave(fault: str) -> None:
    if fault == "mismatch":
        log_validation_loss()
    elif fault == "frozen":
        native_augment()
    elif fault == "crash":
        parse_label("n/a")
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "straggler":
        rebuild_index()


def choose_gpu(rank: int, world_size: int) -> None:
    gpus = torch.cuda.device_count()
    if gpus < world_size:  # NCCL refuses two ranks on one GPU unless they seem to be on two hosts
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
        if rank == 0:
            print(f"{world_size} ranks share {gpus} GPU{'s' * (gpus > 1)}, so NCCL goes through loopback.", flush=True)
    torch.cuda.set_device(rank % gpus)


def train(rank: int, world_size: int, fault: str, device: str, store: str) -> None:
    torch.set_num_threads(1)
    if device == "cuda":
        choose_gpu(rank, world_size)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world_size)
    layers = [torch.nn.Embedding(256, 16), torch.nn.Flatten(), torch.nn.Linear(16 * CONTEXT, 128), torch.nn.ReLU()]
    model = DistributedDataParallel(torch.nn.Sequential(*layers, torch.nn.Linear(128, 256)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    text = Text(breaks=rank == 1 and fault == "dataloader")
    loader = DataLoader(text, BATCH, sampler=DistributedSampler(text), num_workers=1, multiprocessing_context="fork")
    for step, (context, following) in enumerate(loader):
        loss = torch.nn.functional.cross_entropy(model(context.to(device)), following.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.03)  # slow enough for people to follow
        if rank == 0 and step % 15 == 0 and step < FAULT_STEP:
            print(f"step {step:3}  loss {loss.item():.2f}", flush=True)
        if rank == 1 and step >= FAULT_STEP:
            misbehave(fault)


if __name__ == "__main__":
    ranks = 3 if sys.argv[1] == "mismatch" else 2  # naming the rank with the wrong op takes a majority
    mp.spawn(train, (ranks, sys.argv[1], sys.argv[2], os.path.abspath("store")), ranks)
