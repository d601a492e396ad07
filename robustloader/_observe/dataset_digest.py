"""A digest of an object's attributes. It is the same in every process, and reads no file's content.

Everything counts except values that can't identify data: random generators, locks and epoch counters.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import itertools
import math
import mmap
import os
import re
import stat
import types
from collections import deque
from typing import Any, Iterable, Iterator

import numpy as np
import torch

from .._platform.members import attributes_of

ARRAYS = (np.ndarray, torch.Tensor)
_ITEMS_READ = 256  # of a container, spread evenly over it
_MOST_VALUES = 20_000
_VALUES_IN_AN_ARRAY = 30  # reading an array costs about as much as this many values
_DEEPEST = 12
_OPAQUE = ("multiprocessing", "multiprocess", "threading", "logging", "random", "queue", "concurrent", "_io")
_FILE_MAPPING = re.compile(
    r"^(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/(?!memfd:|dev/zero|SYSV|dev/shm/torch_).*)$", re.MULTILINE
)


def captured_by(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def is_dataset(value: Any) -> bool:
    kind = type(value)
    is_builtin = issubclass(kind, (str, bytes, list, tuple, dict, range, *ARRAYS))
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_builtin


def state_of_file(path: str) -> tuple[int, int] | None:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return (facts.st_size, facts.st_mtime_ns) if stat.S_ISREG(facts.st_mode) else None


def _spread(length: int) -> slice:
    return slice(None, None, length // _ITEMS_READ + 1)


class Digester:
    def digest(self, values: Iterable[Any]) -> str:
        """Walks breadth first, so that one large attribute can't use up the whole limit on values."""
        digest = hashlib.blake2b(digest_size=6)
        waiting = deque((value, 0) for value in values)
        seen: dict[int, Any] = {}
        spent = len(waiting)
        while waiting:
            value, depth = waiting.popleft()
            try:
                text, parts = self._take_apart(value)
            except Exception:
                text, parts = type(value).__name__, []
            digest.update(f"{len(parts)} {len(text)} {text}".encode(errors="backslashreplace"))
            if parts and depth < _DEEPEST and spent < _MOST_VALUES and id(value) not in seen:
                if not isinstance(value, tuple):  # the interpreter may or may not share equal tuples
                    seen[id(value)] = value
                waiting.extend((part, depth + 1) for part in parts)
                spent += sum(_VALUES_IN_AN_ARRAY if issubclass(type(part), ARRAYS) else 1 for part in parts)
        return digest.hexdigest()

    def place_in_file(self, array: Any) -> tuple[str, int] | None:
        """The file and offset of a memory-mapped array, or None.

        Such an array is never read, since a damaged file would kill the trainer with SIGBUS.
        """
        address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
        starts, mappings = self._file_mappings
        at = bisect.bisect(starts, address) - 1
        if at >= 0 and address < mappings[at][0]:
            return mappings[at][1], mappings[at][2] + address - starts[at]
        base = whole = array
        while isinstance(base, np.ndarray):  # where there is no /proc
            whole, base = base, base.base
        if isinstance(base, mmap.mmap) and getattr(whole, "filename", None):
            return str(whole.filename), whole.offset + address - whole.ctypes.data
        return None

    @functools.cached_property
    def _file_mappings(self) -> tuple[list[int], list[tuple[int, str, int]]]:
        found = []
        with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as file:
            found = _FILE_MAPPING.findall(file.read())
        return [int(each[0], 16) for each in found], [(int(end, 16), path, int(at, 16)) for _, end, at, path in found]

    def _take_apart(self, value: Any) -> tuple[str, list[Any]]:
        """A description of the value that is the same in every process, and the values that it contains."""
        kind = type(value)
        if issubclass(kind, np.generic):
            return repr(value.item()), []
        if issubclass(kind, ARRAYS):
            return self._take_array_apart(value)
        if issubclass(kind, (str, bytes, bytearray)):
            return f"{len(value)} {value[:: len(value) // 4096 + 1]!r}", []
        if value is None or issubclass(kind, (int, float, complex, range)):
            return repr(value), []
        if issubclass(kind, os.PathLike):
            return self._take_apart(os.fspath(value))
        if issubclass(kind, (list, tuple)):
            return str(len(value)), [*value[_spread(len(value))], *value[-1:]]
        if issubclass(kind, dict):
            return str(len(value)), list(itertools.islice(value.items(), 0, None, _spread(len(value)).step))
        if issubclass(kind, (set, frozenset)):  # a set's order differs between processes
            members = sorted(repr(member) for member in value if isinstance(member, (str, int, os.PathLike)))
            return str(len(value)), members[_spread(len(members))]
        return _take_object_apart(value)

    def _take_array_apart(self, array: Any) -> tuple[str, list[Any]]:
        text, size = f"{array.dtype} {tuple(array.shape)}", math.prod(array.shape)
        if (place := self.place_in_file(array)) is not None:
            strides = array.stride() if isinstance(array, torch.Tensor) else array.strides
            return f"{text} {place} {tuple(strides)} {state_of_file(place[0])}", []
        if size > _ITEMS_READ:
            array = array[np.unravel_index(np.arange(_ITEMS_READ) * (size - 1) // (_ITEMS_READ - 1), array.shape)]
        return (text, list(array.ravel())) if array.dtype == object else (f"{text} {array.tolist()}", [])


def _take_object_apart(value: Any) -> tuple[str, list[Any]]:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if issubclass(kind, (type, types.ModuleType)):
        return value.__name__, []
    if issubclass(kind, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        return value.__name__, [value.__self__]
    if kind is types.FunctionType:
        named = ((name, value.__globals__.get(name)) for name in value.__code__.co_names)
        data = {name: each for name, each in named if is_dataset(each) or type(each) in (list, *ARRAYS)}
        return value.__name__, [*captured_by(value), value.__defaults__, data]
    if issubclass(kind, functools.partial):
        return "partial", [value.func, value.args, value.keywords]
    if kind.__name__ == "CachedFunction":  # it gives the same data
        return _take_object_apart(value.__wrapped__)
    if package == "pandas":
        return str(value.shape), [(value.iloc if hasattr(kind, "iloc") else value)[_spread(len(value))].to_numpy()]
    if package == "h5py":
        return value.name, [value.file.filename, state_of_file(value.file.filename)]
    if package in _OPAQUE:
        return kind.__name__, [value.name] if package == "_io" and isinstance(value.name, str) else []
    attributes = {
        name: part
        for name, part in sorted(attributes_of(value).items())
        if not ("epoch" in name.lower() and isinstance(part, (int, float, type(None))))
    }
    return f"{kind.__name__} {list(attributes)}", list(attributes.values())
