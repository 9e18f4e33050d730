"""A tiny language model, whose loss and tokens each framework also reports by itself."""

import torch

BATCH_SIZE, LENGTH, ACCUMULATION, STEPS = 4, 6, 2, 3


def rows():
    """All are alike, so that each batch of a step has the same loss, which is then the framework's mean too."""
    ids = torch.arange(LENGTH)
    return [{"input_ids": ids, "labels": ids.roll(1)}] * (BATCH_SIZE * ACCUMULATION * STEPS)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(LENGTH, LENGTH)

    def forward(self, input_ids, labels):
        return {
            "loss": torch.nn.functional.cross_entropy(self.table(input_ids).float().flatten(0, 1), labels.flatten())
        }
