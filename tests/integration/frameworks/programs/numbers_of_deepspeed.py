"""In float16, with a first loss scale so high that the first updates are skipped."""

import deepspeed
import language
import torch
from kit import report

deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for instructions that only make it faster
config = {
    "train_micro_batch_size_per_gpu": language.BATCH_SIZE,
    "gradient_accumulation_steps": language.ACCUMULATION,
    "gradient_clipping": 1.0,
    "fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1},
    "zero_optimization": {"stage": 2},
}
model = language.Model()
engine, _, batches, _ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), training_data=language.rows() * 4, config=config
)
for batch in batches:
    loss = engine(**batch)["loss"]
    engine.backward(loss)
    engine.step()
assert 0 < engine.skipped_steps < engine.global_steps
own = {"loss": loss.item(), "grad_norm": float(engine.get_global_grad_norm()), "skipped": engine.skipped_steps}
report("own", {**own, "tokens": engine.global_samples * language.LENGTH})
