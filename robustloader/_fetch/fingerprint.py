"""A cheap digest of an item, the same in any process, to tell whether a stream is repeating itself."""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import zlib
from collections.abc import Mapping
from types import FunctionType, MemberDescriptorType
from typing import Any, Iterator

import numpy as np
import torch

_BYTES_READ = 2048  # of a large buffer, spread evenly over it
_PARTS_READ = 64
_LARGEST_UNORDERED = 256  # parts. A larger dict or set, such as a vocabulary, can't be sampled alike in each process.
_DEEPEST = 6
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getattr__", "__getattribute__")


def fingerprint(item: Any) -> int:
    """Reads no lazy field, and runs none of the user's code."""
    return _plain_reader.read(item, 0, 0)


def fingerprint_of_keys(keys: Any) -> int:
    """May run the user's code. Loader states of versions 1 and 2 have a stream's items digested this way too."""
    return _Reader(runs_its_code=True).read(keys, 0, 0)


class _Reader:
    def __init__(self, runs_its_code: bool) -> None:
        self._runs_its_code = runs_its_code

    def read(self, item: Any, digest: int, depth: int) -> int:
        try:
            return self._read(item, digest, depth)
        except Exception:  # the item can't be read, so digest only its type
            return zlib.crc32(type(item).__name__.encode(), digest)

    def _read(self, item: Any, digest: int, depth: int) -> int:
        kind = type(item)
        if item is None or issubclass(kind, (int, float, np.generic)):
            return zlib.crc32(repr(item).encode(), digest)
        if issubclass(kind, torch.Tensor):
            dense = (item if item.layout is torch.strided else item.to_dense()).cpu().contiguous()
            size = dense.numel() * dense.element_size()
            content = (ctypes.c_char * size).from_address(dense.data_ptr()) if size else b""
            return _sample(content, digest)
        if issubclass(kind, np.ndarray):
            if item.dtype.hasobject:
                return self._parts(item.ravel(), digest, depth)
            return _sample(np.ascontiguousarray(item).reshape(-1).view(np.uint8), digest)
        if issubclass(kind, (bytes, bytearray, str)):
            return _sample(item.encode(errors="replace") if issubclass(kind, str) else item, digest)
        if issubclass(kind, (list, tuple)):
            base: Any = list if issubclass(kind, list) else tuple
            return self._parts(item if kind is base else list(base.__iter__(item)), digest, depth)
        for base in (dict, set, frozenset) if not self._runs_its_code else ():
            if issubclass(kind, base) and (size := base.__len__(item)) > _LARGEST_UNORDERED:
                return zlib.crc32(str(size).encode(), digest)
        if issubclass(kind, dict) or (self._runs_its_code and isinstance(item, Mapping)):
            # Ignore the order: a mapping that was built from a set differs between spawned processes.
            pairs = item.items() if self._runs_its_code else dict.items(item)
            total = sum(self.read(pair, 0, depth + 1) for pair in pairs) if depth < _DEEPEST else 0
            return zlib.crc32(str(total).encode(), digest)
        if issubclass(kind, (set, frozenset)):
            return self._parts(sorted(self.read(part, 0, depth + 1) for part in item), digest, depth)
        if (self._runs_its_code or kind.__module__.startswith(("PIL.", "array"))) and hasattr(item, "tobytes"):
            return _sample(item.tobytes(), digest)
        if kind.__dictoffset__ and (attributes := object.__getattribute__(item, "__dict__")):
            return self.read(attributes, digest, depth + 1)
        slots = [] if self._runs_its_code else [part for _, part in slots_of(item)]
        has_own_pickling = any(type(getattr(kind, name, None)) is FunctionType for name in _PICKLING)
        if self._runs_its_code or not (slots or has_own_pickling):
            return _sample(pickle.dumps(item), digest)
        return self._parts(slots, digest, depth)

    def _parts(self, parts: Any, digest: int, depth: int) -> int:
        digest = zlib.crc32(str(len(parts)).encode(), digest)
        if depth < _DEEPEST:
            for part in parts[:: len(parts) // _PARTS_READ + 1]:
                digest = self.read(part, digest, depth + 1)
        return digest


_plain_reader = _Reader(runs_its_code=False)


def slots_of(item: Any) -> Iterator[tuple[Any, Any]]:
    """The descriptor and the value of each of its `__slots__` that is set."""
    for base in type(item).__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield slot, slot.__get__(item)


def _sample(content: Any, digest: int) -> int:
    size = len(content)
    if size > _BYTES_READ:  # an odd step samples every byte offset within an element
        content = np.frombuffer(content, np.uint8)[:: size // _BYTES_READ | 1].tobytes()
    return zlib.crc32(content, digest ^ (size & 0xFFFFFFFF))
