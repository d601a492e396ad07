"""Converts a sample's key to and from JSON, if it survives the round trip."""

from __future__ import annotations

import json
import numbers
from pathlib import PurePath
from typing import Any

from .._faults.keys import identify, public_key
from .._text import show_key
from .json_lines import DEEPEST, Damaged, dump

_LONGEST = 16 << 10  # characters
_PLAIN = (int, str, float, bool, type(None))


class Unstorable(ValueError):
    pass


def encode(key: Any) -> Any:
    if type(key) is int and key.bit_length() <= 64:  # the usual case, which needs no trial
        return key
    try:
        encoded = _encode(public_key(key), 0)
        text = dump(encoded)
        if len(text) <= _LONGEST and identify(decode(json.loads(text))) == identify(key):
            return encoded
    except Exception:  # a key's own methods may raise anything
        pass
    raise Unstorable


def _encode(key: Any, depth: int) -> Any:
    if type(key) in _PLAIN:
        return key
    if depth > DEEPEST // 4:
        raise Unstorable
    if hasattr(type(key), "tolist"):
        return _encode(public_key(key.tolist()), depth + 1)
    if isinstance(key, (list, tuple)):
        return [_encode(part, depth + 1) for part in key]
    if isinstance(key, dict):
        return {"dict": [[_encode(half, depth + 1) for half in pair] for pair in key.items()]}
    if isinstance(key, PurePath):
        return {"path": str(key)}
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if isinstance(key, numbers.Integral):
        return int(key)
    raise Unstorable


def decode(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return tuple(map(decode, encoded))
    if not isinstance(encoded, dict):
        return encoded
    try:
        ((tag, content),) = encoded.items()
        if tag == "dict":
            return {decode(name): decode(value) for name, value in content}
        if tag == "path":
            return PurePath(content)
        if tag == "bytes":
            return bytes.fromhex(content)
    except (TypeError, ValueError):
        pass
    raise Damaged(f"{show_key(encoded)} is not a key")
