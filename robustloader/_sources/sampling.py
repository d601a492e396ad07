"""What can be told of an epoch from its sampler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Sequence

from torch.utils.data import BatchSampler, SequentialSampler

from .._core.budget import length_of
from .._core.keys import identify

_GOLDEN_RATIO = 0.6180339887


def is_unshuffled(sampler: Any) -> bool:
    for _ in range(4):  # through batch samplers and frameworks' wrappers
        if isinstance(sampler, (SequentialSampler, range)) or getattr(sampler, "shuffle", None) is False:
            return True
        sampler = getattr(sampler, "sampler", None)
    return False


def spread_keys(dataset: Any, example: Any, most: int) -> list[Any]:
    """Keys from all over the dataset, in the form of the sampler's `example`; none if that isn't an index.

    They may be validation data or another rank's, so they are only for trials.
    """
    keys = _all_keys(dataset, example)
    places = dict.fromkeys(_place(number, len(keys)) for number in range(4 * most)) if keys else {}
    return [[keys[place]] if type(example) is list else keys[place] for place in list(places)[:most]]


def keys_elsewhere(dataset: Any, example: Any, number: int, size: int) -> list[Any]:
    """Likewise a batch of neighbours, from another part of the dataset for each `number`."""
    keys = _all_keys(dataset, example)
    return [[key] if type(example) is list else key for key in keys[_place(number, len(keys)) :][:size]]


def _place(number: int, length: int) -> int:
    """Any few in a row are far apart."""
    return int((0.5 + number * _GOLDEN_RATIO) % 1 * length)


def _all_keys(dataset: Any, example: Any) -> Sequence[Any]:
    if isinstance(dataset, Mapping):
        return list(dataset)
    index = identify(example[0] if type(example) is list and example else example)  # a list: the dataset makes a batch
    length = length_of(dataset) or 0
    return range(length if type(index) is int and 0 <= index < length else 0)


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
