"""Encoding a batch: a pickle of its structure, with the tensors' and arrays' bytes kept apart.

`pack` runs the user's pickling code and may raise. `seal` then places the bytes: those that were
collated into the arena stay where they are, other large ones are copied there, and small ones ride
in the message. Once blocks run out, the rest are spilled into one. `unseal` gives each its own storage, and `unpack`
puts the batch together.
"""

from __future__ import annotations

import copyreg
import ctypes
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Tuple, Union

import numpy as np
import torch

from .._platform import torch_internals
from . import LARGEST_PACKET, shared_tensors
from .arena import SMALLEST_BLOCK, Arena, Block
from .layout import Extent, lay_out, view_of
from .parts import load_with_parts, set_apart

if TYPE_CHECKING:
    from .loans import Loans

PROTOCOL = 4  # as between torch's processes: with 5, a read-only array would stay read-only
_SIMPLE = b"="  # before a skeleton that has no parts; no pickle starts with it
_LONGEST_IN_MESSAGE = LARGEST_PACKET * 3 // 4
_SIMPLE_KEYS = frozenset({int, str, type(None)})


class Packed(NamedTuple):
    skeleton: bytes
    parts: list[Any]


Sealed = Union[bytes, Tuple[int, int]]  # a pickle, or the block that holds it and its length


def pack(batch: Any, keeps_shared: bool = True) -> Packed:
    parts: list[Any] = []

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        if not is_plain(tensor):
            return torch_internals.reduce_unusual_tensor(tensor)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if keeps_shared and tensor.is_shared() and (reduced := shared_tensors.reduce(tensor)) is not None:
            return reduced
        return set_apart(parts, tensor)

    def reduce_array(array: np.ndarray) -> Any:
        dtype = array.dtype
        if array.nbytes < SMALLEST_BLOCK or dtype.kind not in "biufc" or not dtype.isnative or dtype.metadata:
            return array.__reduce__()
        return set_apart(parts, array if array.flags.f_contiguous else np.ascontiguousarray(array))

    file = io.BytesIO()
    pickler = pickle.Pickler(file, PROTOCOL)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        **ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        **_STORAGE_REDUCERS,
        torch.Tensor: reduce_tensor,
        np.ndarray: reduce_array,
    }
    pickler.dump(batch)
    return Packed(file.getvalue(), parts)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is fully described by its bytes, dtype, shape and strides."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and _on_cpu(tensor)
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


_on_cpu: Callable[[torch.Tensor], bool] = (
    (lambda tensor: tensor.is_cpu) if hasattr(torch.Tensor, "is_cpu") else lambda tensor: tensor.device.type == "cpu"
)


def _reduce_storage(storage: Any) -> Any:
    """Send a storage as bytes. torch's reducer needs a descriptor for each, and the sender alive when it is read."""
    if torch_internals.untyped(storage).device.type != "cpu":
        return storage.__reduce__()
    dtype = storage.dtype if isinstance(storage, torch_internals.TypedStorage) else None
    return torch_internals.storage_from_bytes, (torch_internals.storage_as_bytes(storage), dtype)


_STORAGE_REDUCERS = dict.fromkeys(torch_internals.STORAGE_CLASSES, _reduce_storage)


def seal(packed: Packed, arena: Arena | None) -> Sealed:
    """The caller must hold no other reference to the batch, or it is copied for safety."""
    if not packed.parts and len(packed.skeleton) < _LONGEST_IN_MESSAGE:
        return _SIMPLE + packed.skeleton
    extents, views = lay_out(packed.parts)
    packed.parts.clear()
    places: list[Any] = [_place(extent, arena) for extent in extents]
    spill = _spill(places, arena)
    del extents
    if arena is None:
        return pickle.dumps((packed.skeleton, places, views, spill), PROTOCOL)
    for index, place in enumerate(places):
        if isinstance(place, tuple):
            places[index] = _lend(place, arena)
    content = pickle.dumps((packed.skeleton, places, views, spill), PROTOCOL)
    if len(content) < _LONGEST_IN_MESSAGE:
        return content
    block = arena.take(len(content), beyond_quota=True)
    if block is None:
        return content
    ctypes.memmove(block.address, content, len(content))
    block.lent = True
    return block.number, len(content)


