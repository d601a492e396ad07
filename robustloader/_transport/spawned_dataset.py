"""Sending the dataset to workers that the trainer spawns itself, on systems other than Linux.

It is pickled once, at `iter()`, so that a replacement starts from the same state as the first worker. Objects that
processes share, such as locks and the storages of tensors, can be pickled only for one process as it starts. They are
set apart, and go with each.
"""

from __future__ import annotations

import functools
import io
import mmap
import os
import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from .._platform import libc, torch_internals
from .._platform.handover import Descriptor
from .parts import load_with_parts, set_apart

_MODULES_OF_SHARED_OBJECTS = ("multiprocessing.", "multiprocess.", "_ctypes", "socket", "robustloader._api.shared_list")


class SpawnedDataset(NamedTuple):
    file: Descriptor
    shared: list[Any]

    def load(self) -> Any:
        with mmap.mmap(self.file, 0, access=mmap.ACCESS_READ) as pages:
            content = load_with_parts(pages, self.shared)
        self.close()
        return content

    def close(self) -> None:
        os.close(self.file)


@functools.lru_cache(maxsize=1024)
def _is_shared(kind: type) -> bool:
    modules = (str(base.__module__) for base in kind.__mro__)
    return kind is torch_internals.UntypedStorage or any(
        name.startswith(_MODULES_OF_SHARED_OBJECTS) for name in modules
    )


def _can_be_pickled_now(obj: Any) -> bool:
    """Whatever its members may do."""
    try:
        pickle.dumps(obj) if isinstance(obj, (type, types.FunctionType)) else obj.__reduce_ex__(4)
    except Exception:
        return False
    return True


class _Pickler(ForkingPickler):
    shared: list[Any]
    tries_each_object = False

    def reducer_override(self, obj: Any) -> Any:
        is_shared = _is_shared(type(obj)) or (type(obj) is torch.Tensor and obj.is_cuda)  # type: ignore[arg-type]
        if is_shared or (self.tries_each_object and not _can_be_pickled_now(obj)):
            return set_apart(self.shared, obj)
        return NotImplemented


def pickle_for_spawning(content: Any) -> SpawnedDataset:
    try:
        return _pickle(content, tries_each_object=False)
    except Exception:  # it holds another kind of shared object, or starting a worker will raise the same error
        return _pickle(content, tries_each_object=True)


def _pickle(content: Any, tries_each_object: bool) -> SpawnedDataset:
    file = io.BytesIO()
    pickler = _Pickler(file, 4)
    pickler.shared, pickler.tries_each_object = [], tries_each_object
    pickler.dump(content)
    return SpawnedDataset(Descriptor(libc.memory_file_of(file.getvalue())), pickler.shared)
