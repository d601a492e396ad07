"""Pickles that hold only a number in place of some objects, their parts, which travel another way.

pickle's `persistent_id` does the same, but calls Python code for every object in the pickle.
"""

from __future__ import annotations

import pickle
from typing import Any


def _part(index: int) -> Any:
    """Stands in the pickle for a part. The unpickler looks up its own function instead."""
    raise pickle.UnpicklingError("this pickle needs the objects that were set apart from it")


def set_apart(parts: list[Any], part: Any) -> tuple[Any, ...]:
    """Add to `parts`, and return what a reducer must."""
    parts.append(part)
    return _part, (len(parts) - 1,)


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_part" and module == __name__:
            return self.parts.__getitem__
        return super().find_class(module, name)


def load_with_parts(file: Any, parts: list[Any]) -> Any:
    unpickler = _Unpickler(file)
    unpickler.parts = parts
    return unpickler.load()
