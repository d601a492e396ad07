"""Collating straight into the arena.

`default_collate`'s rules for tensors and arrays are replaced, in the worker only, so a user's
`collate_fn` that calls it gains as well. Anything unusual goes to torch's own rule.
"""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable, Sequence

import numpy as np
import torch

from .. import _torch
from .._fetch.assembly import Packaging
from .._transport import parcel
from .._transport.arena import SMALLEST_BLOCK, Arena

_Rule = Callable[..., Any]
_TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


class ArenaPackaging(Packaging):
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._thread: int | None = None  # set while collating: what a dataset stacks, it may cache
        self._stack_tensors: _Rule | None = None
        os.register_at_fork(after_in_child=self._stop)
        _torch.replace_collate_rules({torch.Tensor: self._tensor_rule, np.ndarray: self._array_rule, int: _int_rule})

    def collating(self) -> ArenaPackaging:
        return self

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        self._thread = None

    def pack(self, batch: Any) -> parcel.Packed:
        return parcel.pack(batch)

    def check(self, content: Any) -> None:
        parcel.unpack(parcel.pack(content))

    def _empty(self, count: int, shape: Sequence[int], dtype: torch.dtype, size: int) -> torch.Tensor:
        block = self._arena.take(size) if size >= SMALLEST_BLOCK and self._thread == threading.get_ident() else None
        if block is None:
            return torch.empty((count, *shape), dtype=dtype, device="cpu")
        return torch.frombuffer(block.handle(), dtype=torch.uint8, count=size).view(dtype).view(count, *shape)

    def _tensor_rule(self, torchs_rule: _Rule) -> _Rule:
        def stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
            first = batch[0]
            if type(first) is not torch.Tensor or not parcel.is_plain(first):
                return torchs_rule(batch, collate_fn_map=collate_fn_map)
            size = len(batch) * first.numel() * first.element_size()
            return torch.stack(batch, 0, out=self._empty(len(batch), first.shape, first.dtype, size))

        self._stack_tensors = stack_tensors
        return stack_tensors

    def _array_rule(self, torchs_rule: _Rule) -> _Rule:
        def stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
            first = batch[0]
            shape, dtype = first.shape, first.dtype
            if (
                dtype not in _TORCH_DTYPES
                or not shape
                or (collate_fn_map or {}).get(torch.Tensor, False) is not self._stack_tensors  # the user's own
                or not all(type(part) in (np.ndarray, np.memmap) for part in batch)
                or not all(part.shape == shape and part.dtype == dtype for part in batch)
            ):
                return torchs_rule(batch, collate_fn_map=collate_fn_map)
            stacked = self._empty(len(batch), shape, _TORCH_DTYPES[dtype], len(batch) * first.nbytes)
            np.concatenate(batch, out=stacked.numpy().reshape(len(batch) * shape[0], *shape[1:]))
            return stacked

        return stack_arrays


def _int_rule(torchs_rule: _Rule) -> _Rule:
    def stack_ints(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if set(map(type, batch)) == {int}:
            with contextlib.suppress(OverflowError):
                return torch.from_numpy(np.array(batch, np.int64))  # a quarter of torch.tensor's time
        return torchs_rule(batch, collate_fn_map=collate_fn_map)

    return stack_ints
