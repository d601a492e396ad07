"""A shallow record of a dataset's attributes, and of those of the datasets inside it."""

from __future__ import annotations

import contextlib
import io
from typing import Any, Iterator, NamedTuple

_DEEPEST = 4
_MOST_ITEMS = 64  # iterating over a large container would trigger copy-on-write of its pages
_ABSENT = object()


class Attributes:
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
