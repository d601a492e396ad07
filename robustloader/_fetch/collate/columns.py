"""Collating as `default_collate` does, field by field, with quicker rules for the commonest types."""

from __future__ import annotations

import array
import operator
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ..._faults import causes
from ..._platform import torch_internals
from ..._platform.system import handlers_code
from ..assembly import Packaging

Column = Sequence[Any]  # one field of all the samples
TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_LARGEST_ARRAY = 4096  # bytes; a larger one gains too little to pay for being copied twice
_form_of = operator.attrgetter("shape", "strides", "dtype")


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


class InlinePackaging(Packaging):
    """A quicker `default_collate` for `num_workers=0`: torch converts numbers and small arrays one at a time."""

    def __init__(self) -> None:
        self._columns = ColumnCollate()
        self._columns.rules.update({int: _ints, np.ndarray: _arrays, torch.Tensor: _tensors})
        has_stock_rules = torch_internals.has_stock_collate_rules(self._columns.rules)
        self._torchs_rules = dict(torch_internals.collate_rules) if has_stock_rules else None

    def collate_and_pack(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        is_default = collate_fn is default_collate and torch_internals.collate_rules == self._torchs_rules
        if is_default and type(samples) is list:
            try:
                return self._columns.collate(samples)
            except Exception as error:  # the user should see the error that torch's own code gives
                if causes.passed_through(error, handlers_code()):
                    raise
        return collate_fn(samples)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Like torch's own result, it is on the default device and can be resized."""
    if torch_internals.makes_tensors_on_the_cpu():
        return tensor.clone()
    return torch.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _tensors(column: Any) -> torch.Tensor | None:
    is_usual = column[0].layout is torch.strided and not column[0].is_nested and get_worker_info() is None
    return torch.stack(column) if is_usual else None


def _ints(column: Column) -> torch.Tensor | None:
    if set(map(type, column)) != {int}:
        return None
    return _copy_of(torch.frombuffer(array.array("q", column), dtype=torch.int64))


def _arrays(column: Column) -> torch.Tensor | None:
    first = column[0]
    # Copying would turn a true that is stored as 255, as Pillow's is, into 1.
    is_simple = 0 < first.nbytes <= _LARGEST_ARRAY and first.dtype in TORCH_DTYPES and first.dtype.kind != "b"
    if not is_simple or set(map(type, column)) != {np.ndarray}:
        return None
    in_c_order = _form_of(np.empty(first.shape, first.dtype))
    is_alike = list(map(_form_of, column)).count(in_c_order) == len(column)
    return _copy_of(torch.from_numpy(np.array(column))) if is_alike else None
