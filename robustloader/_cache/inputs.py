"""Noticing a change to what a cached function reads besides its arguments, such as a few of its object's labels.

Only a few hits are computed again, so those checks would take epochs to meet such a change. Nothing here runs the
user's code.
"""

from __future__ import annotations

import contextlib
import functools
import pathlib
import pickle
import sys
import types
import zlib
from typing import Any

import numpy as np
import torch

from .._observe.dataset_digest import Digester
from .._platform.members import CONTAINERS, attributes_of, first_items, functions_of, names_in
from .._platform.surroundings import is_users_file
from .._transport.encoding import is_plain

_MOST_BYTES = 256 << 20  # of the arrays in one variable. Reading more would hold up each epoch.


class Inputs:
    """The variables and attributes that one function names, for one object if it is a method."""

    def __init__(self, function: Any, owner: Any) -> None:
        self._digests = _digests_of(function, owner)
        self._own: set[str] = set()  # those that the function changes itself, such as a count of its calls

    def note_own_changes(self, function: Any, owner: Any) -> None:
        """Call it after a call of the function, with nothing else since the last look."""
        self._own.update(self.changed(function, owner))

    def changed(self, function: Any, owner: Any) -> list[str]:
        """Since the last look."""
        before, self._digests = self._digests, _digests_of(function, owner)
        return [name for name, digest in self._digests.items() if digest != before.get(name) and name not in self._own]


def _digests_of(function: Any, owner: Any) -> dict[str, int]:
    variables: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        function, variables["an argument of the partial"] = function.func, (function.args, function.keywords)
    if isinstance(function, types.MethodType):
        function, owner = function.__func__, function.__self__
    elif not isinstance(function, types.FunctionType):
        function, owner = getattr(type(function), "__call__", None), function  # noqa: B004
    if not isinstance(function, types.FunctionType):
        return {}
    names = set(names_in(function.__code__))
    variables.update(_variables_of(function))
    variables.update({f"self.{name}": value for name, value in _named_attributes(owner, names).items()})
    files = Digester()
    return {name: _Reader(names, files).digest(value) for name, value in variables.items()}


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    """A library's globals are its own affair."""
    scope = function.__globals__ if is_users_file(function.__code__.co_filename) else {}
    found = {name: scope[name] for name in names_in(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found


def _named_attributes(value: Any, names: set[str]) -> dict[str, Any]:
    """Adds to `names` those in the methods that it names."""
    methods = list(functions_of(type(value)))
    while named := [method for method in methods if method.__name__ in names]:
        methods = [method for method in methods if method not in named]
        names.update(name for method in named for name in names_in(method.__code__))
    return {name: part for name, part in attributes_of(value).items() if name in names}


class _Checksum:
    value = 0

    def write(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)


class _Reader(pickle.Pickler):
    """pickle goes through plain containers without any Python code, which matters for a list of a million."""

    def __init__(self, names: set[str], files: Digester) -> None:
        self._checksum, self._room = _Checksum(), _MOST_BYTES
        self._names, self._files = {*names, "__call__", "__getitem__"}, files
        super().__init__(self._checksum, 4)

    def digest(self, value: Any) -> int:
        with contextlib.suppress(RecursionError, RuntimeError):  # too deep, or another thread is changing it
            self.dump(value)
        return self._checksum.value

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is list else (list, (), self._parts_of(value))  # as a state, it may have cycles

    def _parts_of(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, np.generic):
            return value.tobytes()
        if issubclass(kind, (np.ndarray, torch.Tensor)):
            return self._content_of(value)
        if issubclass(kind, pathlib.PurePath):
            return str(value)
        if issubclass(kind, CONTAINERS):
            return first_items(value, sys.maxsize)
        if kind is types.FunctionType:
            return value.__qualname__, _variables_of(value) if is_users_file(value.__code__.co_filename) else None
        if kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas"):
            return value.to_numpy()
        is_users = is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<frozen")
        if is_users or kind is types.SimpleNamespace or kind.__name__ == "Namespace":
            return _named_attributes(value, self._names)
        return kind.__name__

    def _content_of(self, array: Any) -> Any:
        """A mapped file is never read, since one that was cut short would kill the trainer."""
        is_tensor = isinstance(array, torch.Tensor)
        if is_tensor and not is_plain(array):
            return None
        self._room -= array.numel() * array.element_size() if is_tensor else array.nbytes
        if self._room < 0 or self._files.place_in_file(array) is not None:
            return tuple(array.shape)
        if is_tensor:
            array = array.resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy()
        return array.tolist() if array.dtype.hasobject else zlib.crc32(np.asarray(array).tobytes())
