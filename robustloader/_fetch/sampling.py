"""What an epoch's sampler reveals about its size and order."""

from __future__ import annotations

from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from .._faults.budget import length_of


def distributed_sampler_of(sampler: Any) -> Any:
    """torch's `DistributedSampler`, if it is this sampler or the one that this batches. Otherwise None."""
    for each in (sampler, getattr(sampler, "sampler", None)):
        # A subclass may skip its `__init__`.
        if isinstance(each, DistributedSampler) and hasattr(each, "rank") and hasattr(each, "num_replicas"):
            return each
    return None


def batches_fixed_at_the_start(sampler: Any, may_repeat_keys: bool) -> int:
    """How many batches can be drawn early, once the first has been, with no effect that anyone could see.

    The last is left out, since a sampler may draw from its generator as it ends.
    """
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    if type(inner) is RandomSampler:
        is_one_permutation = not inner.replacement and inner.num_samples <= len(inner.data_source)
        is_fixed = is_one_permutation or (may_repeat_keys and inner.generator is None)
    elif type(inner) is WeightedRandomSampler:
        is_fixed = may_repeat_keys or not inner.replacement
    else:
        is_fixed = type(inner) in (SequentialSampler, DistributedSampler, range)
    return (length_of(sampler) or 1) - 1 if is_fixed else 0


class EpochSize:
    """The number of samples in an epoch, if it can be known."""

    def __init__(self, source: Any, batched: bool) -> None:
        self._source = source  # the sampler, or a stream's dataset
        self._batched = batched
        self.batches_drawn = self.keys_drawn = 0

    def __call__(self) -> int | None:
        if self._batched and type(self._source) is BatchSampler:
            return length_of(self._source.sampler)
        length = length_of(self._source)
        return length * self.keys_drawn // max(self.batches_drawn, 1) if length and self._batched else length
