"""What decides a sampler's order: its generators, its epoch, and any state that it offers."""

from __future__ import annotations

import pickle
import zlib
from typing import Any, Collection, Iterator, NamedTuple

import torch
from torch.utils.data import Sampler

from .._platform import generators
from .._platform.generator_states import GENERATOR_TYPES, KINDS, RngState, generator_for, get_state, kind_of, set_state
from . import own_states
from .plain import rng_from

_MOST_SAMPLERS = 256
GLOBAL_NAMES = ("random", "numpy", "torch")  # in the order of `generators.GLOBALS`


class Sampling(NamedTuple):
    """A loader's sampler, or batch sampler if it has one, and its `generator`."""

    sampler: Any
    generator: Any

    @staticmethod
    def of(loader: Any) -> Sampling:
        return Sampling(loader._index_sampler, loader.generator)

    def _parts(self) -> Iterator[tuple[str, Any]]:
        """The sampler, and those inside it."""
        waiting, seen = [("sampler", self.sampler)], set()
        while waiting:
            path, part = waiting.pop()
            if id(part) not in seen:
                seen.add(id(part))
                yield path, part
                for name, value in getattr(part, "__dict__", {}).items():
                    waiting += _samplers_in(f"{path}.{name}", value, is_named="sampler" in name)

    def _stateful_parts(self) -> dict[str, Any]:
        return {
            path: part
            for path, part in self._parts()
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        }

    def generators(self) -> dict[str, Any]:
        found = {"generator": self.generator}
        for path, part in self._parts():
            found.update({f"{path}.{name}": each for name, each in getattr(part, "__dict__", {}).items()})
        return {path: each for path, each in found.items() if isinstance(each, GENERATOR_TYPES)}

    def generator_states(self) -> dict[str, Any]:
        return {path: get_state(each) for path, each in self.generators().items()}

    def set_generator_states(self, states: dict[str, Any], but: Collection[str] = ()) -> None:
        for path, part in self._parts():  # it may make a generator on first use
            for name in (each.rpartition(".")[2] for each in states if each.rpartition(".")[0] == path):
                if f"{path}.{name}" not in but and getattr(part, name, None) is None:
                    vars(part)[name] = generator_for(states[f"{path}.{name}"])
        for path, each in self.generators().items():
            if path in states and path not in but:
                set_state(each, states[path])

    def save(self) -> dict[str, Any]:
        stateful = self._stateful_parts()
        return {
            "generators": self.generator_states(),
            "epochs": {path: part.epoch for path, part in self._parts() if type(getattr(part, "epoch", None)) is int},
            "own": {path: own_states.state_of(part) for path, part in stateful.items()},
            "attributes": {path: own_states.plain_attributes(part) for path, part in stateful.items()},
        }

    def put_back(self, saved: dict[str, Any], but: Collection[str] = ()) -> None:
        """Make it as it was saved, apart from the generators in `but`. Its next iterator starts a whole epoch."""
        for path, part in self._stateful_parts().items():
            if path in saved["own"] and not own_states.put_back(part, saved["own"][path], saved["attributes"][path]):
                _apply_by_iterating(part, saved["own"][path])
        self._set_epochs_and_generators(saved, but)

    def load(self, saved: dict[str, Any]) -> None:
        """As torchdata would: a sampler that keeps its position goes on from there."""
        with generators.preserved():
            for path, part in self._stateful_parts().items():
                if path in saved["own"]:
                    own_states.load(part, saved["own"][path])
        self._set_epochs_and_generators(saved, ())

    def catch_up(self, saved: dict[str, Any], but: Collection[str]) -> None:
        """Like `put_back`, for one that is being iterated and is at the saved position."""
        for path, part in self._stateful_parts().items():
            if path in saved["own"]:
                own_states.put_back(part, saved["own"][path], saved["attributes"][path])
        self.set_generator_states(saved["generators"], but)

    def _set_epochs_and_generators(self, saved: dict[str, Any], but: Collection[str]) -> None:
        for path, part in self._parts():
            if path in saved["epochs"] and "epoch" in getattr(part, "__dict__", ()):
                part.epoch = saved["epochs"][path]
        self.set_generator_states(saved["generators"], but)


def _samplers_in(path: str, value: Any, is_named: bool) -> list[tuple[str, Any]]:
    """The attribute if it is a sampler, or the samplers in a short list or dict."""
    places = [(path, value)]
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        places = [(f"{path}[{key!r}]", item) for key, item in items] if len(value) <= _MOST_SAMPLERS else []
    return [each for each in places if isinstance(each[1], Sampler) or (is_named and hasattr(each[1], "__iter__"))]


def _apply_by_iterating(sampler: Any, state: Any) -> None:
    """For a sampler that takes up a state only in `__iter__`. If that gives nothing, the state was an epoch's end."""
    with generators.preserved():
        own_states.load(sampler, state)
        if any(True for _ in sampler):
            own_states.load(sampler, state)


# The generators that decide later epochs' order and seeds: the global ones, the loader's and the sampler's.
#
# A script that seeds itself at launch has them where they were before its first epoch, and would go through the same
# epochs again. Another rank's state has the right values for this rank only if the two were seeded alike.


def _by_name(sampling: Sampling) -> dict[str, Any]:
    found = {**dict(zip(GLOBAL_NAMES, (each for _, each in generators.GLOBALS))), **sampling.generators()}
    return {name: each for name, each in found.items() if kind_of(each)}


def _checksum(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(KINDS[str(kind_of(generator))].make_reader(generator)(), 4))


def seed_marks(sampling: Sampling) -> dict[str, str]:
    """What tells how each was seeded, if taken before the loader has drawn. Only torch's remember their seed."""
    return {
        name: str(each.initial_seed() if isinstance(each, torch.Generator) else _checksum(each))
        for name, each in _by_name(sampling).items()
    }


def moved_since(before: RngState) -> set[str]:
    return {name for name, old, new in zip(GLOBAL_NAMES, before, generators.capture()) if old != new}


def restore_globals(plain: dict[str, Any], names: Collection[str]) -> None:
    generators.restore_globals(rng_from(plain), [at for at, name in enumerate(GLOBAL_NAMES) if name in names])


def move_on(sampling: Sampling, names: Collection[str], *progress: int) -> None:
    """For those whose saved state is not this rank's: take them away from the numbers that they have given before."""
    chosen = {id(each): each for name, each in _by_name(sampling).items() if name in names}
    for each in chosen.values():
        KINDS[str(kind_of(each))].reseed(each, generators.derive_seed(_checksum(each), *progress))
