"""Rank 0 evaluates and saves alone, while rank 1 waits in a barrier."""

import os

import story
import torch
import torch.distributed as dist
from kit import join
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel

rank = join(int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"]))
model = DistributedDataParallel(story.Model())
optimizer = torch.optim.AdamW(model.parameters())

for steps, batch in enumerate(story.loader(story.training_rows()), 1):
    model(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    story.stepped(steps)
    if steps == story.PAUSE_AFTER_STEP:
        if rank == 0:
            story.evaluate(model.module, story.loader(story.evaluation_rows(ranks=1)))
            save_file(model.module.state_dict(), "model.safetensors")
        dist.barrier()
