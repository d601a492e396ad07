"""What an epoch's sampler reveals about its size and order."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from .._core.budget import length_of


def is_unshuffled(sampler: Any) -> bool:
    for _ in range(4):  # through batch samplers and frameworks' wrappers
        if isinstance(sampler, (SequentialSampler, range)) or getattr(sampler, "shuffle", None) is False:
            return True
        sampler = getattr(sampler, "sampler", None)
    return False


def distributed_sampler_of(sampler: Any) -> Any:
    """torch's `DistributedSampler`, if it is this sampler or the one that this batches. Otherwise None."""
    for each in (sampler, getattr(sampler, "sampler", None)):
        # A subclass may skip its `__init__`.
        if isinstance(each, DistributedSampler) and hasattr(each, "rank") and hasattr(each, "num_replicas"):
            return each
    return None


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
