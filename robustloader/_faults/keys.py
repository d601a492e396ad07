"""Telling whether two keys are the same sample, when a key can be any object."""

from __future__ import annotations

import hashlib
import operator
import pickle
from pathlib import PurePath
from typing import Any, Hashable, Sequence

from .._text import show_place


def public_key(key: Any) -> Any:
    """The key as files have it: a URL loses its password and query, and gains a digest of the whole."""
    if isinstance(key, (str, bytes, PurePath)):
        whole = key.decode("latin-1") if isinstance(key, bytes) else str(key)
        if (text := show_place(whole)) == whole:
            return key
        return f"{text}#{hashlib.blake2b(whole.encode(errors='backslashreplace'), digest_size=12).hexdigest()}"
    if not isinstance(key, (list, tuple, dict)):
        return key
    parts = key.values() if isinstance(key, dict) else key
    public = list(map(public_key, parts))
    if all(map(operator.is_, public, parts)):
        return key
    return dict(zip(key, public)) if isinstance(key, dict) else public if isinstance(key, list) else tuple(public)


def identify_all(keys: Sequence[Any]) -> Sequence[Hashable]:
    """`identify` for each key, skipping the calls when all keys are ints."""
    return keys if {int}.issuperset(map(type, keys)) else list(map(identify, keys))


def identify(key: Any, whole: bool = False) -> Hashable:
    """A hashable value that is equal for keys with the same content, and unless `whole`, for a key's public form."""
    kind: Any = type(key)
    if kind is int:
        return key  # type: ignore[no-any-return]
    if kind is str:
        return key if whole else public_key(key)  # type: ignore[no-any-return]
    if hasattr(kind, "tolist"):  # tensors hash by identity, and arrays not at all
        return identify(key.tolist(), whole)
    if isinstance(key, (list, tuple)):
        return tuple([identify(part, whole) for part in key])
    if isinstance(key, dict):
        return frozenset((name, identify(value, whole)) for name, value in key.items())
    if kind.__hash__ is not object.__hash__:
        try:
            hash(key)
        except TypeError:
            pass
        else:
            return key if whole else public_key(key)  # type: ignore[no-any-return]
    try:
        return kind, pickle.dumps(key)
    except Exception:
        return kind, repr(key)
