"""Encoding a batch for a `multiprocessing` queue, where there is no arena.

The tensors' storages are kept apart, since they can be received only once, while the rest may be unpickled twice.
"""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._platform import torch_internals


def _storage(index: int) -> Any:
    """Stands in the pickle for a storage. The unpickler looks up its own function instead."""
    raise pickle.UnpicklingError("this pickle needs its storages")


def without_storages(batch: Any) -> tuple[bytes, list[Any]]:
    storages: list[Any] = []

    def set_apart(storage: Any) -> Any:
        storages.append(storage)
        return _storage, (len(storages) - 1,)

    file = io.BytesIO()
    pickler = ForkingPickler(file)
    pickler.dispatch_table = {**pickler.dispatch_table, torch_internals.UntypedStorage: set_apart}
    pickler.dump(batch)
    return file.getvalue(), storages


class _Unpickler(pickle.Unpickler):
    storages: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_storage" and module == __name__:
            return self.storages.__getitem__
        return super().find_class(module, name)


def with_storages(packed: tuple[bytes, list[Any]]) -> Any:
    unpickler = _Unpickler(io.BytesIO(packed[0]))
    unpickler.storages = packed[1]
    return unpickler.load()
