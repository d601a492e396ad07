"""Whether a subclass of torch's DataLoader iterates in a way that can be protected."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from .._trainer.reporter import logger

_named: weakref.WeakSet[type] = weakref.WeakSet()


def can_protect(kind: type) -> bool:
    """If not, a warning names the class, once."""
    theirs = [each for each in kind.__mro__ if not each.__module__.startswith(("torch.", "robustloader.", "builtins"))]
    if all(map(_defers_to_torch, theirs)):
        return True
    if kind not in _named:
        _named.add(kind)
        logger.warning(
            "%s.%s has an iterator of its own, so robustloader can't protect it. It works as before.",
            kind.__module__,
            kind.__qualname__,
        )
    return False


def _defers_to_torch(kind: type) -> bool:
    """Going by the names that its code uses. timm, for one, has called `__iter__` from `__init__`."""
    methods = vars(kind)
    if "_get_iterator" in methods and "_get_iterator" not in _names_in(methods["_get_iterator"]):
        return False
    return "__iter__" not in methods or any(
        {"__iter__", "_get_iterator"} & _names_in(each) for each in methods.values()
    )


def _names_in(function: Any) -> set[str]:
    if inspect.isfunction(function):
        function = inspect.unwrap(function)
    code = getattr(function, "__code__", function)
    if not inspect.iscode(code):
        return set()
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if inspect.iscode(each)))
