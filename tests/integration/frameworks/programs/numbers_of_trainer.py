import language
from kit import report
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "output",
    use_cpu=True,
    per_device_train_batch_size=language.BATCH_SIZE,
    gradient_accumulation_steps=language.ACCUMULATION,
    num_train_epochs=1,
    learning_rate=0.1,
    logging_steps=1,
    include_num_input_tokens_seen="all",
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(language.Model(), arguments, train_dataset=language.rows())
trainer.train()
logged = trainer.state.log_history[language.STEPS - 1]
report("own", {"loss": logged["loss"], "grad_norm": logged["grad_norm"], "tokens": trainer.state.num_input_tokens_seen})
