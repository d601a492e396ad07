"""Sharing out the rest of an epoch among another number of ranks, under torch's `DistributedSampler`.

That sampler deals one order to the ranks in turn. So when every rank has had the same number of batches, they have
had the start of that order between them, and any one rank's state tells how much of it.
"""

from __future__ import annotations

import copy
import itertools
from typing import Any, Iterable, NamedTuple

from torch.utils.data import BatchSampler

from .._fetch.sampling import distributed_sampler_of


class Share(NamedTuple):
    """One rank's part of the order."""

    rank: int
    ranks: int
    batch_size: int | None
    drops_last_batch: bool
    drops_last_samples: bool
    skipped: int = 0  # the samples that all ranks together had had when the rest was shared out

    def _samples_in(self, total: int) -> int:
        rest = max(0, total - self.skipped)
        return rest // self.ranks if self.drops_last_samples else -(-rest // self.ranks)

    def batches_in(self, total: int) -> int:
        samples, size = self._samples_in(total), self.batch_size or 1
        return samples // size if self.drops_last_batch else -(-samples // size)

    def keys_in(self, order: list[Any]) -> Iterable[Any]:
        """What the loader's sampler would give. As in torch, the order is padded with its own start."""
        places = itertools.islice(itertools.count(self.skipped + self.rank, self.ranks), self._samples_in(len(order)))
        keys = [order[place % len(order)] for place in places]
        return keys if self.batch_size is None else BatchSampler(keys, self.batch_size, self.drops_last_batch)

    def skipped_after(self, batches: int) -> int:
        return self.skipped + batches * (self.batch_size or 1) * self.ranks


def share_of(index_sampler: Any) -> Share | None:
    """None unless the sampler is a `DistributedSampler`, or makes plain batches of one."""
    sampler = distributed_sampler_of(index_sampler)
    is_batched = sampler is not index_sampler
    if sampler is None or (is_batched and not isinstance(index_sampler, BatchSampler)):
        return None
    size = getattr(index_sampler, "batch_size", None) if is_batched else None
    drops_batch, drops_samples = (bool(getattr(each, "drop_last", False)) for each in (index_sampler, sampler))
    return Share(int(sampler.rank), int(sampler.num_replicas), size, is_batched and drops_batch, drops_samples)


def whole_order(index_sampler: Any) -> list[Any]:
    """The order of all ranks together, which is what the sampler gives to a job of one rank."""
    alone = copy.copy(distributed_sampler_of(index_sampler))
    alone.rank, alone.num_replicas = 0, 1
    alone.num_samples = alone.total_size = len(alone.dataset)
    return list(alone)
