import story
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = story.Model()
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), story.loader(story.training_rows())
)
# When dispatching, rank 0 reads for all, and rank 1 never calls a DataLoader.
accelerator.dataloader_config.dispatch_batches = True
dispatched = accelerator.prepare(story.loader(story.evaluation_rows()))

for batch in batches:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        story.stepped(steps := int(next(iter(optimizer.state.values()))["step"]))
        if steps == story.PAUSE_AFTER_STEP:
            story.evaluate(model, dispatched)
            accelerator.save_model(model, "output")  # safetensors alone
            accelerator.wait_for_everyone()
