"""The samples and tokens in a batch, where they are evident. It looks at shapes only, never at a tensor's data."""

import sys
from collections import UserDict
from collections.abc import Callable, Iterator
from math import prod
from types import FunctionType
from typing import Any

from train_exporter.rank.torch_compat import batches_yielded, batching

_IMAGE_CHANNELS = (1, 3)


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


def evident_size(batch: Any, most: int | None = None) -> int | None:
    """Returns the samples in a batch that the user's code has formed, from `most` samples or fewer if that is known."""
    found = leading_size(batch)
    if most is not None and found != most and not (found and 1 < found < most):
        found = None  # the samples may be packed into one row, or have the time dimension first
    if type(batch) is not list or (found and found == most) or not _has_like_dicts(batch):
        return found
    # Each dict is a sample, unless each is a whole batch, as with several views of the same images.
    rows = len(batch)
    if rows == most or (found in (None, rows) and (most is None or 1 < rows < most)):
        return rows
    return None


def evident_tokens(batch: Any) -> int:
    """Returns the size of the batch's `input_ids`, or 0. The batch may also be a pair of such inputs and labels."""
    if type(batch) in (list, tuple) and len(batch) == 2 and not isinstance(batch[1], dict | UserDict):
        batch = batch[0]
    if isinstance(batch, UserDict):
        batch = batch.data
    ids = dict.get(batch, "input_ids") if isinstance(batch, dict) else None
    if not hasattr(type(ids), "shape") or getattr(ids, "is_nested", False):
        return 0
    return int(prod(getattr(ids, "shape", ())))


def _has_like_dicts(batch: list[Any]) -> bool:
    """Looks only at both ends, so that a long list costs no more than a short one."""
    return bool(batch) and type(batch[0]) is type(batch[-1]) is dict and batch[0].keys() == batch[-1].keys()


def _shapes(item: Any, depth: int = 0) -> Iterator[tuple[int, ...]]:
    """The shape of each array that `leading_size` looks at, and an empty shape for each plain number."""
    kind = type(item)
    if isinstance(item, UserDict):
        item = item.data
    if kind in (int, float):
        yield ()
    elif hasattr(kind, "shape") and hasattr(kind, "dtype"):
        if not getattr(item, "is_nested", False):
            yield tuple(item.shape)
    elif isinstance(item, dict | list | tuple) and depth <= 1 and len(item) <= 16:
        if depth and type(item) is list and all(type(part) in (int, float) for part in item):
            yield (len(item),)
        else:
            for part in item.values() if isinstance(item, dict) else item:
                yield from _shapes(part, depth + 1)


def _is_whole_batch(item: Any) -> bool:
    """Whether an item that the loader has not formed is evidently a batch, and not one sample."""
    shapes = list(_shapes(item))
    if type(item) is list and _has_like_dicts(item) and not any(shapes):
        return True
    dimensions = {len(shape) for shape in shapes}
    # One array, or only vectors, may be one sample. A lone number, such as a label, shows that it is.
    if len(shapes) < 2 or 0 in dimensions or dimensions == {1} or len({shape[0] for shape in shapes}) > 1:
        return False
    # An image and its target also agree in their first dimension, which is the channels or the height.
    has_image = any(
        len(shape) == 3 and (shape[0] in _IMAGE_CHANNELS or shape[2] in _IMAGE_CHANNELS) for shape in shapes
    )
    return not (has_image and dimensions <= {2, 3})


class _ReadyMadeSizer:
    """For `batch_size=None`. An epoch's first item decides for all, so that a chance match of shapes adds nothing."""

    def __init__(self) -> None:
        self._batched: bool | None = None

    def __call__(self, iterator: Any, item: Any) -> int | None:
        if self._batched is None:
            self._batched = False  # in case that the item's own code raises
            self._batched = _is_whole_batch(item)
        return evident_size(item) if self._batched else None


def _identity(samples: Any) -> Any:
    return samples


def _keeps_samples(collate: Any) -> bool:
    """Whether the collate function only returns its argument, as `lambda rows: rows` does."""
    return collate is list or (type(collate) is FunctionType and collate.__code__.co_code == _identity.__code__.co_code)


def sizer_for(iterator: Any) -> int | Callable[[Any, Any], int | None]:
    """Returns the samples in every batch of this DataLoader iterator, or a function of the iterator and one batch."""
    data, (sampler, collate) = sys.modules["torch"].utils.data, batching(iterator)
    if collate is None and not isinstance(sampler, data.BatchSampler):  # which would ask the dataset for whole batches
        return _ReadyMadeSizer()
    size = getattr(sampler, "batch_size", None)
    plain_samplers = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)
    if type(sampler) is data.BatchSampler and type(sampler.sampler) in plain_samplers:
        # These samplers fix the size of each batch, whatever the collate function makes of the samples.
        full_batches, rest = divmod(len(sampler.sampler), sampler.batch_size)
        if not rest or sampler.drop_last:
            return int(sampler.batch_size)
        return lambda iterator, batch: rest if batches_yielded(iterator) == full_batches + 1 else size
    if collate is data.default_collate:
        return lambda iterator, batch: leading_size(batch)
    if _keeps_samples(collate):
        return lambda iterator, batch: len(batch) if type(batch) is list else evident_size(batch, size)
    return lambda iterator, batch: evident_size(batch, size)
