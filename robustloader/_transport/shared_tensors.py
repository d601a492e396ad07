"""Keeping a tensor shared that the trainer had put in shared memory, so that a write to it reaches the dataset.

torch fetches its descriptor from the worker, which may have died by then. Here the trainer looks for its own first.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch

from .._platform import descriptors, torch_internals


def reduce(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """For a tensor in shared memory. None if this process made that memory."""
    storage, made_here = torch_internals.storage_of(tensor), f"torch_{os.getpid()}_"
    view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    with contextlib.suppress(OSError, RuntimeError):
        if torch.multiprocessing.get_sharing_strategy() == "file_system":
            opening = torch_internals.reduce_for_many_readers(storage)
            return None if made_here in repr(opening) else (_tensor_on, (*opening, view))
        fd = torch_internals.descriptor_of(storage)
        if made_here not in os.readlink(path := f"/proc/{os.getpid()}/fd/{fd}"):
            return _tensor_on, (_storage_in, (descriptors.identity_of(fd)[1:], path, storage.nbytes()), view)
    return None


def _tensor_on(open_storage: Any, arguments: tuple[Any, ...], view: tuple[Any, ...]) -> torch.Tensor:
    return torch_internals.tensor_on(torch_internals.storage_as_bytes(open_storage(*arguments)), *view)


def _storage_in(file: tuple[int, int], workers_path: str, size: int) -> Any:
    with contextlib.suppress(FileNotFoundError):
        return torch_internals.storage_on(descriptors.descriptor_of(file), size)
    with open(workers_path, "r+b", buffering=0) as opened:  # the trainer has let go of it
        if descriptors.identity_of(opened.fileno())[1:] != file:
            raise FileNotFoundError("the shared memory of a tensor in this batch has been freed")
        return torch_internals.storage_on(opened.fileno(), size)
