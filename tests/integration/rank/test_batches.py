from time import monotonic

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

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


def samples_in(context, batches):
    for _ in batches:
        pass
    assert not context.first_errors
    return context.recorder.slots[layout.SAMPLES]


def arrays(*shapes):
    return tuple(map(torch.zeros, shapes))


@pytest.mark.parametrize(
    ("item", "size"),
    [
        (arrays((4, 8), (4, 16)), 4),
        (arrays((3, 3, 8, 8), (3,)), 3),
        ({"ids": torch.zeros(4, 8), "mask": torch.zeros(4, 8), "source": "web"}, 4),
        ((torch.zeros(4, 3, 8, 8), [1, 0, 1, 1]), 4),
        ([{"prompt": "hi", "id": 1}] * 20, 20),
        (torch.zeros(4, 8), 0),
        (arrays((8,), (8,)), 0),
        ((torch.zeros(3, 8, 8), 7), 0),
        ((*arrays((4, 8), (4, 8)), torch.tensor(7)), 0),
        (arrays((3, 8, 8), (3, 8, 8)), 0),
        (arrays((8, 8, 3), (8, 8)), 0),
        (arrays((4, 8), (5, 8)), 0),
        ({"prompt": "hi"}, 0),
        ([], 0),
    ],
)
def test_a_ready_made_item_counts_only_if_it_is_evidently_a_batch(context, item, size):
    assert samples_in(context, DataLoader([item] * 2, batch_size=None)) == 2 * size


def test_a_chance_match_among_single_samples_counts_nothing(context):
    utterances = [arrays((9, 80), (4,)), arrays((5, 80), (5,))]
    assert samples_in(context, DataLoader(utterances, batch_size=None)) == 0


def test_a_batch_sampler_that_asks_the_dataset_for_whole_batches_shows_their_size(context):
    sampler = BatchSampler(SequentialSampler(range(10)), 4, drop_last=False)
    assert samples_in(context, DataLoader(torch.zeros(10, 8), sampler=sampler, batch_size=None)) == 10


@pytest.mark.parametrize("row", [{"prompt": "hi"}, {"ids": torch.zeros(7)}, "text", arrays((3, 8), (3,))])
def test_samples_that_are_passed_on_as_a_list_are_counted_whatever_they_hold(context, row):
    batches = DataLoader([row] * 5, batch_sampler=iter([[0, 1, 2, 3], [4]]), collate_fn=lambda rows: rows)
    assert samples_in(context, batches) == 5


@pytest.mark.parametrize(
    ("collate", "sized", "samples"),
    [
        (lambda rows: [{"prompt": "hi"} for _ in rows], False, 11),
        (lambda rows: [{"ids": torch.zeros(7)} for _ in rows], True, 11),
        (lambda rows: [{"ids": torch.zeros(7)} for _ in rows], False, 0),  # seven tokens, or seven samples?
        (lambda rows: [{"view": torch.zeros(4, 8)}] * 2, True, 12),
        (lambda rows: [{"x": torch.zeros(len(rows))}, {"y": torch.zeros(len(rows))}], False, 11),
        (lambda rows: [{"packed": torch.zeros(1, 64)}], True, 0),
    ],
)
def test_a_collated_list_of_dicts_counts_where_it_has_one_reading(context, collate, sized, samples):
    sampler = BatchSampler(range(11), 4, drop_last=False)
    batches = DataLoader(range(11), batch_sampler=sampler if sized else list(sampler), collate_fn=collate)
    assert samples_in(context, batches) == samples


@pytest.mark.parametrize("split", [False, True])
def test_a_shard_of_accelerate_counts_this_ranks_rows(context, split):
    shard = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    sampler = shard(BatchSampler(range(24), 4, drop_last=False), 2, 0, split_batches=split)
    batches = DataLoader([{"prompt": "hi"}] * 24, batch_sampler=sampler, collate_fn=lambda rows: rows)
    assert samples_in(context, batches) == 12
