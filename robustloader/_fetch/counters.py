"""The numbers that a stream keeps in its own attributes, such as its epoch.

A new worker has them as they were at `iter()`. A stream that shuffles by its epoch and then takes its worker's share
would lose items, so the worker is given its predecessor's.
"""

from __future__ import annotations

import types
from collections import deque
from typing import Any, Dict, Iterator, Tuple

from .fingerprint import fingerprint

Counts = Dict[Tuple[Any, ...], Any]  # by the path to the attribute
_LIST = "[]"  # the start of a path that no attribute has
_DEEPEST = 5
_MOST_ITEMS = 64
_NUMBERS = (int, float)  # not flags, which usually say that something in the process has been set up
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_OF_THE_PROCESS = frozenset({"multiprocessing", "multiprocess", "threading", "queue", "socket", "io", "_io", "logging"})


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
    if len(path) > _DEEPEST or id(value) in seen or is_foreign:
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
