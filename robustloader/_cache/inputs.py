"""Noticing a change to what a cached function reads besides its arguments, such as a few of its object's labels.

Only a few hits are computed again, so those checks would take epochs to meet such a change. Nothing here runs the
user's code.
"""

from __future__ import annotations

import array
import contextlib
import dis
import functools
import pathlib
import pickle
import sys
import types
import zlib
from typing import Any, Iterable, NamedTuple

import numpy as np
import torch

from .._observe.dataset_digest import Digester
from .._platform.members import CONTAINERS, attributes_of, first_items, functions_of
from .._platform.surroundings import is_users_file
from .._transport.encoding import is_plain

# Of one variable. Reading more would hold up each epoch, so a larger one is left to the checks of hits.
_MOST_BYTES, _MOST_OBJECTS = 256 << 20, 20_000
_WRITERS = frozenset({"append", "add", "extend", "update", "put", "write"})
_TORCHS_DATA = frozenset({"tensors", "dataset", "datasets", "indices"})  # of TensorDataset, Subset and ConcatDataset
_PLAIN_HOLDERS = ("types", "argparse", "torch.utils.data.dataset")


class Look:
    """Objects may share their data, which is then read once."""

    def __init__(self) -> None:
        self._files = Digester()
        self._digests: dict[tuple[int, frozenset[str]], tuple[int | None, Any]] = {}

    def digest(self, value: Any, names: frozenset[str]) -> int | None:
        """None if it is too large, or can't be read."""
        if (id(value), names) not in self._digests:
            self._digests[id(value), names] = _Reader(names, self._files).digest(value), value
        return self._digests[id(value), names][0]


class Inputs:
    """The variables and attributes that one function reads, for one object if it is a method."""

    def __init__(self, function: Any, owner: Any, look: Look) -> None:
        self._digests: dict[str, int | None] = {}  # None for those that are no longer watched
        self.changed(function, owner, look)

    def note_own_changes(self, function: Any, owner: Any) -> None:
        """Call it after a call, with nothing else since the last look. The function may keep a count, say."""
        unset = Look().digest(None, frozenset())
        loaded_on_first_use = {name for name, digest in self._digests.items() if digest == unset}
        self._digests.update(dict.fromkeys(set(self.changed(function, owner, Look())) - loaded_on_first_use))

    def changed(self, function: Any, owner: Any, look: Look) -> list[str]:
        """Since the last look."""
        variables, names = _variables_of(function, owner)
        before = dict(self._digests)
        self._digests.update(
            {name: look.digest(value, names) for name, value in variables.items() if before.get(name, 0) is not None}
        )
        return [name for name, digest in before.items() if self._digests[name] not in (digest, None)]


class _Reads(NamedTuple):
    globals: frozenset[str]
    captured: frozenset[str]
    of_self: frozenset[str]
    attributes: frozenset[str]  # of any object


@functools.lru_cache(maxsize=1024)
def _reads_of(code: types.CodeType, own: str) -> _Reads:
    """`own` is the name of `self`. A variable that the code assigns or appends to is left out."""
    found: list[set[str]] = [set() for _ in _Reads._fields]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for at, (before, step, after) in enumerate(zip(steps[:1] + steps, steps, steps[1:])):
        if type(step.argval) is types.CodeType:
            for names, inner in zip(found, _reads_of(step.argval, own)):
                names |= inner
        elif after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _WRITERS:
            continue
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval not in assigned:
            found[step.opname == "LOAD_DEREF"].add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            holder = before.argval[-1:] if type(before.argval) is tuple else (before.argval,)
            is_of_super = any(each.argval == "super" for each in steps[max(0, at - 3) : at])
            found[2].update([step.argval] * (holder == (own,) or is_of_super))
            found[3].add(step.argval)
    return _Reads(*map(frozenset, found))


def _reads(function: types.FunctionType) -> _Reads:
    return _reads_of(function.__code__, next(iter(function.__code__.co_varnames), ""))


