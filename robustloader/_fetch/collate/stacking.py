"""Stacking tensors and arrays straight into the arena."""

from __future__ import annotations

import operator
import threading
from typing import Any, MutableMapping, Sequence

import numpy as np
import torch

from ..._platform import forks, torch_internals
from ..._transport.arena import SMALLEST_BLOCK, Arena
from ..._transport.encoding import is_plain
from .columns import TORCH_DTYPES

_ARRAYS = {np.ndarray, np.memmap}
_shape_of, _dtype_of = operator.attrgetter("shape"), operator.attrgetter("dtype")


def can_stack(column: Sequence[Any]) -> bool:
    """Whether the tensors can be stacked with `out=`.

    Any subclass in the column would decide the result's type. Other mismatches behave as in torch's own workers.
    """
    return set(map(type, column)) == {torch.Tensor} and is_plain(column[0])


class Stacker:
    """Stacks into the arena, but only inside `with` and on that thread: a dataset may cache what it stacks itself."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._thread: int | None = None
        forks.in_each_child(self.__exit__)

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        self._thread = None

    def stack_tensors(self, column: Any) -> torch.Tensor:
        first = column[0]
        size = len(column) * first.numel() * first.element_size()
        return torch.stack(column, 0, out=self.empty((len(column), *first.shape), first.dtype, size))

    def stack_arrays(self, column: Sequence[Any]) -> torch.Tensor | None:
        """None unless they are all alike, and of a dtype that torch has."""
        first, count = column[0], len(column)
        if not _ARRAYS.issuperset(map(type, column)):
            return None
        shape, dtype = first.shape, first.dtype
        is_alike = list(map(_shape_of, column)).count(shape) == list(map(_dtype_of, column)).count(dtype) == count
        if not is_alike or not shape or dtype not in TORCH_DTYPES:
            return None
        stacked = self.empty((count, *shape), TORCH_DTYPES[dtype], count * first.nbytes)
        np.concatenate(column, out=stacked.numpy().reshape(count * shape[0], *shape[1:]))
        return stacked

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, size: int, handles: MutableMapping[int, Any] | None = None
    ) -> torch.Tensor:
        """A new tensor, in the arena if possible. In that case `handles` gets its buffer, keyed by address."""
        block = None
        if size >= SMALLEST_BLOCK and self._thread == threading.get_ident():
            self._arena.reclaim()
            block = self._arena.take(size)
        if block is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        handle = block.handle()
        if handles is not None:
            handles[block.address] = handle
        return torch_internals.tensor_on(torch.frombuffer(handle, dtype=torch.uint8, count=size), dtype, 0, shape, ())
