"""The options that robustloader adds to torch's, and their checks."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Callable

from ._text import show_key


@dataclass(frozen=True)
class Options:
    """The checked options, less the user's callbacks, so that any process can be sent them."""

    on_error: str
    max_bad: int | float | None
    retries: int
    sample_timeout: float | str | None
    recovery_timeout: float


def read_options(loader: Any) -> Options:
    """Check the loader's attributes, which users may change between epochs."""
    for name, (accepts, forms) in _RULES.items():
        value = getattr(loader, name)
        if not accepts(value):
            raise ValueError(f"{name} must be {forms}, not {show_key(value)}")
    return Options(
        on_error=loader.on_error,
        max_bad=_plain(loader.max_bad),
        retries=int(loader.retries),
        sample_timeout=_plain(loader.sample_timeout),
        recovery_timeout=float(loader.recovery_timeout),
    )


def _plain(value: Any) -> Any:
    """numpy's numbers as Python's."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def _is_number(value: Any, low: float, high: float = math.inf) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= float(value) <= high


def _is_count(value: Any) -> bool:
    return _is_number(value, 0) and isinstance(value, numbers.Integral)


def _is_duration(value: Any) -> bool:
    return _is_number(value, 0) and value > 0


def _is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value in words


_CALLBACK = (lambda value: value is None or callable(value), "a function of one argument, or None")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "on_error": (
        lambda value: _is_word(value, "replace", "skip", "raise"),
        '"replace", "skip" or "raise"',
    ),
    "max_bad": (
        lambda value: value is None or _is_count(value) or _is_number(value, 0, 1),
        "a count (an int, 0 or more), a share of the epoch (a float from 0 to 1), or None for no limit",
    ),
    "retries": (_is_count, "an int, 0 or more"),
    "validate": _CALLBACK,
    "sample_timeout": (
        lambda value: value is None or _is_word(value, "auto") or _is_duration(value),
        '"auto", a number of seconds above 0, or None for no limit',
    ),
    "recovery_timeout": (lambda value: _is_number(value, 0), "a number of seconds, 0 or more"),
    "on_event": _CALLBACK,
}
