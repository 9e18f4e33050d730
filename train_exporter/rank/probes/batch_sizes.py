"""The number of samples in a batch, where that is evident. It looks at shapes only, never at a tensor's data."""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any


def leading_size(batch: Any, depth: int = 0) -> int | None:
    """The first dimension that all of the batch's arrays share."""
    kind = type(batch)
    if hasattr(kind, "shape") and hasattr(kind, "dtype"):
        shape = () if getattr(batch, "is_nested", False) else batch.shape
        return shape[0] if shape and type(shape[0]) is int else None
    if isinstance(batch, UserDict):  # such as a tokenizer's output
        batch = batch.data
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    if depth > 1 or len(parts) > 16:
        return None
    sizes = {size for part in parts if (size := leading_size(part, depth + 1)) is not None}
    return sizes.pop() if len(sizes) == 1 else None


def sizer_for(iterator: Any) -> Callable[[Any, Any], int | None]:
    """A function from this DataLoader iterator and its latest batch to that batch's samples."""
    data = sys.modules["torch"].utils.data
    sampler = iterator._index_sampler
    if not iterator._auto_collation:  # an item may be one sample or a whole batch
        return lambda iterator, batch: None
    size = getattr(sampler, "batch_size", None)
    plain_samplers = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)
    if type(sampler) is data.BatchSampler and type(sampler.sampler) in plain_samplers:
        # The sampler knows, whatever the collate function makes of the samples.
        full_batches, rest = divmod(len(sampler.sampler), sampler.batch_size)
        return lambda iterator, batch: rest if iterator._num_yielded == full_batches + 1 else size
    if iterator._collate_fn is data.default_collate or size is None:
        return lambda iterator, batch: leading_size(batch)
    # The user's collate function may pack samples or put time first.
    return lambda iterator, batch: (
        found if (found := leading_size(batch)) and (1 < found < size or found == size) else None
    )
