"""The number of samples in a batch, where that is evident. It looks at shapes only, never at a tensor's data."""

import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any

from train_exporter.rank.torch_compat import batches_yielded, batching


def leading_size(batch: Any, depth: int = 0) -> int | None:
    """Returns the first dimension of the batch's arrays, if they all have the same."""
    kind = type(batch)
    if hasattr(kind, "shape") and hasattr(kind, "dtype"):
        shape = () if getattr(batch, "is_nested", False) else batch.shape
        return shape[0] if shape and type(shape[0]) is int else None
    if isinstance(batch, UserDict):  # such as a tokenizer's output
        batch = batch.data
    if not isinstance(batch, dict | list | tuple) or depth > 1 or len(batch) > 16:
        return None
    sizes = {leading_size(part, depth + 1) for part in (batch.values() if isinstance(batch, dict) else batch)} - {None}
    return sizes.pop() if len(sizes) == 1 else None


def sizer_for(iterator: Any) -> int | Callable[[Any, Any], int | None]:
    """Returns the samples in every batch of this DataLoader iterator, or a function of the iterator and one batch."""
    data, how = sys.modules["torch"].utils.data, batching(iterator)
    if how is None:  # with batch_size=None, an item may be one sample or a whole batch
        return lambda iterator, batch: None
    sampler, collate = how
    size = getattr(sampler, "batch_size", None)
    plain_samplers = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)
    if type(sampler) is data.BatchSampler and type(sampler.sampler) in plain_samplers:
        # These samplers fix the size of each batch, whatever the collate function makes of the samples.
        full_batches, rest = divmod(len(sampler.sampler), sampler.batch_size)
        if not rest or sampler.drop_last:
            return int(sampler.batch_size)
        return lambda iterator, batch: rest if batches_yielded(iterator) == full_batches + 1 else size
    if collate is data.default_collate or size is None:
        return lambda iterator, batch: leading_size(batch)

    def plausible_size(iterator: Any, batch: Any) -> int | None:
        """The user's collate function may pack the samples into one row, or put the time dimension first."""
        found = leading_size(batch)
        return found if found and (1 < found < size or found == size) else None

    return plausible_size