def _with_methods(methods: Iterable[types.FunctionType], first: Iterable[_Reads]) -> list[_Reads]:
    """Those, and the reads of each method that they name."""
    found, methods = list(first), list(methods)
    for reads in found:
        found += [_reads(method) for method in methods if method.__name__ in reads.of_self]
        methods = [method for method in methods if method.__name__ not in reads.of_self]
    return found


def _variables_of(function: Any, owner: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """By the names that a message gives them. With the attributes that may be read of the objects in them."""
    variables: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        function, variables["an argument of the partial"] = function.func, (function.args, function.keywords)
    if isinstance(function, types.MethodType):
        function, owner = function.__func__, function.__self__
    elif not isinstance(function, types.FunctionType):
        function, owner = getattr(type(function), "__call__", None), function  # noqa: B004
    if not isinstance(function, types.FunctionType):
        return {}, frozenset()
    reads = _with_methods(functions_of(type(owner)), [_reads(function)])
    own = attributes_of(owner)
    variables.update(_outer_variables(function))
    variables.update({f"self.{name}": own.get(name) for each in reads for name in sorted(each.of_self)})
    return variables, frozenset().union(*(each.attributes for each in reads))


def _outer_variables(function: types.FunctionType) -> dict[str, Any]:
    """A library's globals are its own affair."""
    reads, scope = _reads(function), function.__globals__ if is_users_file(function.__code__.co_filename) else {}
    found = {name: scope[name] for name in sorted(reads.globals) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            found.update({name: cell.cell_contents} if name in reads.captured else {})
    return found


class _Checksum:
    value = size = 0

    def count(self, size: int) -> None:
        self.size += size
        if self.size > _MOST_BYTES:
            raise OverflowError

    def write(self, content: Any) -> None:
        self.count(len(content))
        self.value = zlib.crc32(content, self.value)


class _Reader(pickle.Pickler):
    """pickle goes through plain containers without any Python code, which matters for a list of a million."""

    def __init__(self, names: frozenset[str], files: Digester) -> None:
        self._checksum, self._names, self._files = _Checksum(), names, files
        self._objects = 0
        self._read_of_class: dict[type, frozenset[str]] = {}
        super().__init__(self._checksum, 4)
        self.fast = True  # or equal values would differ by which of their parts are one object

    def digest(self, value: Any) -> int | None:
        try:
            self.dump(value)
        except (OverflowError, RuntimeError, ValueError, pickle.PicklingError):  # as for a cycle
            return None
        return self._checksum.value

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise OverflowError
        return list, (self._parts_of(value),)

    def _parts_of(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (np.generic, array.array)):
            return value.tobytes()
        if issubclass(kind, (np.ndarray, torch.Tensor)):
            return self._content_of(value)
        if issubclass(kind, pathlib.PurePath):
            return str(value)
        if issubclass(kind, CONTAINERS):
            return first_items(value, sys.maxsize)
        if kind is types.FunctionType:
            return value.__qualname__, _outer_variables(value) if is_users_file(value.__code__.co_filename) else None
        if kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            return [np.asarray(getattr(column.array, "codes", column.array)) for column in columns]
        if kind not in self._read_of_class:
            self._read_of_class[kind] = self._names_read_of(kind)
        names = self._read_of_class[kind]
        return {name: part for name, part in attributes_of(value).items() if name in names} if names else kind.__name__

    def _names_read_of(self, kind: type) -> frozenset[str]:
        if kind.__module__ in _PLAIN_HOLDERS:
            return self._names | _TORCHS_DATA
        if not is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<frozen"):
            return frozenset()
        used = _Reads(frozenset(), frozenset(), self._names | {"__call__", "__getitem__"}, frozenset())
        return frozenset().union(*(each.of_self for each in _with_methods(functions_of(kind), [used])))

    def _content_of(self, values: Any) -> Any:
        """A mapped file is never read, since one that was cut short would kill the trainer."""
        is_tensor = isinstance(values, torch.Tensor)
        if (is_tensor and not is_plain(values)) or self._files.place_in_file(values) is not None:
            return None
        self._checksum.count(values.numel() * values.element_size() if is_tensor else values.nbytes)
        if is_tensor:
            dense = values.resolve_conj().resolve_neg().contiguous()
            values = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        if values.dtype.hasobject:
            return values.tolist()
        return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
