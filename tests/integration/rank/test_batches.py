from time import monotonic

import pytest
import torch
from torch.utils.data import DataLoader

from train_exporter.board import layout
from train_exporter.board.board import Board
from train_exporter.rank import manual
from train_exporter.rank.context import Context
from train_exporter.rank.patching import Patches
from train_exporter.rank.probes import loader
from train_exporter.rank.recorder import Recorder
from train_exporter.rank.signals import Signals


class Ragged:
    dtype = None

    @property
    def shape(self):
        raise ValueError("ragged")


@pytest.fixture
def context():
    context = Context(Patches(), Signals(), lambda: None, tracing=False)
    context.torch, context.recorder = torch, Recorder(Board(), monotonic(), tracing=False)
    loader.install(context)
    yield context
    context.patches.undo()
    context.recorder.board.close()


@pytest.mark.parametrize("watched", [False, True])
def test_a_batch_whose_size_cannot_be_read_is_still_a_batch(context, watched):
    batches = DataLoader(range(3), batch_sampler=[[0], [1], [2]], collate_fn=lambda _: Ragged())
    assert len(list(manual.watched(context, [Ragged()] * 3, None) if watched else batches)) == 3
    assert (context.recorder.slots[layout.BATCHES], context.recorder.slots[layout.SAMPLES]) == (3, 0)
    assert context.first_errors == {"loader": "ValueError: ragged"}
