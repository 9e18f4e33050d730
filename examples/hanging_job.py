"""A small DDP job with a deliberate bug that makes it hang. docs/tutorial.md finds the bug and fixes it.

torchrun --nproc-per-node 2 examples/hanging_job.py
"""

import gzip
import random
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


def decode(path):
    """Runs an external decoder, as audio and video datasets do with ffmpeg."""
    decoder = subprocess.Popen(["gzip", "--decompress", "--stdout", path], stdout=subprocess.PIPE)
    decoder.wait()
    return decoder.stdout.read()


class Clips(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        clip = decode(self.paths[index])
        return torch.tensor(list(clip[:256])) / 255


def write_clips(folder):
    """Makes up a dataset of 800 compressed clips. As in real data, one is far longer than the rest."""
    paths = [Path(folder) / f"clip-{index}.gz" for index in range(800)]
    for index, path in enumerate(paths):
        length = 2_000_000 if index == 501 else 16_000
        path.write_bytes(gzip.compress(random.Random(index).randbytes(length)))
    return paths


def train(dataset):
    loader = DataLoader(dataset, batch_size=4, num_workers=1, sampler=DistributedSampler(dataset, shuffle=False))
    model = DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.Adam(model.parameters())
    for step, clips in enumerate(loader, start=1):
        loss = torch.nn.functional.mse_loss(model(clips), clips)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step} of {len(loader)}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        train(Clips(write_clips(folder)))
    dist.destroy_process_group()
