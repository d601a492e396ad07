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

from torch.utils.data import get_worker_info

flocks: dict[str, Flock] = {}  # by the name of a cached method's cache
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


class Flock:
    """The objects of one cached method. No call can reach a dead one's entries, and only `clear` can free them."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self._clear = clear
        self._living: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._dead = 0  # since the last `clear`

    def living(self) -> dict[str, Any]:
        """By token."""
        return dict(self._living.items())

    def add(self, owner: Any) -> None:
        if get_worker_info() is None:
            weakref.finalize(owner, self._note_death, token_of(owner), os.getpid()).atexit = False
            self._living[token_of(owner)] = owner

    def _note_death(self, token: str, pid: int) -> None:
        self._living.pop(token, None)
        self._dead += 1
        if self._dead >= len(self._living) and pid == os.getpid():
            self._dead = 0
            self._clear()


class _New:
    """A class's `__new__`. Tools that read the class's signature still get that of its `__init__`."""

    def __init__(self, kind: Any) -> None:
        self.flocks: list[Flock] = []
        self._kind, self._own = kind, vars(kind).get("__new__") and kind.__new__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._own or self._kind.__init__)

    def __call__(self, kind: Any, /, *arguments: Any, **options: Any) -> Any:
        make = self._own or super(self._kind, kind).__new__
        token_of(owner := make(kind) if make is object.__new__ else make(kind, *arguments, **options))
        for flock in self.flocks:
            flock.add(owner)
        return owner


def watch(kind: Any, name: str, clear: Callable[[], None]) -> None:
    """From now on, each new object of this class joins the flock of that name."""
    if "__new__" not in vars(kind) or not isinstance(kind.__new__, _New):
        kind.__new__ = staticmethod(_New(kind))
    kind.__new__.flocks.append(flocks.setdefault(name, Flock(clear)))
