"""Whether a subclass of torch's DataLoader iterates in a way that can be protected."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from .._observe.reporter import logger
from . import streaming_loaders

_named: weakref.WeakSet[type] = weakref.WeakSet()


def can_protect(loader: Any, by_patch: bool) -> bool:
    """Whether the loader can be protected. If it can't, a warning names its class, once."""
    kind = type(loader)
    theirs = [each for each in kind.__mro__ if not each.__module__.startswith(("torch.", "robustloader.", "builtins"))]
    if streaming_loaders.is_plain_litdata(loader):
        theirs = [
            each for each in theirs if each is not streaming_loaders.litdatas_class() and "_wraps" not in vars(each)
        ]
    # An explicit `DataLoader.method(self)` call bypasses the base class that `wrap` inserts; `super()` doesn't.
    ways_up = {"super", "DataLoader"} if by_patch else {"super"}
    is_bound = not by_patch and any(map(inspect.isgenerator, vars(loader).values()))
    if not is_bound and all(_defers_to_torch(each, ways_up) for each in theirs):
        return True
    if kind not in _named:
        _named.add(kind)
        logger.warning(
            "%s.%s has an iterator of its own, so robustloader can't protect it. It works as before.",
            kind.__module__,
            kind.__qualname__,
        )
    return False


def _defers_to_torch(kind: type, ways_up: set[str]) -> bool:
    """Whether the class iterates through torch's code, judged by the names that its methods use.

    All methods count: timm, for one, has called `__iter__` from `__init__`.
    """
    uses = {name: _names_in(method) for name, method in vars(kind).items()}
    if "_get_iterator" in uses and not ("_get_iterator" in uses["_get_iterator"] and uses["_get_iterator"] & ways_up):
        return False
    return "__iter__" not in uses or any(
        "_get_iterator" in names or ("__iter__" in names and names & {"super", "DataLoader"}) for names in uses.values()
    )


def _names_in(function: Any) -> set[str]:
    if inspect.isfunction(function):
        function = inspect.unwrap(function)
    code = getattr(function, "__code__", function)
    if not inspect.iscode(code):
        return set()
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if inspect.iscode(each)))
