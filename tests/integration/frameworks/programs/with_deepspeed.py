import deepspeed
import story
import torch

config = {
    "train_micro_batch_size_per_gpu": story.BATCH_SIZE,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 3, "sub_group_size": 32, "stage3_param_persistence_threshold": 0},
}
model = story.Model()
engine, optimizer, batches, _ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), training_data=story.training_rows(), config=config
)
assert len(optimizer.fp16_groups) > 1, "ZeRO-3 should call the optimizer several times in a step"

for batch in batches:
    before = engine.global_steps
    engine.backward(engine(**batch)["loss"])
    engine.step()
    story.stepped(engine.global_steps)
    if before < engine.global_steps == story.PAUSE_AFTER_STEP:
        story.evaluate(engine, story.loader(story.evaluation_rows(ranks=1)))
        engine.save_checkpoint("output")
