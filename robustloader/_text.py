"""Turning users' objects into text that is safe to log."""

from __future__ import annotations

import itertools
import re
import reprlib
from pathlib import PurePath
from typing import Any, Iterable

_OWN_FRAME = re.compile(r'^  File "[^"\n]*robustloader[/\\]_.*\n(?:    .*\n)*', re.MULTILINE)
# As a `Path`, a URL has only one slash there.
_PASSWORD = re.compile(r"(?:(?<=://)|(?<=:/)(?=[^/:\s]+:))(?:[^\s/?@:]{0,200}:(?!\d+/)[^\s@]{0,200}|[^\s/?@]{1,200})@")
# Libraries also quote a URL with no host, or with spaces in it. So any "?name=" begins a query.
_QUERY = re.compile(
    r"(?:(://[^\s?:]{0,1000}(?::\d+[^\s?:]{0,1000})?)\?|\?(?=[^\s?=]{1,200}=))(?!\.\.\.)\S+(?: [^\s&]{0,200}&\S+)*"
)
_AFTER_A_URL = "'\")]}>,.:;"


def without_secrets(text: str) -> str:
    """The text with no password or query in any URL."""
    text = _PASSWORD.sub("...@", text) if "@" in text else text
    return _QUERY.sub(_without_query, text) if "?" in text else text


def _without_query(match: re.Match[str]) -> str:
    return f"{match[1] or ''}?...{match[0][len(match[0].rstrip(_AFTER_A_URL)) :]}"


def show_place(place: str) -> str:
    """A path or a URL that stands alone. A file's name may look like a query, and must stay as it is."""
    if ":/" not in place:
        return place
    address, mark, query = _PASSWORD.sub("...@", place).partition("?")
    return address + mark + (query if query.startswith("...") else "..." * bool(query))


def show_file(path: str) -> str:
    return _printable(show_place(path))


class _KeyRepr(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(without_secrets(show_place(text)), level)  # before its middle is cut out

    def repr_instance(self, key: Any, level: int) -> str:
        try:
            is_a_place = isinstance(key, (bytes, PurePath))
            return cut(without_secrets(show_place(repr(key)) if is_a_place else repr(key)), self.maxother)
        except Exception:
            return super().repr_instance(key, level)


_keys = _KeyRepr()
_keys.maxstring = _keys.maxother = 200


def one_line(text: str, limit: int = 1000) -> str:
    """The text with line breaks and terminal escapes spelled out, cut to `limit` characters."""
    text = without_secrets(text)
    return _printable(text if len(text) <= limit else text[:limit] + "...")


def cut(text: str, limit: int) -> str:
    """Drop the middle of a text that is too long: a traceback matters most at its ends."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def lines(text: str) -> str:
    """The text with its line breaks, and with terminal escapes spelled out."""
    return "\n".join(map(_printable, without_secrets(text).rstrip("\n").split("\n")))


def users_frames(traceback: str) -> str:
    """Like `lines`, without this package's frames, unless there are no others."""
    rest = _OWN_FRAME.sub("", traceback)
    return lines(rest if '  File "' in rest else traceback)


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show_key(key: object) -> str:
    return one_line(_keys.repr(key))


def show_keys(keys: Iterable[Any], most: int = 8) -> str:
    """A short list such as "7, 900-1199 and 12 more"."""
    keys = [key.item() if getattr(key, "shape", None) == () else key for key in keys]
    numbers = sorted({key for key in keys if type(key) is int})
    runs = [[key for _, key in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    runs += ([key] for key in keys if type(key) is not int)
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else show_key(run[0]) for run in runs[:most])
    return f"{shown} and {sum(map(len, runs[most:]))} more" if len(runs) > most else shown


def show_error(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<its __str__ raised>"
    name = type(error).__name__
    return one_line(f"{name}: {message}" if message else name)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(number: float) -> str:
    for unit, name in ((1, "B"), (2**10, "KiB"), (2**20, "MiB"), (2**30, "GiB")):
        if abs(number) < 999.5 * unit:  # more would print as 1e+03
            return f"{number / unit:.3g} {name}"
    return f"{number / 2**40:.3g} TiB"
