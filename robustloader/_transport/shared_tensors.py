"""Keeping a tensor shared that the trainer had put in shared memory, so that a write to it reaches the dataset.

torch fetches its descriptor from the worker, which may have died by then. Here the trainer finds its own. A copy goes
along, for when the trainer no longer has the memory.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Tuple, Union

import torch

from .._platform import descriptors, torch_internals

_Name = Union[Tuple[int, int], Tuple[Any, Any]]  # a file's device and inode; or how torch opens a named one


def name_of(tensor: torch.Tensor) -> _Name | None:
    """For a tensor in shared memory. None if this process made that memory."""
    storage, made_here = torch_internals.storage_of(tensor), f"torch_{os.getpid()}_"
    with contextlib.suppress(OSError, RuntimeError):
        if torch.multiprocessing.get_sharing_strategy() == "file_system":
            rebuild, arguments = torch_internals.reduce_for_many_readers(storage)
            return None if made_here in repr(arguments) else (rebuild, arguments)
        if made_here not in os.readlink(f"/proc/self/fd/{(fd := torch_internals.descriptor_of(storage))}"):
            return descriptors.identity_of(fd)[1:]
    return None


def shared_or(copy: torch.Tensor, name: Any, size: int, offset: int, strides: tuple[int, ...]) -> torch.Tensor:
    try:
        if callable(name[0]):
            storage = name[0](*name[1])
        else:
            storage = torch_internals.storage_on(descriptors.descriptor_of(name), size)
    except (OSError, RuntimeError):
        return copy
    return torch_internals.tensor_on(torch_internals.storage_as_bytes(storage), copy.dtype, offset, copy.shape, strides)
