"""Collating as `default_collate` does, field by field, with quicker rules for the commonest types."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate

Column = Sequence[Any]  # one field of all the samples
TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


class ColumnCollate:
    """Walks through dicts, tuples and lists. A subclass adds the rules for what is in them."""

    def __init__(self) -> None:
        # Each rule returns None for a column that it can't handle.
        self.rules: dict[type, Callable[[Any], Any]] = {
            dict: self._dicts,
            tuple: self._sequences,
            list: self._sequences,
        }

    def collate(self, column: Column) -> Any:
        rule = self.rules.get(type(column[0]))
        field = None if rule is None else rule(column)
        return self._by_torch(column) if field is None else field

    def _by_torch(self, column: Any) -> Any:
        return default_collate(column)

    def _dicts(self, column: Column) -> Any:
        return {name: self.collate([sample[name] for sample in column]) for name in column[0]}

    def _sequences(self, column: Column) -> Any:
        return list(map(self.collate, zip(*column))) if len(set(map(len, column))) == 1 else None
