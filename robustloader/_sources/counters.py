"""The counters that a stream keeps in its own attributes, such as its epoch or position.

Every extra iterator that a recovery opens advances them, and a new worker has them as they were at
`iter()`. A stream that shuffles by its epoch and then takes its worker's share would lose items.
"""

from __future__ import annotations

import types
from typing import Any, Dict, Iterator, Tuple

Counts = Dict[Tuple[Any, ...], Any]  # by the path to the attribute

_DEEPEST = 5
_MOST_ITEMS = 64
_NUMBERS = (int, float, bool)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def read_counts(dataset: Any) -> Counts:
    return {path: holder[path[-1]] for path, holder in _counters(dataset, (), True, set())}


def write_counts(dataset: Any, counts: Counts) -> None:
    for path, holder in _counters(dataset, (), True, set()):
        if path in counts:
            holder[path[-1]] = counts[path]


def epochs_among(counts: Counts) -> Counts:
    """Only the epoch counters, which are safe to give to another process. A buffer's size, say, is not."""
    return {path: count for path, count in counts.items() if _is_epoch(path[-1])}


def _is_epoch(name: object) -> bool:
    return "epoch" in str(name).lower()


def _counters(value: Any, path: tuple[Any, ...], own: bool, seen: set[int]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every number of a dataset, but only the epoch counters of other objects, such as pipeline stages or queues."""
    kind = type(value)
    if len(path) > _DEEPEST or id(value) in seen or issubclass(kind, _CODE):
        return
    seen.add(id(value))
    if kind in (list, tuple):
        for index, part in enumerate(value if len(value) <= _MOST_ITEMS else ()):
            yield from _counters(part, (*path, index), own, seen)
        return
    if kind is dict:
        holder = value if len(value) <= _MOST_ITEMS else {}
    else:
        holder = vars(value) if kind.__dictoffset__ else {}
        own = own and hasattr(kind, "__iter__") and not hasattr(kind, "read")
    for name, part in list(holder.items()):
        if not isinstance(name, (str, int)):
            continue
        if type(part) not in _NUMBERS:
            yield from _counters(part, (*path, name), own, seen)
        elif own or _is_epoch(name):
            yield (*path, name), holder
