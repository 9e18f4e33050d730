"""Evaluation compiles the model again in mid-run, and the hang comes after a graph break."""

import story
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = torch.compile(DistributedDataParallel(story.Model()), backend="inductor")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
update = torch.compile(optimizer.step, backend="inductor")

for steps, batch in enumerate(story.loader(story.training_rows()), 1):
    model(**batch)["loss"].backward()
    update()
    optimizer.zero_grad()
    assert counters["inductor"]
    story.stepped(steps)
    if steps == story.PAUSE_AFTER_STEP:
        story.evaluate(model, story.loader(story.evaluation_rows(ranks=1)))
        torch.save(model.state_dict(), f"model-{dist.get_rank()}.pt")
