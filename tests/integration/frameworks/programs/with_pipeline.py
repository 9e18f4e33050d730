"""Two stages. As in Megatron, a backward pass goes straight to the C++ engine, and only the first has a loader."""

import itertools

import story
import torch
import torch.distributed as dist

MICRO_BATCHES = 3

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0
stage = story.Model()
optimizer = torch.optim.AdamW(stage.parameters())
batches = iter(story.loader(story.training_rows())) if is_first else None


def receive(peer):
    tensor = torch.empty(story.BATCH_SIZE, 8)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, peer)]):
        work.wait()
    return tensor


def forward():
    given = next(batches)["features"] if is_first else receive(0).requires_grad_()
    output = stage(given)
    if is_first:
        dist.send(output.detach(), 1)
    return given, output


def backward(given, output):
    gradient = receive(1) if is_first else torch.ones_like(output)
    torch.autograd.Variable._execution_engine.run_backward(
        tensors=(output,),
        grad_tensors=(gradient,),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )
    if not is_first:
        dist.send(given.grad, 0)


for steps in itertools.count(1):
    for given, output in [forward() for _ in range(MICRO_BATCHES)]:
        backward(given, output)
    optimizer.step()
    optimizer.zero_grad()
    story.stepped(steps)
    if steps == story.PAUSE_AFTER_STEP:
        stage.eval()
        with torch.no_grad():
            for _ in range(story.EVALUATION_BATCHES):
                forward()
        stage.train()
        torch.save(stage.state_dict(), f"stage-{dist.get_rank()}.pt")
        dist.barrier()
