"""`repeated_order`: a shuffling sampler with `set_epoch` gave the same order twice."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

from .._faults.keys import identify
from .._fetch.tasks import Task
from .._observe.loader_state import EpochRecord
from .._platform.members import attributes_of, has_method
from .epochs import repeats

_KEYS_COMPARED = 64
_LEAST_KEYS = 10  # two shuffles of this many agree once in 3.6 million times
_MOST_WRAPPERS = 4


def _chain_of(sampler: Any) -> list[Any]:
    """The sampler, and those that it wraps."""
    chain = [sampler]
    while len(chain) <= _MOST_WRAPPERS:
        inner = [each for name, each in attributes_of(chain[-1]).items() if "sampler" in name]
        inner = [each for each in inner if has_method(each, "__iter__")]
        if not inner:
            break
        chain.append(inner[0])
    return chain


def _is_sorted(keys: list[Any]) -> bool:
    """Allowing for the keys with which a distributed sampler pads the end."""
    with contextlib.suppress(TypeError):
        return sum(later < earlier for earlier, later in zip(keys, keys[1:])) in (0, 1, len(keys) - 1)
    return False


class RepeatedOrder:
    name = "repeated_order"

    def __init__(self, sampler: Any, record: EpochRecord, earlier: Sequence[EpochRecord]) -> None:
        self._record, self._earlier = record, earlier
        self._keys: list[Any] = []
        self._sampler = next((each for each in reversed(_chain_of(sampler)) if has_method(each, "set_epoch")), None)
        attributes = attributes_of(self._sampler)
        switches = [each for name, each in attributes.items() if "shuffle" in name and type(each) is bool]
        self._says_it_shuffles = any(switches)
        self._is_watched = self._sampler is not None and (self._says_it_shuffles or not switches)
        # Which of its numbers is the epoch isn't known.
        self._numbers = {name: each for name, each in attributes.items() if type(each) is int}

    def observe(self, task: Task) -> bool:
        if self._is_watched:
            self._keys += map(identify, task.keys[: _KEYS_COMPARED - len(self._keys)])
        return not self._is_watched or len(self._keys) >= _KEYS_COMPARED

    def conclude(self) -> str | None:
        keys = self._keys
        if len(set(keys)) < _LEAST_KEYS or _is_sorted(keys):
            return None
        self._record.facts[self.name] = keys, self._numbers

        def is_same(facts: Any) -> bool:
            # One that doesn't say that it shuffles, and was told of the new epoch, has a fixed order by design.
            return bool(facts[0] == keys and (self._says_it_shuffles or facts[1] == self._numbers))

        if not repeats(self.name, self._earlier, is_same):
            return None
        return (
            f"the {type(self._sampler).__name__} gave the same order as in the epoch before, so the data is not being "
            "reshuffled. Call sampler.set_epoch(epoch), with a new number, before each epoch. If the order is meant to "
            "be fixed, as for validation, give the sampler shuffle=False."
        )