def _place(extent: Extent, arena: Arena | None) -> bytes | tuple[Block, int, int] | Extent:
    """The extent itself, if there is no block for it."""
    if arena is None or extent.size < SMALLEST_BLOCK:
        return _read(extent.address, extent.size)
    block = arena.block_at(extent.storage)
    if block is not None and block.suits(extent.size):
        return block, extent.address - block.address, extent.size
    return _copy(extent.address, extent.size, arena) or extent


def _spill(places: list[Any], arena: Arena | None) -> tuple[int, int, int] | None:
    """Copy the extents among `places` into one block, and put a slice of that in the place of each."""
    left = {index: place for index, place in enumerate(places) if type(place) is Extent}
    total, end = sum(extent.size for extent in left.values()), 0
    block = arena.take(total, beyond_quota=True) if arena and left else None
    for index, extent in left.items():
        if block is None:
            places[index] = _read(extent.address, extent.size)
        else:
            ctypes.memmove(block.address + end, extent.address, extent.size)
            places[index] = slice(end, end := end + extent.size)
    if block is None:
        return None
    block.lent = True
    return block.number, 0, total


def _copy(address: int, size: int, arena: Arena) -> tuple[Block, int, int] | None:
    block = arena.take(size)
    if block is None:
        return None
    ctypes.memmove(block.address, address, size)
    arena.copied += size
    return block, 0, size


def _read(address: int, size: int) -> bytes:
    if size >= 1 << 31:  # more than string_at can count
        return (ctypes.c_char * size).from_address(address).raw
    return ctypes.string_at(address, size) if size else b""


def _lend(place: tuple[Block, int, int], arena: Arena) -> bytes | tuple[int, int, int]:
    block, offset, size = place
    if block.held_here or block.seen_by_child or block.lent:  # the worker's code could still write to it
        copy = _copy(block.address + offset, size, arena)
        if copy is None:
            return _read(block.address + offset, size)
        block, offset, size = copy
    block.lent = True
    return block.number, offset, size


def unseal(sealed: Sealed, loans: Loans | None, borrow: bool = True) -> Packed:
    """Rebuild the batch's tensors and arrays, taking over all its blocks. This runs none of the user's code."""
    if sealed[:1] == _SIMPLE:
        return Packed(sealed[1:], [])  # type: ignore[arg-type]
    content: Any = sealed
    if not isinstance(content, bytes):
        assert loans is not None
        number, size = content
        content = memoryview(loans.copies.pop(number) if number in loans.copies else loans.borrow(number))[:size]
    skeleton, places, views, spill = pickle.loads(content)
    spilled = spill and _memory_at(spill, loans, borrow=True)
    memories = [
        _copy_of(spilled[place]) if type(place) is slice else _memory_at(place, loans, borrow) for place in places
    ]
    return Packed(skeleton, [view_of(view, memories) for view in views])


def _copy_of(memory: bytes | torch.Tensor) -> bytes | torch.Tensor:
    """So that a field which the user keeps doesn't keep the others that were spilled with it."""
    return memory if isinstance(memory, bytes) else memory.clone()


def _memory_at(place: bytes | tuple[int, int, int], loans: Loans | None, borrow: bool) -> bytes | torch.Tensor:
    if isinstance(place, bytes):
        return place
    assert loans is not None
    number, offset, size = place
    if number in loans.copies:
        return loans.copies.pop(number)[offset : offset + size]
    handle = loans.borrow(number)
    memory = torch.frombuffer(handle, dtype=torch.uint8, count=size, offset=offset)
    if not borrow:
        return memory.clone()
    torch_internals.tie_to_storage(memory, handle)
    return memory


def unpack(packed: Packed) -> Any:
    if not packed.parts:
        return pickle.loads(packed.skeleton)
    return load_with_parts(io.BytesIO(packed.skeleton), packed.parts)


def encode(content: Any) -> Sealed:
    """Encode keys for a worker. Plain pickling would send the whole storage behind a tensor key."""
    if type(content) is int or (type(content) is list and _SIMPLE_KEYS.issuperset(map(type, content))):
        return _SIMPLE + pickle.dumps(content, PROTOCOL)
    return seal(pack(content, keeps_shared=False), None)


def decode(sealed: Sealed) -> Any:
    return unpack(unseal(sealed, None))
