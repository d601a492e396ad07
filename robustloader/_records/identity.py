"""Telling, in another process and without loading a sample, whether a dataset is the same one.

A false "no" costs two workers for each deadly sample. A false "yes" would keep a good sample out. So
whatever the dataset holds counts, but for what can't name data: generators, locks, counts of epochs.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import mmap
import operator
import os
import stat
import types
from collections import deque
from typing import Any, Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from .._policy.budget import length_of
from .._policy.keys import identify
from .quarantine_file import Header

_ITEMS_READ = 256  # of a container, spread evenly over it
_MOST_VALUES = 50_000
_DEEPEST = 12
_MOST_PATHS = 8
_OPAQUE = ("multiprocessing", "multiprocess", "threading", "logging", "random", "queue", "concurrent", "_io")
_COLUMNS = (list, tuple, np.ndarray, torch.Tensor)


class Source:
    """The dataset behind any Subsets, which is where the keys of all its splits mean the same."""

    def __init__(self, dataset: Any) -> None:
        self._indices: list[Sequence[Any]] = []
        while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
            self._indices.append(dataset.indices)
            dataset = dataset.dataset
        self._dataset = dataset
        self.is_stream = isinstance(dataset, IterableDataset)
        length = None if self.is_stream else length_of(dataset)
        own_id = getattr(type(dataset), "robustloader_id", None) or _attributes(dataset).get("robustloader_id")
        content = [str(dataset.robustloader_id)] if own_id else [dataset, *_surroundings(dataset, length)]
        name = type(dataset).__name__
        self.header = Header(name, length, _digest([name, length, *content]))

    def key_for(self, loaders_key: Any) -> Any:
        for indices in self._indices:
            loaders_key = indices[loaders_key]
        return loaders_key

    def loaders_keys(self, wanted: dict[Hashable, Any]) -> Iterator[tuple[Any, Hashable]]:
        """`wanted` has keys by identity. Yields each key of the loader that leads to one, and that identity."""
        pairs = [(key, identity) for identity, key in wanted.items()]
        for indices in reversed(self._indices if wanted else []):
            found = {identify(key): identity for key, identity in pairs}
            listed = indices.tolist() if hasattr(indices, "tolist") else indices
            pairs = [(at, found[inner]) for at, inner in enumerate(map(identify, listed)) if inner in found]
        return iter(pairs)

    def stamp(self, key: Any) -> str:
        """Of what the dataset lists under this key, and of the size and time of the files named there."""
        listed = []
        for value in _attributes(self._dataset).values():
            with contextlib.suppress(Exception):
                if type(value) is dict:
                    listed.append(value[key])
                elif isinstance(value, _COLUMNS) and len(value) == self.header.length:
                    listed.append(value[operator.index(key)])
        names = itertools.islice(_paths_in([key, *listed], 0), _MOST_PATHS)
        return _digest([listed, [_state_of(os.path.join(folder, name)) for name in names for folder in self._folders]])

    @functools.cached_property
    def _folders(self) -> list[str]:
        values = [value for value in _attributes(self._dataset).values() if isinstance(value, (str, os.PathLike))]
        return ["", *itertools.islice(filter(os.path.isdir, _paths_in(values, 0)), _MOST_PATHS)]


def _paths_in(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, (str, os.PathLike)):
        yield os.fsdecode(value)
    elif isinstance(value, (list, tuple, dict)) and depth < 4:
        for part in itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS_READ):
            yield from _paths_in(part, depth + 1)


def _state_of(path: str) -> tuple[int, int] | None:
    """Reading the file could hang the trainer as it did the worker."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return (facts.st_size, facts.st_mtime_ns) if stat.S_ISREG(facts.st_mode) else None


def _surroundings(dataset: Any, length: int | None) -> Iterator[Any]:
    """The folders and lists of samples that its code takes from its class, a closure or its module."""
    method = getattr(type(dataset), "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__", None)
    if not isinstance(method, types.FunctionType):
        return
    names = method.__code__.co_names
    values = [getattr(type(dataset), name, method.__globals__.get(name)) for name in names]
    for value in (*values, *_captured_by(method)):
        if isinstance(value, (str, os.PathLike)):
            yield from filter(os.path.isdir, [value])
        elif isinstance(value, (list, tuple)) and len(value) == length:
            yield value


