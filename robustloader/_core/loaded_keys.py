"""Which keys have loaded in this run, at little cost to a clean epoch."""

from __future__ import annotations

import itertools
import mmap
from array import array
from typing import Any

import numpy as np

from .._faults.keys import identify

_CELLS = 1 << 24  # one byte each; untouched pages take no memory
_KEYS_AT_ONCE = 4096


class LoadedKeys:
    """A hashed set of keys, with no false negatives. A false positive costs at worst a needless wait."""

    def __init__(self) -> None:
        self._cells: np.ndarray | None = None
        self._pending: list[list[Any]] = []
        self._pending_keys = 0
        self._has_other_keys = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedKeys, ()

    def add(self, keys: list[Any]) -> None:
        self._pending.append(keys)
        self._pending_keys += len(keys)
        if self._pending_keys >= _KEYS_AT_ONCE or type(keys[0]) is not int:  # other keys may be large
            self._enter_pending()

    def has(self, key: Any, has_had_an_epoch: bool) -> bool:
        """Only numbers, text and tuples are recorded. Other keys are taken to have loaded in any earlier epoch."""
        self._enter_pending()
        identity = identify(key)
        if self._has_other_keys or type(identity) not in (int, str, tuple):
            return has_had_an_epoch
        number = identity if isinstance(identity, int) else hash(identity)
        return self._cells is not None and bool(self._cells[number % _CELLS])

    def _enter_pending(self) -> None:
        keys = list(itertools.chain.from_iterable(self._pending))
        self._pending, self._pending_keys = [], 0
        if not keys or self._has_other_keys:
            return
        try:
            numbers = array("q", list(map(hash, keys)) if type(keys[0]) in (str, tuple) else keys)
        except Exception:  # a key's own methods may raise anything
            self._has_other_keys = True
            return
        if self._cells is None:
            self._cells = np.frombuffer(mmap.mmap(-1, _CELLS, access=mmap.ACCESS_COPY), np.bool_)
        self._cells[np.frombuffer(numbers, np.int64) & (_CELLS - 1)] = True
