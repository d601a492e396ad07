"""What decides a sampler's order: its generators, its epoch, and any state that it offers."""

from __future__ import annotations

import copy
from typing import Any, Collection, Iterator, NamedTuple

from ..._platform import generators
from ..._platform.generator_states import GENERATOR_TYPES, get_state, set_state
from . import own_states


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
                inner = getattr(part, "__dict__", {}).items()
                waiting += [
                    (f"{path}.{name}", each) for name, each in inner if "sampler" in name and hasattr(each, "__iter__")
                ]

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
                    part.load_state_dict(copy.deepcopy(saved["own"][path]))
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


def _apply_by_iterating(sampler: Any, state: Any) -> None:
    """For a sampler that takes up a state only in `__iter__`. If that gives nothing, the state was an epoch's end."""
    with generators.preserved():
        sampler.load_state_dict(copy.deepcopy(state))
        if any(True for _ in sampler):
            sampler.load_state_dict(copy.deepcopy(state))
