"""`overlap_epochs=True`: an epoch's seeds and shuffle follow from its number, so its first batches can be made early.

The next epoch's order is a guess. An early batch is used only if the epoch then asks for the same keys and seeds.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils import data

from .._platform import generators

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_FIXED = (data.SequentialSampler, range, list, tuple)


def seed_of_epoch(first_seed: int, number: int) -> int:
    return generators.derive_seed(first_seed, number)


def _inner(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is data.BatchSampler else sampler


def _copy_with(sampler: Any, **attributes: Any) -> Any:
    twin = copy.copy(sampler)
    if _inner(sampler) is not sampler:
        twin.sampler = copy.copy(sampler.sampler)
    vars(_inner(twin)).update(attributes)
    return twin


def seeded(sampler: Any, epoch_seed: int) -> Any | None:
    """A copy of one of torch's random samplers that draws from the seed alone. None for any other."""
    if type(_inner(sampler)) not in _RANDOM:
        return None
    generator = torch.Generator(torch.empty(()).device)
    return _copy_with(sampler, generator=generator.manual_seed(generators.derive_seed(epoch_seed, -1)))


def can_guess(sampler: Any) -> bool:
    return type(_inner(sampler)) in (*_RANDOM, *_FIXED, data.DistributedSampler)


def guess_next(sampler: Any, epoch_seed: int) -> Any | None:
    """A sampler with the next epoch's likely order. None if drawing from it might run the user's code."""
    inner = _inner(sampler)
    if type(inner) is data.DistributedSampler:
        return _copy_with(sampler, epoch=inner.epoch + 1)
    return sampler if type(inner) in _FIXED else seeded(sampler, epoch_seed)
