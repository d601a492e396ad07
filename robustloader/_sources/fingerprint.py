"""A cheap digest of an item, the same in any process, to tell whether a stream is repeating itself."""

from __future__ import annotations

import ctypes
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_BYTES_READ = 2048  # of a large buffer, spread evenly over it
_PARTS_READ = 64
_DEEPEST = 6
_DEEPEST_OBJECT = 2  # deeper ones may refer to the whole dataset
_PLAIN = (type(None), bool, int, float, str, bytes, bytearray)


def fingerprint(item: Any, digest: int = 0, depth: int = 0) -> int:
    try:
        return _digest(item, digest, depth)
    except Exception:  # the item can't be read, so digest only its type
        return zlib.crc32(type(item).__name__.encode(), digest)


def plain_fingerprint(item: Any, digest: int = 0, depth: int = 0) -> int:
    """Runs none of the user's code, so it reads no lazy field. Other objects count by their attributes."""
    kind = type(item)
    if kind in _PLAIN or issubclass(kind, np.generic) or (kind is np.ndarray and not item.dtype.hasobject):
        return fingerprint(item, digest)
    if issubclass(kind, torch.Tensor) and item.device.type == "cpu":
        return fingerprint(item, digest)
    parts: Any = ()
    if issubclass(kind, dict):
        parts = list(dict.values(item))
    elif issubclass(kind, (list, tuple)):
        parts = item if kind in (list, tuple) else list((list if issubclass(kind, list) else tuple).__iter__(item))
    elif depth < _DEEPEST_OBJECT and kind.__dictoffset__ and not callable(item):
        parts = list(object.__getattribute__(item, "__dict__").values())
    digest = zlib.crc32(b"%d" % len(parts), digest)
    for part in parts[:: len(parts) // _PARTS_READ + 1] if depth < _DEEPEST else ():
        digest = plain_fingerprint(part, digest, depth + 1)
    return digest


def _digest(item: Any, digest: int, depth: int) -> int:
    if item is None or isinstance(item, (int, float, np.generic)):
        return zlib.crc32(repr(item).encode(), digest)
    if isinstance(item, torch.Tensor):
        dense = (item if item.layout is torch.strided else item.to_dense()).cpu().contiguous()
        size = dense.numel() * dense.element_size()
        content = (ctypes.c_char * size).from_address(dense.data_ptr()) if size else b""
        return _sample(content, digest)
    if isinstance(item, np.ndarray):
        if item.dtype.hasobject:
            return _parts(item.ravel(), digest, depth)
        return _sample(np.ascontiguousarray(item).reshape(-1).view(np.uint8), digest)
    if isinstance(item, (bytes, bytearray, str)):
        return _sample(item.encode(errors="replace") if isinstance(item, str) else item, digest)
    if isinstance(item, (list, tuple)):
        return _parts(item, digest, depth)
    if isinstance(item, Mapping):
        # Ignore the order: a mapping that was built from a set differs between spawned processes.
        total = sum(fingerprint(pair, 0, depth + 1) for pair in item.items()) if depth < _DEEPEST else 0
        return zlib.crc32(str(total).encode(), digest)
    if isinstance(item, (set, frozenset)):
        return _parts(sorted(fingerprint(part, 0, depth + 1) for part in item), digest, depth)
    if hasattr(item, "tobytes"):  # a PIL image, say
        return _sample(item.tobytes(), digest)
    if getattr(item, "__dict__", None):
        return fingerprint(vars(item), digest, depth + 1)
    return _sample(pickle.dumps(item), digest)


def _parts(parts: Any, digest: int, depth: int) -> int:
    digest = zlib.crc32(str(len(parts)).encode(), digest)
    if depth < _DEEPEST:
        for part in parts[:: len(parts) // _PARTS_READ + 1]:
            digest = fingerprint(part, digest, depth + 1)
    return digest


def _sample(content: Any, digest: int) -> int:
    size = len(content)
    if size > _BYTES_READ:  # an odd step samples every byte offset within an element
        content = np.frombuffer(content, np.uint8)[:: size // _BYTES_READ | 1].tobytes()
    return zlib.crc32(content, digest ^ (size & 0xFFFFFFFF))
