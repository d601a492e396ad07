"""The options that robustloader adds to torch's, and their checks."""

from __future__ import annotations

import math
import numbers
import os
import re
from dataclasses import dataclass
from typing import Any, Callable

from .._text import show_key
from .batch_rules import RULES, BatchRules

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b|bytes)?")


@dataclass(frozen=True)
class Options:
    """The validated options, without the user's callbacks, so that they can be sent to any process."""

    on_error: str
    max_bad: int | float | None
    retries: int
    sample_timeout: float | str | None
    recovery_timeout: float
    memory_budget: int | str | None  # bytes, or "auto"
    stream_recovery: str
    checks: str | None
    seeding: str
    autotune: bool
    max_workers: int
    overlap_epochs: bool

    @property
    def rules(self) -> BatchRules:
        return RULES[self.on_error]

    @property
    def seeds_samples(self) -> bool:
        return self.seeding == "sample" or self.autotune or self.overlap_epochs

    @property
    def budget_bytes(self) -> int | None:
        return self.memory_budget if isinstance(self.memory_budget, int) else None


def read_options(loader: Any) -> Options:
    """Check the loader's attributes, which users may change between epochs."""
    for name in _RULES:
        if (problem := problem_with(name, getattr(loader, name))) is not None:
            raise ValueError(f"{name} {problem}")
    return Options(
        on_error=loader.on_error,
        max_bad=_plain(loader.max_bad),
        retries=int(loader.retries),
        sample_timeout=_plain(loader.sample_timeout),
        recovery_timeout=float(loader.recovery_timeout),
        memory_budget=bytes_in(loader.memory_budget) or loader.memory_budget,
        stream_recovery=loader.stream_recovery,
        checks=loader.checks,
        seeding=loader.seeding,
        autotune=loader.autotune,
        max_workers=int(loader.max_workers),
        overlap_epochs=loader.overlap_epochs,
    )


def error_classes(raise_on: Any) -> tuple[type[BaseException], ...]:
    return () if raise_on is None else tuple(raise_on) if isinstance(raise_on, (tuple, list, set)) else (raise_on,)


def problem_with(name: str, value: Any) -> str | None:
    accepts, forms = _RULES[name]
    return None if accepts(value) else f"must be {forms}, not {show_key(value)}"


def _plain(value: Any) -> Any:
    """Convert numpy numbers to Python numbers."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def bytes_in(value: Any) -> int | None:
    """GB is decimal and GiB binary. A bare G is binary, as it is for Slurm, Docker and cgroups."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, suffix = match.groups()
        value = float(number) * (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    return int(value) if _is_number(value, 1) and math.isfinite(value) else None


def _is_number(value: Any, low: float, high: float = math.inf) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= float(value) <= high


def _is_count(value: Any) -> bool:
    return _is_number(value, 0) and isinstance(value, numbers.Integral)


def _is_duration(value: Any) -> bool:
    return _is_number(value, 0) and value > 0


def _is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value in words


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(path := os.fsdecode(value)) and "\0" not in path


_CALLBACK = (lambda value: value is None or callable(value), "a function of one argument, or None")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "on_error": (
        lambda value: _is_word(value, *RULES),
        '"auto", "replace", "skip" or "raise"',
    ),
    "max_bad": (
        lambda value: value is None or _is_count(value) or _is_number(value, 0, 1),
        "a count (an int, 0 or more), a share of the epoch (a float from 0 to 1), or None for no limit",
    ),
    "retries": (_is_count, "an int, 0 or more"),
    "raise_on": (
        lambda value: all(isinstance(each, type) and issubclass(each, BaseException) for each in error_classes(value)),
        "an exception class, or a tuple of them",
    ),
    "validate": _CALLBACK,
    "sample_timeout": (
        lambda value: value is None or _is_word(value, "auto") or _is_duration(value),
        '"auto", a number of seconds above 0, or None for no limit',
    ),
    "recovery_timeout": (lambda value: _is_number(value, 0), "a number of seconds, 0 or more"),
    "memory_budget": (
        lambda value: value is None or _is_word(value, "auto") or bytes_in(value) is not None,
        '"auto", a number of bytes, text such as "512MiB", "8G" or "1.5 gb", or None for no action',
    ),
    "stream_recovery": (
        lambda value: _is_word(value, "auto", "replay", "restart", "raise"),
        '"auto", "replay", "restart" or "raise"',
    ),
    "checks": (
        lambda value: value is None or _is_word(value, "warn", "raise"),
        '"warn", "raise", or None for no checks',
    ),
    "seeding": (lambda value: _is_word(value, "worker", "sample"), '"worker" or "sample"'),
    "autotune": (lambda value: isinstance(value, bool), "True or False"),
    "overlap_epochs": (lambda value: isinstance(value, bool), "True or False"),
    "max_workers": (lambda value: _is_count(value) and value > 0, "an int, 1 or more"),
    "lockstep": (
        lambda value: isinstance(value, bool) or any(kind.__name__ == "ProcessGroup" for kind in type(value).__mro__),
        "True, False, or a torch.distributed process group that this rank is in",
    ),
    "log_dir": (lambda value: value is None or _is_path(value), "the path of a folder, or None"),
    "on_event": _CALLBACK,
}
