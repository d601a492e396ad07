"""What a loader and the caches that its dataset uses know of each other."""

from __future__ import annotations

import types
import weakref
from typing import Any, Callable, NamedTuple


class Epoch(NamedTuple):
    number: int  # the same in all its workers
    report: Callable[[str, str], None]  # given the check's name and message


current: Epoch | None = None  # None under another loader, or none
functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the cached ones that exist


def begin_epoch(report: Callable[[str, str], None]) -> None:
    """In the trainer, before the epoch's first job is sent."""
    for function in list(functions.values()):
        function._look_at_inputs(report)


def function_to_cache(dataset: Any) -> str | None:
    """As in `Timings`. torchvision's datasets, and others after them, read each file with their `loader`."""
    read = getattr(dataset, "__dict__", {}).get("loader")
    return None if functions else read.__name__ if isinstance(read, types.FunctionType) else ""
