"""Signatures for `__init__` methods that pass their `*args` on to the base class."""

from __future__ import annotations

import inspect
from typing import Any, Callable, TypeVar

_Init = TypeVar("_Init", bound=Callable[..., None])
_Parameter = inspect.Parameter


def extends(base_init: Any) -> Callable[[_Init], _Init]:
    """List the base's parameters too. Lightning names the positional arguments by the signature, to replace some."""

    def decorate(init: _Init) -> _Init:
        *own, the_rest = inspect.signature(init).parameters.values()
        inherited = [each for each in inspect.signature(base_init).parameters.values() if each.kind != the_rest.kind]
        added = [each for each in own if each.kind == _Parameter.KEYWORD_ONLY]
        init.__signature__ = inspect.Signature([*inherited, *added, the_rest])  # type: ignore[attr-defined]
        return init

    return decorate
