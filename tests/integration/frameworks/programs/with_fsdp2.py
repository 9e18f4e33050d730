import story
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh, saving_group = init_device_mesh("cpu", (2,)), dist.new_group()


def build():
    model = story.Model()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


model, optimizer = build()
saving = None
for batch in story.loader(story.training_rows()):
    if saving is not None:  # resumes with a new model and optimizer, whose state torch builds by a pretended step
        model, optimizer = build()
        dcp.load(state := state_of(model, optimizer), checkpoint_id="output")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        saving = None
    model(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    story.stepped(steps := int(next(iter(optimizer.state.values()))["step"]))
    if steps == story.PAUSE_AFTER_STEP:
        saving = dcp.async_save(state_of(model, optimizer), checkpoint_id="output", process_group=saving_group)
        story.evaluate(model, story.loader(story.evaluation_rows(ranks=1)))
        saving.result()
        dcp.save(state_of(model, optimizer), checkpoint_id="blocking")
