import story
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader


def loader(rows):
    return StatefulDataLoader(rows, batch_size=story.BATCH_SIZE, num_workers=1)


dist.init_process_group("gloo")
model = DistributedDataParallel(story.Model())
optimizer = torch.optim.AdamW(model.parameters())
path, steps = f"loader-{dist.get_rank()}.pt", 0


def train(batches, until=None):
    global steps
    for batch in batches:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        story.stepped(steps := steps + 1)
        if steps == until:
            return torch.save(batches.state_dict(), path)
    return None


train(loader(story.training_rows()), until=story.PAUSE_AFTER_STEP)
story.evaluate(model, loader(story.evaluation_rows(ranks=1)))
resumed = loader(story.training_rows())
resumed.load_state_dict(torch.load(path))
train(resumed)
