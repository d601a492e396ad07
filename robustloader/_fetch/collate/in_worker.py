"""Collating straight into the arena.

`default_collate`'s rules for tensors and arrays are replaced, in the worker only, so a user's
`collate_fn` that calls it gains as well. Anything unusual goes to torch's own rule.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import pickle
from time import perf_counter
from typing import Any, Callable

import numpy as np
import torch
from torch.utils.data import default_collate

from ..._platform import torch_internals
from ..._transport import encoding
from ..._transport.arena import SMALLEST_BLOCK, Arena
from ..._transport.layout import NAMES, small_tensor
from ..._tuning.stopwatch import Stopwatch
from ..assembly import Packaging
from .columns import TORCH_DTYPES, Column, ColumnCollate
from .stacking import Stacker, can_stack
from .steering import Steering

_Rule = Callable[..., Any]
_ARRAY_DTYPES = {dtype: NAMES[twin] for dtype, twin in TORCH_DTYPES.items()}
_SCALARS = (np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64)


class ArenaPackaging(Packaging):
    def __init__(self, arena: Arena, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._stacker = Stacker(arena)
        self.steering = Steering(self._stacker)
        shortcut = FastCollate(self._stacker, self._pack_collated)
        self._fast_collate = shortcut if torch_internals.has_stock_collate_rules(shortcut.rules) else None
        self._stack_tensors: _Rule | None = None
        torch_internals.replace_collate_rules(
            {torch.Tensor: self._tensor_rule, np.ndarray: self._array_rule, int: _int_rule}
        )
        self._rules = dict(torch_internals.collate_rules)

    def collate_and_pack(self, collate_fn: Callable[[Any], Any], samples: Any) -> encoding.Packed:
        is_default = (
            collate_fn is default_collate and type(samples) is list and torch_internals.collate_rules == self._rules
        )
        with self._stacker:
            if is_default and self._fast_collate is not None:
                try:
                    return self._fast_collate.pack(samples)
                except Exception:
                    pass  # the user should see the error that torch's own code gives
            with self.steering(samples):
                batch = collate_fn(samples)
        return self._pack_collated(batch)

    def _pack_collated(self, batch: Any) -> encoding.Packed:
        began = perf_counter()
        packed = encoding.pack(batch)
        seconds = perf_counter() - began
        self._stopwatch.packing += seconds
        self._stopwatch.collating -= seconds  # the caller counts all of its time
        return packed

    def pack(self, batch: Any) -> encoding.Packed:
        return encoding.pack(batch)

    def check(self, content: Any) -> None:
        encoding.unpack(encoding.pack(content))

    def _tensor_rule(self, torchs_rule: _Rule) -> _Rule:
        def stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
            if not can_stack(batch):
                return torchs_rule(batch, collate_fn_map=collate_fn_map)
            return self._stacker.stack_tensors(batch)

        self._stack_tensors = stack_tensors
        return stack_tensors

    def _array_rule(self, torchs_rule: _Rule) -> _Rule:
        def stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
            is_ours = (collate_fn_map or {}).get(torch.Tensor, False) is self._stack_tensors  # and not the user's own
            stacked = self._stacker.stack_arrays(batch) if is_ours else None
            return torchs_rule(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

        return stack_arrays


def _int_rule(torchs_rule: _Rule) -> _Rule:
    def stack_ints(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if set(map(type, batch)) == {int}:
            with contextlib.suppress(OverflowError):
                return torch.from_numpy(np.array(batch, np.int64))  # four times faster than torch.tensor
        return torchs_rule(batch, collate_fn_map=collate_fn_map)

    return stack_ints


# `default_collate` and packing in one pass, for the loaders that have no `collate_fn` of their own.
#
# No user code sees such a batch in the worker, so a small field never has to become a tensor there: its bytes go
# straight into the pickle. Any unusual field goes to torch's `default_collate`.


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
