"""Walking through what a dataset holds, in bounded time and without running any of the user's code.

Only types, `__dict__`s, slots and the built-in containers' own methods are used, so no property, `__getattr__` or
`__iter__` of the user's runs.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import itertools
import logging
import types
from collections import deque
from typing import Any, Iterable, Iterator, Mapping, Tuple

import numpy as np
import torch

from .generator_states import GENERATOR_TYPES
from .surroundings import is_users_file

SCALARS = (str, bytes, int, float, complex, type(None), np.generic)
CONTAINERS = (dict, list, tuple, deque)
FILE: type = io.FileIO.__mro__[-2]  # unlike `io.IOBase`, testing for it runs no hook of an abstract class

_MOST_MEMBERS = 4000
_DEEPEST = 14  # a requests.Session keeps its sockets at 11
_MOST_ITEMS = 64  # a longer container is data, and only its first items are looked at
_ITEMS_OF_DATA = 8
_MOST_ATTRIBUTES = 256
_CLOSED: tuple[Any, ...] = (
    *(*SCALARS, *GENERATOR_TYPES, FILE, np.ndarray, torch.Tensor, set, frozenset, type, logging.Logger),
    *(logging.Handler, types.ModuleType, types.GeneratorType, types.FrameType, types.CodeType, types.TracebackType),
)
_PLAIN_PACKAGES = ("builtins", "abc", "typing", "collections", "torch", "numpy")
_PLAIN_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_Part = Tuple[str, Any, Any, Any]  # the step, key, value and holder of a `Member`


class Member:
    """A value, and where it was found."""

    __slots__ = ("depth", "holder", "key", "parent", "step", "value")

    def __init__(self, value: Any, parent: Member | None, step: str, key: Any, holder: Any = None) -> None:
        self.value = value
        self.parent = parent
        self.step = step  # "attribute", "item", "global", "captured" or "inner"; a root is a "global"
        self.key = key
        self.holder = holder  # the dict or list that has it under `key`, if it can be replaced there
        self.depth: int = 0 if parent is None else parent.depth + 1

    @property
    def path(self) -> str:
        """Such as `dataset.transforms[2].rng`. It is the same in every process."""
        if self.parent is None:
            return str(self.key)
        if self.step == "attribute":
            return f"{self.parent.path}.{self.key}"
        if self.step == "item":
            return f"{self.parent.path}[{self.key!r}]"
        if self.step == "inner":
            return f"{self.parent.path}<{self.key}>"
        return f"{self.key} ({self.step} variable used by {self.parent.path})"


def members(roots: Mapping[str, Any], with_scalars: bool = False) -> Iterator[Member]:
    """Breadth first. An object that is held in several places comes once, from the nearest."""
    waiting = deque(Member(value, None, "global", name) for name, value in roots.items())
    seen: dict[int, Any] = {}
    classes: dict[int, _ClassFacts] = {}
    room = _MOST_MEMBERS
    while waiting:
        member = waiting.popleft()
        value, kind = member.value, type(member.value)
        if issubclass(kind, SCALARS):
            yield member
            continue
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield member
        if room <= 0 or member.depth >= _DEEPEST or issubclass(kind, _CLOSED):
            continue
        if id(kind) not in classes:
            classes[id(kind)] = _ClassFacts(kind)
        for step, key, part, holder in classes[id(kind)].parts_of(value):
            room -= 1
            if with_scalars or type(type(part)) is not type or type(part) not in _PLAIN_SCALARS:
                waiting.append(Member(part, member, step, key, holder))


def attributes_of(value: Any) -> dict[str, Any]:
    found = {}
    with contextlib.suppress(AttributeError, TypeError):  # bypasses the object's own __getattr__
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def has_method(value: Any, *names: str) -> bool:
    return any(name in vars(kind) for kind in type(value).__mro__ for name in names)


def is_dataset_like(value: Any) -> bool:
    """Whether its own class, and not a built-in container or array, gives it items."""
    kind = type(value)
    return not issubclass(kind, (*_CLOSED, *CONTAINERS)) and has_method(value, "__getitem__", "__iter__")


def length_of_container(container: Any) -> int:
    base: Any = next(base for base in (*CONTAINERS, set, frozenset) if issubclass(type(container), base))
    return int(base.__len__(container))


def first_items(container: Any, most: int) -> list[Any]:
    """Pairs for a dict."""
    base: Any = next(base for base in (*CONTAINERS, set, frozenset) if issubclass(type(container), base))
    return list(itertools.islice(dict.items(container) if base is dict else base.__iter__(container), most))


def functions_of(kind: type) -> Iterator[types.FunctionType]:
    for base in kind.__mro__:
        if not _is_plain(base):
            for each in list(vars(base).values()):
                function: Any = each.fget if type(each) is property else each
                function = function.__func__ if type(function) in (staticmethod, classmethod) else function
                if type(function) is types.FunctionType:
                    yield function


def names_in(code: types.CodeType) -> Iterator[str]:
    """The names of the globals and attributes that the code uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from names_in(constant)


