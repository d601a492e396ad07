"""What must happen when this process forks, whoever forks it."""

from __future__ import annotations

import os
import weakref
from typing import Callable, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_CAN_FORK = hasattr(os, "register_at_fork")
_T = TypeVar("_T", bound=_Closable)
_private: weakref.WeakSet[_Closable] = weakref.WeakSet()
_started = _finished = 0


def keep_from_children(resource: _T) -> _T:
    """Have each forked child close its copy, which would otherwise keep the other end from seeing end of file."""
    _private.add(resource)
    return resource


def mark() -> int:
    """A value for `forked_since`."""
    return _finished


def forked_since(earlier_mark: int) -> bool:
    """Whether this process has forked since `mark()` returned that value. A fork in progress counts."""
    return _started != earlier_mark


def _before() -> None:
    global _started
    _started += 1


def _in_parent() -> None:
    global _finished
    _finished += 1


def _in_child() -> None:
    global _finished
    _finished = _started
    inherited = list(_private)
    _private.clear()
    for resource in inherited:
        resource.close()


def in_each_child(action: Callable[[], object]) -> None:
    if _CAN_FORK:
        os.register_at_fork(after_in_child=action)


if _CAN_FORK:
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
