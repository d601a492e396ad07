"""Encoding a batch for a `multiprocessing` queue, where there is no arena.

The tensors' storages are kept apart, since they can be received only once, while the rest may be unpickled twice.
"""

from __future__ import annotations

import functools
import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._platform import torch_internals
from .parts import load_with_parts, set_apart


def without_storages(batch: Any) -> tuple[bytes, list[Any]]:
    storages: list[Any] = []
    file = io.BytesIO()
    pickler = ForkingPickler(file)
    reduce_storage = functools.partial(set_apart, storages)
    pickler.dispatch_table = {**pickler.dispatch_table, torch_internals.UntypedStorage: reduce_storage}
    pickler.dump(batch)
    return file.getvalue(), storages


def with_storages(packed: tuple[bytes, list[Any]]) -> Any:
    return load_with_parts(io.BytesIO(packed[0]), packed[1])