def _is_plain(kind: type) -> bool:
    return str(vars(kind).get("__module__", "builtins")).partition(".")[0] in _PLAIN_PACKAGES


def _globals_used_by(functions: Iterable[types.FunctionType]) -> Iterator[_Part]:
    """Only for the user's own code: a library's globals, such as its generator of file names, are its own affair."""
    for function in functions:
        if is_users_file(function.__code__.co_filename):
            scope = function.__globals__
            yield from (("global", name, scope[name], scope) for name in names_in(function.__code__) if name in scope)


class _ClassFacts:
    """How to take apart the instances of one class."""

    def __init__(self, kind: type) -> None:
        self._dict: Any = None
        self._slots: dict[str, Any] = {}
        self._shared: list[_Part] = []  # the class's own attributes
        for base in kind.__mro__:
            for name, each in list(vars(base).items()):
                if name == "__dict__":
                    if type(each) in (types.GetSetDescriptorType, types.MemberDescriptorType):
                        self._dict = self._dict or each
                elif type(each) is types.MemberDescriptorType and "__slots__" in vars(base):
                    self._slots[name] = each
                elif not (_is_plain(base) or str(name).startswith(("__", "_abc_")) or has_method(each, "__get__")):
                    self._shared.append(("attribute", name, each, None))
        self._used = list(_globals_used_by(functions_of(kind)))  # given with the first instance only

    def parts_of(self, value: Any) -> Iterator[_Part]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from _parts_of_function(value)
            return
        if issubclass(kind, CONTAINERS):
            yield from _items_of(value)
        own = self._dict.__get__(value) if self._dict is not None else {}
        for name, part in first_items(own, _MOST_ATTRIBUTES):
            if type(name) is str:
                yield "attribute", name, part, own
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):
                yield "attribute", name, slot.__get__(value), None
        yield from (part for part in self._shared if part[1] not in own)
        used, self._used = self._used, []
        yield from used
        if kind in (types.MethodType, types.BuiltinMethodType):
            yield "attribute", "__self__", value.__self__, None
        elif not (own or self._slots or issubclass(kind, CONTAINERS)) or issubclass(kind, functools.partial):
            # Written in C, as pandas's blocks are.
            inner = (part for part in gc.get_referents(value)[:_MOST_ITEMS] if part is not own)
            yield from (("inner", index, part, None) for index, part in enumerate(inner))


def _parts_of_function(function: types.FunctionType) -> Iterator[_Part]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            yield "captured", name, cell.cell_contents, None
    yield "attribute", "__defaults__", function.__defaults__, None
    yield from _globals_used_by([function])


def _items_of(container: Any) -> Iterator[_Part]:
    is_dict = issubclass(type(container), dict)
    items = first_items(container, _MOST_ITEMS)
    if length_of_container(container) > _MOST_ITEMS and not is_dataset_like(items[0][1] if is_dict else items[0]):
        del items[_ITEMS_OF_DATA:]
    holder = container if type(container) in (dict, list) else None
    for index, item in enumerate(items):
        if not is_dict:
            yield "item", index, item, holder
        elif type(item[0]) in (str, int):
            yield "item", item[0], item[1], holder
        else:
            yield "inner", index, item[1], None
