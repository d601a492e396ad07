"""`stale_dataset`: an attribute changed in the trainer, and persistent workers still have the old value.

The trainer compares its dataset with how it was when the workers started, and sends the differences with each later
epoch's first job. The worker then looks at its own copy, since it may have made the same change itself, share the
value, or use the attribute as a cache.
"""

from __future__ import annotations

import contextlib
import enum
import mmap
import pathlib
import types
import zlib
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
import torch

from .._fetch.jobs import Change
from .._platform import torch_internals
from .._platform.generator_states import GENERATOR_TYPES
from .._platform.members import (
    CONTAINERS,
    FILE,
    Member,
    functions_of,
    has_method,
    is_dataset_like,
    length_of_container,
    members,
    names_in,
)
from .._text import cut, one_line

NAME = "stale_dataset"
_MOST_CHANGES = 16
_ELEMENTS_READ = 64
_LONGEST_SHOWN, _CHARACTERS_READ = 60, 256
_PLAIN = (bool, int, float, complex, type(None), range)


class _Value(NamedTuple):
    shown: str
    checksum: int = 0
    may_be_a_cache: bool = False
    is_own_number: bool = False  # a number in an attribute of the dataset itself


_UNSET = _Value("unset")


class Snapshot:
    """The dataset's attributes, in a form that is the same in any process."""

    def __init__(self, dataset: Any) -> None:
        self._values = {member.path: value for member in _settings_of(dataset) if (value := _summarise(member))}

    def changes_in(self, dataset: Any) -> Mapping[str, Change]:
        now = Snapshot(dataset)._values
        changes: dict[str, Change] = {}
        added = {path: _UNSET for path, new in now.items() if new.is_own_number and not new.may_be_a_cache}
        for path, old in {**added, **self._values}.items():
            new = now.get(path, old)
            is_filled_cache = old.shown == "None" and old.may_be_a_cache
            if new != old and not is_filled_cache and len(changes) < _MOST_CHANGES:
                changes[path] = Change(old.shown, old.checksum, new.shown)
        return changes

    def unchanged_among(self, changes: Mapping[str, Change]) -> dict[str, Change]:
        return {path: change for path, change in changes.items() if self._values.get(path, _UNSET)[:2] == change[:2]}


class StaleDataset:
    """The trainer's half. It lives as long as one set of workers."""

    def __init__(self, dataset: Any, is_watched: bool) -> None:
        self._dataset, self._is_watched = dataset, is_watched
        self._at_launch: Snapshot | None = None

    def changes(self) -> Mapping[str, Change] | None:
        """Call it at the start of each epoch, before any worker starts."""
        if self._at_launch is not None:
            return self._at_launch.changes_in(self._dataset)
        if self._is_watched:
            self._at_launch = Snapshot(self._dataset)
        return None


def describe(path: str, change: Change) -> str:
    how = f"from {change.old} to {change.new} " * (change.old != change.new)
    return (
        f"{one_line(path)} has changed {how}in the trainer, but the persistent workers still have the old value, since "
        "they copied the dataset when they started. Pass persistent_workers=False, or call loader.close() after the "
        "change, or keep the value in shared memory, such as a multiprocessing.Value."
    )


def _settings_of(dataset: Any) -> Iterator[Member]:
    """The members that loading may depend on.

    Those are the attributes of datasets, and the public ones of their transforms. Any other object, such as a
    configuration, may be shared with the rest of the program, so only its fields that such code names count.
    """
    named: set[str] = set()
    classes: set[int] = set()
    roles: dict[Member | None, str] = {None: "dataset"}
    for member in members({"dataset": dataset}, with_scalars=True):
        role, value, key = roles.get(member.parent), member.value, member.key
        if role is None or (member.parent is not None and member.step not in ("attribute", "item")):
            continue
        is_named = member.step == "item" or role == "other"
        if type(key) is str and (key not in named if is_named else role == "transform" and key.startswith("_")):
            continue
        if issubclass(type(value), CONTAINERS):
            roles[member] = role
        elif role != "other" and (is_dataset_like(value) or has_method(value, "__call__")):
            roles[member] = "dataset" if is_dataset_like(value) else "transform"
            if id(type(value)) not in classes:
                classes.add(id(type(value)))
                named.update(name for each in functions_of(type(value)) for name in _words_in(each.__code__))
        else:
            roles[member] = "other"
        is_cache = issubclass(type(value), (dict, set)) and role != "dataset"
        if not is_cache:
            yield member


def _words_in(code: types.CodeType) -> Iterator[str]:
    yield from names_in(code)
    yield from (constant for constant in code.co_consts if type(constant) is str)


def _summarise(member: Member) -> _Value | None:
    value, kind = member.value, type(member.value)
    if issubclass(kind, (*GENERATOR_TYPES, FILE)):
        return None
    text, checksum = f"a {kind.__name__}", 0
    if kind in (str, bytes, pathlib.PosixPath, pathlib.WindowsPath, np.str_, np.bytes_):  # it may be a secret
        whole = value if isinstance(value, (str, bytes)) else str(value)
        text, checksum = "text", len(whole) ^ _checksum(repr((whole[:_CHARACTERS_READ], whole[-_CHARACTERS_READ:])))
    elif kind in _PLAIN:
        text = repr(value) if kind is not int or value.bit_length() < 256 else text
    elif issubclass(kind, np.generic):
        text = repr(np.generic.item(value))
    elif issubclass(kind, enum.Enum):
        text = str(vars(value).get("_name_"))
    elif issubclass(kind, (*CONTAINERS, set, frozenset)):
        text += f" of {length_of_container(value)}"
    elif kind is types.FunctionType:
        text, checksum = f"the function {value.__name__}", value.__code__.co_firstlineno
    elif kind in (np.ndarray, torch.Tensor, torch.nn.Parameter):
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape, and some dtypes can't be read
            text, checksum = f"an array of shape {tuple(value.shape)}", _checksum(repr(_first_elements(value)))
    may_be_a_cache = member.step == "item" or str(member.key).startswith("_")
    is_number = member.depth == 1 and kind in (bool, int, float)
    return _Value(one_line(cut(text, _LONGEST_SHOWN)), checksum ^ _checksum(text), may_be_a_cache, is_number)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _first_elements(array: Any) -> Any:
    """None if they are not in ordinary memory: reading a mapped file that was cut short would kill the process."""
    if isinstance(array, np.ndarray):
        base: Any = array
        while isinstance(base, np.ndarray):
            base = np.ndarray.base.__get__(base)
        is_readable = not isinstance(base, (mmap.mmap, memoryview, torch.Tensor)) and not array.dtype.hasobject
        return array.flat[:_ELEMENTS_READ].tobytes() if is_readable else None
    if array.device.type != "cpu" or array.layout is not torch.strided or array.is_quantized:
        return None
    if not (array.is_contiguous() and torch_internals.owns_its_memory(array)):
        return None
    return array.detach().view(-1)[:_ELEMENTS_READ].tolist()
