"""One JSON object to a line, read from files that were cut short, edited or damaged."""

from __future__ import annotations

import io
import itertools
import json
import numbers
import os
import re
from pathlib import PurePath
from typing import Any, Iterator, NamedTuple

from .._faults.keys import identify, public_key
from .._text import one_line, show_key

LONGEST_LINE = 256 << 10  # characters
DEEPEST = 32
_LONGEST_SKIP = 256  # times the longest line, after which the rest of the file is given up
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?$)')
_BRACKET = re.compile(r"[\[\]{}]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_LONGEST = 16 << 10  # characters
_PLAIN = (int, str, float, bool, type(None))


class Problem(NamedTuple):
    path: str
    line: int | None
    text: str

    def __str__(self) -> str:
        return f"{one_line(self.path)}{'' if self.line is None else f':{self.line}'}: {self.text}"


class Damaged(ValueError):
    """One line can't be used."""


class Refused(Exception):
    """The rest of a file can't be used."""

    def __init__(self, path: str, line: int | None, text: str) -> None:
        self.problem = Problem(path, line, text)
        super().__init__(str(self.problem))


def dump(record: Any) -> str:
    """One line of JSON. Non-ASCII letters stay readable, and control characters are escaped."""
    text = _ENCODER.encode(record)
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def read(path: str, is_appended_to: bool = True) -> Iterator[tuple[int, str]]:
    """The non-blank lines, with their numbers. A line that is too long is truncated.

    If the file is appended to, an incomplete last line is normal, and is skipped.
    """
    try:
        if not os.path.isfile(path):  # opening a pipe would block
            raise Refused(path, None, "it is not a file")
        with open(path, "rb") as raw, _as_text(raw) as file:
            for number in itertools.count(1):
                line = file.readline(LONGEST_LINE + 1)
                if not line:
                    return
                if line[-1] != "\n" and len(line) > LONGEST_LINE:
                    _skip_rest(file, path, number)
                    yield number, line
                elif text := line.strip("\ufeff\0 \t\n"):
                    if is_appended_to and line[-1] != "\n" and _is_cut_off(text):
                        return
                    yield number, text
    except OSError as error:
        raise Refused(path, None, f"it can't be read: {error.strerror}") from None


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    # PowerShell and Notepad can save UTF-16. Only a byte-order mark counts: from more than two bytes, or without
    # a mark, `detect_encoding` would take a UTF-8 file that starts with zeroed bytes for UTF-16 or UTF-32.
    if json.detect_encoding(raw.peek(2)[:2]) == "utf-16":
        return io.TextIOWrapper(raw, "utf-16", "replace")
    return io.TextIOWrapper(raw, "utf-8", "surrogateescape")


def _skip_rest(file: io.TextIOWrapper, path: str, number: int) -> None:
    for _ in range(_LONGEST_SKIP):
        if file.readline(LONGEST_LINE)[-1:] in ("", "\n"):
            return
    raise Refused(path, number, f"the line is far longer than the limit of {LONGEST_LINE} characters")


def _depths(text: str) -> Iterator[int]:
    return itertools.accumulate(1 if each in "[{" else -1 for each in _BRACKET.findall(_STRING.sub("", text)))


def _is_cut_off(text: str) -> bool:
    """Whether the line is incomplete, rather than complete but malformed, which must be reported."""
    return text.startswith("{") and min(_depths(text)) > 0 and max(_depths(text)) <= DEEPEST


def parse(text: str) -> dict[str, Any]:
    if len(text) > LONGEST_LINE:
        raise Damaged(f"the line is longer than the limit of {LONGEST_LINE} characters")
    if text.count("[") + text.count("{") > DEEPEST and max(_depths(text), default=0) > DEEPEST:
        raise Damaged(f"the line is nested deeper than the limit of {DEEPEST} levels")
    if not text.isascii() and _UNDECODED.search(text):
        raise Damaged("the line is not UTF-8")
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise Damaged(f"the line is not JSON, at column {error.colno}") from None
    except ValueError:
        raise Damaged("the line has a number that is too long") from None
    if not isinstance(record, dict):
        raise Damaged("the line is not a JSON object")
    return record


def field(record: dict[str, Any], name: str, *kinds: type, default: Any = ...) -> Any:
    value = record.get(name)
    if type(value) in kinds:
        return value
    if value is None and default is not ...:
        return default
    raise Damaged(f'"{name}" is missing' if value is None else f'"{name}" can\'t be {show_key(value)}')


def check_version(record: dict[str, Any], newest: int, path: str, line: int) -> None:
    version = field(record, "version", int)
    if version > newest:
        text = f"it has format version {show_key(version)}, and this robustloader reads up to {newest}: upgrade it"
        raise Refused(path, line, text)
    if version < 1:
        raise Damaged(f'"version" can\'t be {show_key(version)}')


class Unstorable(ValueError):
    """Converts a sample's key to and from JSON, if it survives the round trip."""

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
