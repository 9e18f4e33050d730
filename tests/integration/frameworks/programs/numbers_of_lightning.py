import language
import lightning
import torch
from kit import DataLoader, report

own = {"tokens": 0}  # Lightning counts none, so they are counted as they reach the module


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = language.Model()

    def training_step(self, batch):
        own["tokens"] += batch["input_ids"].numel()
        self.log("loss", loss := self.model(**batch)["loss"])
        return loss

    def on_before_optimizer_step(self, optimizer):
        own["grad_norm"] = float(lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=1,
    accumulate_grad_batches=language.ACCUMULATION,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Module(), DataLoader(language.rows(), batch_size=language.BATCH_SIZE))
report("own", {**own, "loss": float(trainer.callback_metrics["loss"])})
