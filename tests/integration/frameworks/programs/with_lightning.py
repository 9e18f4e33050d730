import lightning
import story
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

ACCUMULATION = 2


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = story.Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"], sync_dist=True)

    def on_train_batch_end(self, *_):
        story.stepped(self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


# Lightning starts the second rank itself.
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    accumulate_grad_batches=ACCUMULATION,
    val_check_interval=story.PAUSE_AFTER_STEP * ACCUMULATION,
    callbacks=[ModelCheckpoint("output", every_n_train_steps=story.PAUSE_AFTER_STEP)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Module(), story.loader(story.training_rows()), story.loader(story.evaluation_rows()))
