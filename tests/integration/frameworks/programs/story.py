"""What every framework's job goes through: it trains, evaluates, saves, trains on, and then rank 1 hangs."""

import os
import time

import torch
import torch.distributed as dist
from filelock import FileLock
from kit import report
from torch.utils.data import DataLoader, Dataset

PAUSE_AFTER_STEP, HANG_AFTER_STEP = 5, 9
BATCH_SIZE = 4
# Evaluation outlasts the default limit of 15 s, so that it would be reported if it went unseen.
EVALUATION_BATCHES, EVALUATION_BATCH_SECONDS = 17, 1.0

cache_lock = FileLock(os.environ["STORY_LOCK"])  # the test holds it
needs_cache = False


def stepped(steps):
    """Takes the framework's own count."""
    global needs_cache
    report("steps", steps)
    if steps == HANG_AFTER_STEP and dist.get_rank() == 1:
        report("hang", time.time())
        needs_cache = True


class Rows(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"features": torch.full((8,), index % 10 / 10), "labels": torch.ones(8)}


def training_rows():
    return Rows(400)


def evaluation_rows(ranks=2):
    return Rows(EVALUATION_BATCHES * BATCH_SIZE * ranks)


def loader(rows, **options):
    return DataLoader(rows, batch_size=BATCH_SIZE, **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))

    def forward(self, features, labels=None):
        output = self.layers(features)
        time.sleep(0 if self.training else EVALUATION_BATCH_SECONDS)  # also a graph break, for torch.compile
        if needs_cache:
            cache_lock.acquire()  # hangs here, with a library's frames above this one and the framework's below
        return output if labels is None else {"loss": (output - labels).square().mean()}


def evaluate(model, batches):
    model.eval()
    with torch.no_grad():
        for batch in batches:
            model(**batch)
    model.train()
