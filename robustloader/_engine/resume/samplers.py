"""What decides a sampler's order: its generators, its epoch, and any state that it offers."""

from __future__ import annotations

import copy
from typing import Any, Iterator

from ..._platform.generator_states import GENERATOR_TYPES, get_state, set_state


def _parts(loader: Any) -> Iterator[tuple[str, Any]]:
    """The sampler, and those inside it."""
    waiting, seen = [("sampler", loader._index_sampler)], set()
    while waiting:
        path, part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield path, part
            inner = getattr(part, "__dict__", {}).items()
            waiting += [
                (f"{path}.{name}", each) for name, each in inner if "sampler" in name and hasattr(each, "__iter__")
            ]


def _generators(loader: Any) -> dict[str, Any]:
    found = {"generator": loader.generator}
    for path, part in _parts(loader):
        found.update({f"{path}.{name}": each for name, each in getattr(part, "__dict__", {}).items()})
    return {path: each for path, each in found.items() if isinstance(each, GENERATOR_TYPES)}


def generator_states(loader: Any) -> dict[str, Any]:
    return {path: get_state(each) for path, each in _generators(loader).items()}


def set_generator_states(loader: Any, states: dict[str, Any]) -> None:
    for path, each in _generators(loader).items():
        if path in states:
            set_state(each, states[path])


def sampler_state(loader: Any) -> dict[str, Any]:
    parts = dict(_parts(loader))
    return {
        "generators": generator_states(loader),
        "epochs": {path: part.epoch for path, part in parts.items() if type(getattr(part, "epoch", None)) is int},
        "own": {path: copy.deepcopy(part.state_dict()) for path, part in parts.items() if _has_state(part)},
    }


def set_sampler_state(loader: Any, state: dict[str, Any]) -> None:
    for path, part in _parts(loader):
        if path in state["own"] and _has_state(part):
            part.load_state_dict(copy.deepcopy(state["own"][path]))
        if path in state["epochs"] and "epoch" in getattr(part, "__dict__", ()):
            part.epoch = state["epochs"][path]
    set_generator_states(loader, state["generators"])


def _has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
