"""The options that robustloader adds to torch's: each one's default, check and flag."""

from __future__ import annotations

import math
import numbers
import os
import re
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, Callable, Mapping, NamedTuple

from ._faults.batch_rules import RULES, BatchRules
from ._text import show_key

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b|bytes)?")


class Reach(IntEnum):
    """How far an option is sent. Under `spawn` the supervisor can't unpickle the user's functions and classes."""

    TRAINER = 0
    WORKERS = 1
    SUPERVISOR = 2


class Flag(NamedTuple):
    """For `robustloader run`."""

    metavar: str | None  # None for a switch
    help: str


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    forms: str  # completes "must be ..."
    flag: Flag | None = None
    reach: Reach = Reach.SUPERVISOR
    convert: Callable[[Any], Any] | None = None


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


def _error_classes(raise_on: Any) -> tuple[type[BaseException], ...]:
    return () if raise_on is None else tuple(raise_on) if isinstance(raise_on, (tuple, list, set)) else (raise_on,)


def _option(default: Any, *rule: Any, **more: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(*rule, **more)})


def _switch(help: str) -> Any:
    return _option(False, lambda value: isinstance(value, bool), "True or False", Flag(None, help))


def _callback(reach: Reach) -> Any:
    return _option(
        None, lambda value: value is None or callable(value), "a function of one argument, or None", reach=reach
    )


@dataclass(frozen=True)
class Options:
    """As the user gave them. `LoaderSpec.options` has been through `checked`, and `sent_to` the workers."""

    on_error: str = _option(
        "auto",
        lambda value: _is_word(value, *RULES),
        '"auto", "replace", "skip" or "raise"',
        Flag(
            "ACTION", "for a bad sample: replace, skip, raise, or auto (the default): replace, but raise in inference"
        ),
    )
    max_bad: int | float | None = _option(
        0.01,
        lambda value: value is None or _is_count(value) or _is_number(value, 0, 1),
        "a count (an int, 0 or more), a share of the epoch (a float from 0 to 1), or None for no limit",
        Flag("N", "the bad samples allowed in an epoch: a count, a share (default: 0.01), or none"),
        convert=_plain,
    )
    retries: int = _option(
        2, _is_count, "an int, 0 or more", Flag("N", "further tries for a sample that raises (default: 2)"), convert=int
    )
    raise_on: Any = _option(
        (),
        lambda value: all(isinstance(each, type) and issubclass(each, BaseException) for each in _error_classes(value)),
        "an exception class, or a tuple of them",
        reach=Reach.WORKERS,
        convert=_error_classes,
    )
    validate: Callable[[Any], Any] | None = _callback(Reach.WORKERS)
    sample_timeout: float | str | None = _option(
        "auto",
        lambda value: value is None or _is_word(value, "auto") or _is_duration(value),
        '"auto", a number of seconds above 0, or None for no limit',
        Flag("SECONDS", "without progress, before a worker counts as hung; or auto, or none"),
        convert=_plain,
    )
    recovery_timeout: float = _option(
        120,
        lambda value: _is_number(value, 0),
        "a number of seconds, 0 or more",
        Flag("SECONDS", "that one recovery may go without progress (default: 120)"),
        convert=float,
    )
    memory_budget: float | str | None = _option(
        "auto",
        lambda value: value is None or _is_word(value, "auto") or bytes_in(value) is not None,
        '"auto", a number of bytes, text such as "512MiB", "8G" or "1.5 gb", or None for no action',
        Flag("SIZE", "for a loader's workers together, such as 8G; or auto (the default), or none"),
        convert=lambda value: bytes_in(value) or value,
    )
    stream_recovery: str = _option(
        "auto",
        lambda value: _is_word(value, "auto", "replay", "restart", "raise"),
        '"auto", "replay", "restart" or "raise"',
        Flag("WAY", "auto (the default), replay, restart or raise"),
    )
    checks: str | None = _option(
        "warn",
        lambda value: value is None or _is_word(value, "warn", "raise"),
        '"warn", "raise", or None for no checks',
        Flag("ACTION", "for a pipeline that is seen to give wrong data: warn (the default), raise or none"),
    )
    seeding: str = _option(
        "worker",
        lambda value: _is_word(value, "worker", "sample"),
        '"worker" or "sample"',
        Flag("WAY", "worker, as in torch (the default), or sample: the same batches with any number of workers"),
    )
    autotune: bool = _switch("add and retire workers to keep the script fed")
    max_workers: int = _option(
        64,
        lambda value: _is_count(value) and value > 0,
        "an int, 1 or more",
        Flag("N", "the most workers that --autotune may give a loader (default: 64)"),
        convert=int,
    )
    overlap_epochs: bool = _switch("let workers go on into the next epoch while this one ends")
    lockstep: Any = _option(
        False,
        lambda value: isinstance(value, bool) or any(kind.__name__ == "ProcessGroup" for kind in type(value).__mro__),
        "True, False, or a torch.distributed process group that this rank is in",
        Flag(None, "end or fail all ranks on the same step"),
        reach=Reach.TRAINER,
    )
    log_dir: Any = _option(
        None,
        lambda value: value is None or _is_path(value),
        "the path of a folder, or None",
        Flag("DIR", "a folder for the event log and the saved quarantine (default: $ROBUSTLOADER_LOG_DIR)"),
        reach=Reach.TRAINER,
    )
    on_event: Callable[[Any], object] | None = _callback(Reach.TRAINER)

    @property
    def rules(self) -> BatchRules:
        return RULES[self.on_error]

    @property
    def seeds_samples(self) -> bool:
        return self.seeding == "sample" or self.autotune or self.overlap_epochs

    @property
    def budget_bytes(self) -> int | None:
        return self.memory_budget if isinstance(self.memory_budget, int) else None

    def checked(self) -> Options:
        """With each value in its plain form, such as bytes for "8G". Raises ValueError."""
        for name, value in vars(self).items():
            if (problem := problem_with(name, value)) is not None:
                raise ValueError(f"{name} {problem}")
        return replace(self, **{name: rule.convert(vars(self)[name]) for name, rule in OPTIONS.items() if rule.convert})

    def sent_to(self, reach: Reach) -> Options:
        """With the defaults in place of those that stay behind."""
        return Options(**{name: value for name, value in vars(self).items() if OPTIONS[name].reach >= reach})


OPTIONS: dict[str, Rule] = {each.name: each.metadata["rule"] for each in fields(Options)}


def problem_with(name: str, value: Any) -> str | None:
    return None if OPTIONS[name].accepts(value) else f"must be {OPTIONS[name].forms}, not {show_key(value)}"


def check_options(function: str, given: Mapping[str, Any]) -> None:
    for name in given.keys() - OPTIONS.keys():
        raise TypeError(f"{function} has no option {name!r}. It takes {', '.join(OPTIONS)}.")
    Options(**given).checked()
