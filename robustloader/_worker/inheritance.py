"""What a worker's dataset had at the start, as against what the worker has opened since."""

from __future__ import annotations

import contextlib
import gc
import io
import os
from typing import Any, Iterator

from .._text import one_line

_DEEPEST = 4
_MOST_ITEMS = 64  # looking through a large container would copy its pages


class Inheritance:
    def __init__(self, dataset: Any, forked: bool) -> None:
        self._contents = [(holder, holder.copy()) for holder in _holders(dataset, 0, set())]
        self._shared_files = list(self._open_files()) if forked else []

    def _open_files(self) -> Iterator[str]:
        for holder, _ in self._contents:
            for value in _values(holder):
                with contextlib.suppress(Exception):
                    if issubclass(type(value), io.IOBase) and value.readable() and os.path.isfile(value.name):
                        yield one_line(str(value.name))

    def hint(self) -> str:
        """What else than the sample may have made it fail."""
        if not self._shared_files:
            return ""
        return (
            f"The dataset holds {self._shared_files[0]} open from before the fork, so its workers share one "
            "offset in it and good data can look corrupt. Open the file in each worker, on first use."
        )

    def let_go_of_the_rest(self) -> None:
        """Close what was opened here, such as an LMDB reader, and nothing that is the trainer's."""
        for holder, content in self._contents:
            if isinstance(holder, dict):
                holder.clear()
                holder.update(content)
            else:
                holder[:] = content
        gc.collect()


def _values(holder: Any) -> list[Any]:
    return list(holder.values() if isinstance(holder, dict) else holder)


def _holders(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The attribute dicts and small containers through which the dataset can keep something."""
    if depth > _DEEPEST or id(value) in seen:
        return
    seen.add(id(value))
    kind = type(value)
    if kind in (dict, list):
        holder = value if len(value) <= _MOST_ITEMS else None
    elif depth == 0 or (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")):
        holder = getattr(value, "__dict__", None) if not issubclass(kind, io.IOBase) else None
    else:
        holder = None
    if type(holder) in (dict, list):
        yield holder
        for part in _values(holder):
            yield from _holders(part, depth + 1, seen)
