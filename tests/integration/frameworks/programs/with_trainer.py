import story
from transformers import Trainer, TrainerCallback, TrainingArguments


class Narrator(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        story.stepped(state.global_step)


arguments = TrainingArguments(
    "output",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=story.BATCH_SIZE,
    per_device_eval_batch_size=story.BATCH_SIZE,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=story.PAUSE_AFTER_STEP,
    save_steps=story.PAUSE_AFTER_STEP,
    disable_tqdm=True,
    report_to=[],
)
Trainer(
    story.Model(),
    arguments,
    train_dataset=story.training_rows(),
    eval_dataset=story.evaluation_rows(),
    callbacks=[Narrator()],
).train()
