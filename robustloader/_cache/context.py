"""What a loader and the caches that its dataset uses know of each other."""

from __future__ import annotations

import types
from collections import Counter
from typing import Any, Callable, NamedTuple


class Epoch(NamedTuple):
    number: int  # the same in all its workers
    report: Callable[[str, str], None]  # given the check's name and message


current: Epoch | None = None  # None under another loader, or none
users: Counter[str] = Counter()  # the cached functions that exist, by their caches' names


def function_to_cache(dataset: Any) -> str | None:
    """As in `Timings`. torchvision's datasets, and others after them, read each file with their `loader`."""
    read = getattr(dataset, "__dict__", {}).get("loader")
    return None if users else read.__name__ if isinstance(read, types.FunctionType) else ""
