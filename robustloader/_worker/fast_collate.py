"""`default_collate` and packing in one pass, for the loaders that have no `collate_fn` of their own.

No user code sees such a batch in the worker, so a small field never has to become a tensor there: its bytes go
straight into the pickle. Any unusual field goes to torch's `default_collate`.
"""

from __future__ import annotations

import array
import ctypes
import functools
import pickle
from typing import Any, Callable

import numpy as np
import torch

from .._sources.columns import TORCH_DTYPES, Column, ColumnCollate
from .._transport import encoding
from .._transport.arena import SMALLEST_BLOCK
from .._transport.layout import NAMES, small_tensor
from .stacking import Stacker, can_stack

_ARRAY_DTYPES = {dtype: NAMES[twin] for dtype, twin in TORCH_DTYPES.items()}
_SCALARS = (np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64)


class _Small(tuple):  # type: ignore[type-arg]
    """A small tensor's bytes, dtype and shape. It is unpickled as a tensor."""

    def __reduce__(self) -> tuple[Any, ...]:
        return small_tensor, self[:]


@functools.lru_cache(maxsize=256)
def _scratch(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    return tensor, (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())


class FastCollate(ColumnCollate):
    def __init__(self, stacker: Stacker, pack: Callable[[Any], encoding.Packed]) -> None:
        super().__init__()
        self._pack = pack
        self._stacker = stacker
        self._is_all_small = True
        self.rules.update(
            {
                torch.Tensor: self._tensors,
                np.ndarray: self._arrays,
                np.memmap: self._arrays,
                int: functools.partial(_numbers, int, "q", NAMES[torch.int64]),
                float: functools.partial(_numbers, float, "d", NAMES[torch.float64]),
                str: _texts,
                **dict.fromkeys(_SCALARS, _scalars),
            }
        )

    def pack(self, samples: list[Any]) -> encoding.Packed:
        self._is_all_small = True
        batch = self.collate(samples)
        return encoding.Packed(pickle.dumps(batch, encoding.PROTOCOL), []) if self._is_all_small else self._pack(batch)

    def _by_torch(self, column: Any) -> Any:
        self._is_all_small = False
        return super()._by_torch(column)

    def _tensors(self, column: Any) -> Any:
        first = column[0]
        if not can_stack(column):
            return None
        if not 0 < len(column) * first.numel() * first.element_size() < SMALLEST_BLOCK:
            self._is_all_small = False
            return self._stacker.stack_tensors(column)
        shape, dtype = (len(column), *first.shape), first.dtype
        tensor, content = _scratch(shape, dtype)
        torch.stack(column, out=tensor)
        return _Small((content.raw, NAMES[dtype], shape))

    def _arrays(self, column: Column) -> Any:
        first = column[0]
        if not 0 < len(column) * first.nbytes < SMALLEST_BLOCK:
            self._is_all_small = False
            return self._stacker.stack_arrays(column)
        name = _ARRAY_DTYPES.get(first.dtype)
        if name is None or set(map(type, column)) != {np.ndarray}:
            return None
        stacked = np.array(column)
        return _Small((stacked.tobytes(), name, stacked.shape)) if stacked.dtype == first.dtype else None


def _numbers(kind: type, code: str, name: str, column: Column) -> Any:
    if set(map(type, column)) != {kind}:
        return None
    return _Small((array.array(code, column).tobytes(), name, (len(column),)))


def _scalars(column: Column) -> Any:
    if len(set(map(type, column))) != 1:
        return None
    return _Small((np.array(column).tobytes(), _ARRAY_DTYPES[column[0].dtype], (len(column),)))


def _texts(column: Column) -> Any:
    return column if set(map(type, column)) == {str} else None
