"""A token for each object that has a cached method, which its copies in the workers have too.

It must be given before any worker starts, so it is given as the object is made. It is kept outside the object, since a
copy that the program makes is another object.
"""

from __future__ import annotations

import inspect
import multiprocessing.context
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable

_tokens: dict[int, tuple[str, weakref.ref[Any]]] = {}  # by the object's id


def token_of(owner: Any) -> str:
    known = _tokens.get(id(owner))
    return _give(owner, os.urandom(8).hex()) if known is None else known[0]


def _give(owner: Any, token: str) -> str:
    number, tokens = id(owner), _tokens
    try:
        tokens[number] = token, weakref.ref(owner, lambda _: tokens.pop(number, None))
    except TypeError:
        text = f"a {type(owner).__name__} can't have a cached method. Add '__weakref__' to its __slots__."
        raise TypeError(text) from None
    if type(owner) not in ForkingPickler._extra_reducers:  # type: ignore[attr-defined]
        ForkingPickler.register(type(owner), _reduce)
    return token


def _reduce(owner: Any) -> Any:
    make, arguments, *rest = reduced = owner.__reduce_ex__(4)
    is_for_a_worker = multiprocessing.context.get_spawning_popen() is not None
    return (_rebuild, (token_of(owner), make, arguments), *rest) if is_for_a_worker else reduced


def _rebuild(token: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    _give(owner := make(*arguments), token)
    return owner


class _New:
    """A class's `__new__`. Tools that read the class's signature still get that of its `__init__`."""

    def __init__(self, kind: Any) -> None:
        self.listeners: list[Callable[[Any], None]] = []
        self._kind, self._own = kind, vars(kind).get("__new__") and kind.__new__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._own or self._kind.__init__)

    def __call__(self, kind: Any, /, *arguments: Any, **options: Any) -> Any:
        make = self._own or super(self._kind, kind).__new__
        token_of(owner := make(kind) if make is object.__new__ else make(kind, *arguments, **options))
        for listener in self.listeners:
            listener(owner)
        return owner


def watch(kind: Any, listener: Callable[[Any], None]) -> None:
    """`listener` is given each new object."""
    if "__new__" not in vars(kind) or not isinstance(kind.__new__, _New):
        kind.__new__ = staticmethod(_New(kind))
    kind.__new__.listeners.append(listener)
