"""Collating straight into the arena.

`default_collate`'s rules for tensors and arrays are replaced, in the worker only, so a user's
`collate_fn` that calls it gains as well. Anything unusual goes to torch's own rule.
"""

from __future__ import annotations

import contextlib
from time import perf_counter
from typing import Any, Callable

import numpy as np
import torch
from torch.utils.data import default_collate

from .._platform import torch_internals
from .._sources.assembly import Packaging
from .._sources.stopwatch import Stopwatch
from .._transport import encoding
from .._transport.arena import Arena
from .fast_collate import FastCollate
from .stacking import Stacker, can_stack
from .steering import Steering

_Rule = Callable[..., Any]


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
