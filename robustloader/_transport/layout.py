"""Which bytes of a batch's tensors and arrays have to travel, and how to view them on arrival."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple, Optional, Tuple

import numpy as np
import torch

from .._platform import torch_internals

_ALIGNMENT = 16  # the widest element, so that views of any dtype can share an extent
_CHEAP_GAP = 64 << 10
_CPU = torch.device("cpu")  # whatever the default device is
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# The extent's index, dtype, shape, strides and offset. An array has its order in place of strides,
# and a tensor that is simply the whole of its extent has None.
View = Tuple[int, str, Tuple[int, ...], Any, Optional[int]]


class Extent(NamedTuple):
    """A run of bytes that becomes one storage."""

    address: int
    size: int
    storage: int  # the address at which the storage around it starts
    owner: Any  # keeps the bytes alive


class _Span(NamedTuple):
    start: int
    end: int
    part: int


def lay_out(parts: list[Any]) -> tuple[list[Extent], list[View]]:
    """Tensors that overlap share an extent. The rest of a large storage is left behind."""
    extents: list[Extent] = []
    views: list[Any] = [None] * len(parts)
    by_storage: dict[int, list[_Span]] = {}
    for index, part in enumerate(parts):
        if isinstance(part, np.ndarray):
            order = "C" if part.flags.c_contiguous else "F"
            views[index] = (len(extents), part.dtype.str, part.shape, order, None)
            extents.append(Extent(part.ctypes.data, part.nbytes, part.ctypes.data, part))
        elif part.numel() == 0:
            views[index] = (len(extents), NAMES[part.dtype], tuple(part.shape), part.stride(), 0)
            extents.append(Extent(0, 0, 0, None))
        else:
            by_storage.setdefault(torch_internals.storage_address(part), []).append(_span_of(part, index))
    for storage, spans in by_storage.items():
        if len(spans) == 1 and _is_row_major(part := parts[spans[0].part]):
            start, end, index = spans[0]
            views[index] = (len(extents), NAMES[part.dtype], tuple(part.shape), None, 0)
            extents.append(Extent(start, end - start, storage, part))
            continue
        for group in _groups(spans, parts):
            if len(group) == 1 and not _is_dense(group, parts):
                compact = parts[group[0].part] = parts[group[0].part].contiguous()
                _add(compact.data_ptr(), [_span_of(compact, group[0].part)], parts, extents, views)
            else:
                _add(storage, group, parts, extents, views)
    return extents, views


def _is_row_major(tensor: torch.Tensor) -> bool:
    """`is_contiguous` alone allows any stride where the size is 1."""
    return tensor.is_contiguous() and 1 not in tensor.shape


def _span_of(tensor: torch.Tensor, index: int) -> _Span:
    if tensor.is_contiguous():
        elements = tensor.numel()
    else:
        elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start = tensor.data_ptr()
    return _Span(start, start + elements * tensor.element_size(), index)


def _is_dense(spans: list[_Span], parts: list[Any]) -> bool:
    reach = max(span.end for span in spans) - min(span.start for span in spans)
    if reach <= _CHEAP_GAP:
        return True
    used: int = sum(parts[span.part].numel() * parts[span.part].element_size() for span in spans)
    return reach <= 4 * used


def _groups(spans: list[_Span], parts: list[Any]) -> list[list[_Span]]:
    if len(spans) == 1 or _is_dense(spans, parts):
        return [spans]
    groups: list[list[_Span]] = []
    end = 0
    for span in sorted(spans):
        if span.start >= end:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span.end)
    return groups


def _add(storage: int, group: list[_Span], parts: list[Any], extents: list[Extent], views: list[Any]) -> None:
    start, end, _ = group[0]
    if len(group) > 1:
        start, end = min(span.start for span in group), max(span.end for span in group)
        start -= (start - storage) % _ALIGNMENT
    for span in group:
        part = parts[span.part]
        offset = (span.start - start) // part.element_size()
        views[span.part] = (len(extents), NAMES[part.dtype], tuple(part.shape), part.stride(), offset)
    extents.append(Extent(start, end - start, storage, parts[group[0].part]))


def view_of(view: View, memories: list[Any]) -> Any:
    """Each of `memories` is an extent's content, as bytes or as a tensor of bytes."""
    index, dtype, shape, strides, offset = view
    memory = memories[index]
    if isinstance(memory, bytes):
        if strides is None:
            return small_tensor(memory, dtype, shape)
        memory = memories[index] = small_tensor(memory, NAMES[torch.uint8], (len(memory),))
    if offset is None:
        return memory.numpy().view(dtype).reshape(shape, order=strides)
    return torch_internals.tensor_on(memory, _DTYPES[dtype], offset, shape, strides or ())


def small_tensor(content: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(size=shape, dtype=_DTYPES[dtype], device=_CPU)  # by keyword, it is a third quicker
    ctypes.memmove(tensor.data_ptr(), content, len(content))
    return tensor