def _captured_by(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    with contextlib.suppress(AttributeError, TypeError):  # past any __getattr__ of its own
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def _digest(values: Iterable[Any]) -> str:
    """Breadth first, so that one large attribute can't use up what the others need."""
    digest = hashlib.blake2b(digest_size=6)
    waiting = deque((value, 0) for value in values)
    seen: dict[int, Any] = {}
    queued = len(waiting)
    while waiting:
        value, depth = waiting.popleft()
        try:
            text, parts = _take_apart(value)
        except Exception:
            text, parts = type(value).__name__, []
        digest.update(f"{len(parts)} {len(text)} {text}".encode(errors="backslashreplace"))
        if parts and depth < _DEEPEST and queued < _MOST_VALUES and id(value) not in seen:
            if not isinstance(value, tuple):  # whether equal ones are one object is up to the interpreter
                seen[id(value)] = value
            waiting.extend((part, depth + 1) for part in parts)
            queued += len(parts)
    return digest.hexdigest()


def _spread(length: int) -> slice:
    return slice(None, None, length // _ITEMS_READ + 1)


def _take_apart(value: Any) -> tuple[str, list[Any]]:
    """Text that is the same in every process, and the values inside."""
    kind = type(value)
    if issubclass(kind, (np.generic, np.ndarray, torch.Tensor)):
        return _take_array_apart(value)
    if issubclass(kind, (str, bytes, bytearray)):
        return f"{len(value)} {value[:: len(value) // 4096 + 1]!r}", []
    if value is None or issubclass(kind, (int, float, complex, range)):
        return repr(value), []
    if issubclass(kind, os.PathLike):
        return _take_apart(os.fspath(value))
    if issubclass(kind, (list, tuple)):
        return str(len(value)), [*value[_spread(len(value))], *value[-1:]]
    if issubclass(kind, dict):
        return str(len(value)), list(itertools.islice(value.items(), 0, None, _spread(len(value)).step))
    if issubclass(kind, (set, frozenset)):  # whose order differs between processes
        members = sorted(repr(member) for member in value if isinstance(member, (str, int, os.PathLike)))
        return str(len(value)), members[_spread(len(members))]
    return _take_object_apart(value)


def _take_array_apart(array: Any) -> tuple[str, list[Any]]:
    text = f"{array.dtype} {tuple(array.shape)}"
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap):  # reading a damaged one would end the trainer with SIGBUS
        return text, [getattr(array, "filename", None), getattr(array, "offset", None)]
    size = int(np.prod(array.shape, dtype=np.int64))
    places = np.unique(np.linspace(0, size - 1, min(size, _ITEMS_READ), dtype=np.int64))
    picked = array[np.unravel_index(places, array.shape)] if array.ndim and size else array
    return (text, list(picked.ravel())) if array.dtype == object else (f"{text} {picked.tolist()}", [])


def _take_object_apart(value: Any) -> tuple[str, list[Any]]:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if issubclass(kind, (type, types.ModuleType, types.BuiltinFunctionType, types.MethodType)):
        return value.__name__, []
    if kind is types.FunctionType:
        return value.__name__, list(_captured_by(value))
    if issubclass(kind, functools.partial):
        return "partial", [value.func, value.args, value.keywords]
    if package == "pandas":
        return str(value.shape), [(value.iloc if hasattr(kind, "iloc") else value)[_spread(len(value))].to_numpy()]
    if package == "h5py":
        return value.name, [value.file.filename]
    if package in _OPAQUE:
        return kind.__name__, [value.name] if package == "_io" and isinstance(value.name, str) else []
    attributes = {
        name: part
        for name, part in sorted(_attributes(value).items())
        if not ("epoch" in name.lower() and isinstance(part, (int, float, type(None))))
    }
    return f"{kind.__name__} {list(attributes)}", list(attributes.values())
