"""Choosing keys from all over a dataset, to try them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Sequence

from ..._faults.budget import length_of
from ..._faults.keys import identify

_GOLDEN_RATIO = 0.6180339887


def spread_keys(dataset: Any, example: Any, most: int) -> list[Any]:
    """Keys from all over the dataset, in the form of the sampler's `example`; none if that isn't an index.

    They may be validation data or another rank's, so they are only for trials.
    """
    keys = _all_keys(dataset, example)
    places = dict.fromkeys(_place(number, len(keys)) for number in range(4 * most)) if keys else {}
    return [[keys[place]] if type(example) is list else keys[place] for place in list(places)[:most]]


def keys_elsewhere(dataset: Any, example: Any, number: int, size: int) -> list[Any]:
    """A trial batch of neighbouring keys, from a different part of the dataset for each `number`."""
    keys = _all_keys(dataset, example)
    return [[key] if type(example) is list else key for key in keys[_place(number, len(keys)) :][:size]]


def _place(number: int, length: int) -> int:
    """An index for each number, such that consecutive numbers land far apart."""
    return int((0.5 + number * _GOLDEN_RATIO) % 1 * length)


def _all_keys(dataset: Any, example: Any) -> Sequence[Any]:
    if isinstance(dataset, Mapping):
        return list(dataset)
    index = identify(example[0] if type(example) is list and example else example)  # a list: the dataset makes a batch
    length = length_of(dataset) or 0
    return range(length if type(index) is int and 0 <= index < length else 0)
