"""Telling whether two keys are the same sample, when a key can be any object."""

from __future__ import annotations

import pickle
from typing import Any, Hashable, Sequence

_THEIR_OWN_IDENTITY = frozenset({int, str})


def identify_all(keys: Sequence[Any]) -> Sequence[Hashable]:
    """`identify` for each key, skipping the calls when all keys are ints or strings."""
    return keys if _THEIR_OWN_IDENTITY.issuperset(map(type, keys)) else list(map(identify, keys))


def identify(key: Any) -> Hashable:
    """A hashable value that is equal for keys with the same content."""
    kind: Any = type(key)
    if kind is int or kind is str:
        return key  # type: ignore[no-any-return]
    if hasattr(kind, "tolist"):  # tensors hash by identity, and arrays not at all
        return identify(key.tolist())
    if isinstance(key, (list, tuple)):
        return tuple(map(identify, key))
    if isinstance(key, dict):
        return frozenset((name, identify(value)) for name, value in key.items())
    if kind.__hash__ is not object.__hash__:
        try:
            hash(key)
        except TypeError:
            pass
        else:
            return key  # type: ignore[no-any-return]
    try:
        return kind, pickle.dumps(key)
    except Exception:
        return kind, repr(key)
