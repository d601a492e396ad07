"""`overlap_epochs=True`: an epoch's seeds and shuffle follow from its number, so its first batches can be made early.

The next epoch's order is a guess. An early batch is used only if the epoch then asks for the same keys and seeds.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._fetch.dataset_state import has_state
from .._platform import generators
from .._platform.members import members
from .._text import one_line

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_FIXED = (data.SequentialSampler, range, list, tuple)
_SHARED = ("SynchronizedBase", "_CData", "SharedMemory", "BaseProxy", "SemLock")  # Value, RawValue, a manager's, Event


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


def _new_generator() -> torch.Generator:
    return torch.Generator(torch.empty(()).device)


def seeded(sampler: Any, epoch_seed: int) -> Any | None:
    """A copy that draws from the seed, if it is one of torch's random samplers and has no generator. Otherwise None."""
    if type(inner := _inner(sampler)) not in _RANDOM or inner.generator is not None:
        return None
    return _copy_with(sampler, generator=_new_generator().manual_seed(generators.derive_seed(epoch_seed, -1)))


def obstacle(sampler: Any, dataset: Any) -> str | None:
    """Why the next epoch can't be begun early, if it can't."""
    if type(_inner(sampler)) not in (*_RANDOM, *_FIXED, data.DistributedSampler):
        return f"the next order of a {type(_inner(sampler)).__name__} can't be foreseen"
    if has_state(dataset):
        return "the dataset's state_dict would show them"
    shared = next((member for member in members({"dataset": dataset}) if _is_shared(member.value)), None)
    return f"{one_line(shared.path)} is shared with the workers, and may change between epochs" if shared else None


def _is_shared(value: Any) -> bool:
    if type(value) is np.ndarray:
        value = value.base
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return bool(value.layout is torch.strided and value.is_shared())
    return any(kind.__name__ in _SHARED for kind in type(value).__mro__)


def guess_next(sampler: Any, epoch_seed: int) -> Any:
    """A sampler with the next epoch's likely order. Call it once this epoch's keys are all drawn."""
    inner = _inner(sampler)
    if type(inner) is data.DistributedSampler:
        return _copy_with(sampler, epoch=inner.epoch + 1)
    if type(inner) in _FIXED:
        return sampler
    if inner.generator is None:
        return seeded(sampler, epoch_seed)
    return _copy_with(sampler, generator=_new_generator().set_state(inner.generator.get_state()))
