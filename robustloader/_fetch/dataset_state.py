"""What a dataset keeps on itself: its `state_dict` and its attributes."""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any, Iterator, NamedTuple

import numpy as np
import torch

_DEEPEST = 4
_MOST_ITEMS = 64  # iterating over a large container would trigger copy-on-write of its pages
_ABSENT = object()


def has_state(holder: Any) -> bool:
    return all(callable(getattr(type(holder), name, None)) for name in ("state_dict", "load_state_dict"))


def are_equal(one: Any, other: Any) -> bool:
    """Equal states can have different pickles."""
    try:
        return _are_equal(one, other)
    except Exception:  # the states hold the user's objects, which may do anything
        return False


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_equal(one[name], other[name]) for name in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)


class Attributes:
    """A shallow record of a dataset's attributes, and of those of the datasets inside it."""

    def __init__(self, dataset: Any) -> None:
        self._contents = [(holder, holder.copy()) for holder in _holders(dataset, 0, set())]

    def put_back(self) -> None:
        for holder, content in self._contents:
            if isinstance(holder, dict):
                holder.clear()
                holder.update(content)
            else:
                holder[:] = content

    def values(self) -> list[Any]:
        return [value for holder, _ in self._contents for value in _values(holder)]

    def changes(self) -> list[Assignment]:
        """The attributes that have been set since the record was made."""
        return [
            Assignment(holder, name, content.get(name, _ABSENT), value)
            for holder, content in self._contents
            if isinstance(holder, dict)
            for name, value in holder.items()
            if content.get(name, _ABSENT) is not value
        ]


class Assignment(NamedTuple):
    holder: dict[Any, Any]
    name: Any
    before: Any
    after: Any

    def undo(self) -> bool:
        """False, with nothing done, if the attribute has been set again since."""
        if self.holder.get(self.name, _ABSENT) is not self.after:
            return False
        if self.before is _ABSENT:
            del self.holder[self.name]
        else:
            self.holder[self.name] = self.before
        return True

    def redo(self) -> None:
        self.holder[self.name] = self.after


def _values(holder: Any) -> list[Any]:
    return list(holder.values() if isinstance(holder, dict) else holder)


def _holders(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The attribute dicts and small containers in which the dataset can keep state."""
    if depth > _DEEPEST or id(value) in seen:
        return
    seen.add(id(value))
    kind = type(value)
    holder = None
    if kind in (dict, list):
        holder = value if len(value) <= _MOST_ITEMS else None
    elif (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")) and not issubclass(kind, io.IOBase):
        with contextlib.suppress(AttributeError):
            holder = object.__getattribute__(value, "__dict__")  # bypasses the user's own hooks
    if type(holder) in (dict, list):
        yield holder
        for part in _values(holder):
            yield from _holders(part, depth + 1, seen)
