"""What a dataset keeps on itself: its `state_dict`, its attributes and its counters."""

from __future__ import annotations

import contextlib
import io
import pickle
import types
from collections import deque
from typing import Any, Dict, Iterator, NamedTuple, Tuple

import numpy as np
import torch

from .fingerprint import fingerprint

_DEEPEST = 4
_MOST_ITEMS = 64  # iterating over a large container would trigger copy-on-write of its pages
_ABSENT = object()
Counts = Dict[Tuple[Any, ...], Any]  # by the path to the attribute
_LIST = "[]"  # the start of a path that no attribute has
_DEEPEST_COUNTER = 5
_NUMBERS = (int, float)  # not flags, which usually say that something in the process has been set up
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_OF_THE_PROCESS = frozenset({"multiprocessing", "multiprocess", "threading", "queue", "socket", "io", "_io", "logging"})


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

    def changes(self) -> list[Change]:
        """The attributes that have been set since the record was made."""
        return [
            Change(holder, name, content.get(name, _ABSENT), value)
            for holder, content in self._contents
            if isinstance(holder, dict)
            for name, value in holder.items()
            if content.get(name, _ABSENT) is not value
        ]


class Change(NamedTuple):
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


# The numbers that a stream keeps in its own attributes, such as its epoch.
#
# A new worker has them as they were at `iter()`. A stream that shuffles by its epoch and then takes its worker's share
# would lose items, so the worker is given its predecessor's.


def read_counts(dataset: Any) -> Counts:
    return {path: holder[path[-1]] for path, holder in _counters(dataset, (), set())}


def read_lists(dataset: Any) -> Counts:
    """The length and a digest of each list that is an attribute, as one number. A cache of None is left out."""
    lists = [(name, value) for name, value in getattr(dataset, "__dict__", {}).items() if type(value) in (list, deque)]
    return {
        (_LIST, name): len(value) << 32 | (fingerprint(value) if type(value) is list else 0)
        for name, value in lists
        if not value or value[0] is not None
    }


def write_counts(dataset: Any, counts: Counts) -> None:
    for path, holder in _counters(dataset, (), set(), wanted=counts):
        if path in counts:
            holder[path[-1]] = counts[path]


def _counters(
    value: Any, path: tuple[Any, ...], seen: set[int], wanted: Counts | None = None
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each number's path and the dict that holds it. A `wanted` one may so far be only a default of its class."""
    kind = type(value)
    is_foreign = issubclass(kind, _CODE) or str(kind.__module__).partition(".")[0] in _OF_THE_PROCESS
    if len(path) > _DEEPEST_COUNTER or id(value) in seen or is_foreign:
        return
    seen.add(id(value))
    if kind in (list, tuple):
        for index, part in enumerate(value if len(value) <= _MOST_ITEMS else ()):
            yield from _counters(part, (*path, index), seen, wanted)
        return
    if kind is dict:
        holder = value if len(value) <= _MOST_ITEMS else {}
    else:
        holder = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        for each in wanted or ():
            if each[:-1] == path and each[-1] not in holder and type(getattr(kind, str(each[-1]), None)) in _NUMBERS:
                yield each, holder
    for name, part in list(holder.items()):
        if type(part) in _NUMBERS and isinstance(name, (str, int)):
            yield (*path, name), holder
        elif isinstance(name, (str, int)):
            yield from _counters(part, (*path, name), seen, wanted)
