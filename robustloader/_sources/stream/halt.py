"""Ending a stream's fetch early."""

from __future__ import annotations

from typing import Any

from ..._core.errors import StreamBroken
from ..._core.faults import Failure
from ..._core.jobs import Outcome
from ..._core.pickled_error import PickledError
from ..attempts import Signal

USE_GUARDED = "To lose only the bad record, load each one through robustloader.guarded(load, keys) in __iter__."


class Halt(Signal):
    """Ends the fetch with this outcome."""

    def __init__(self, **fields: Any) -> None:
        self.outcome = Outcome(**fields)


def broken(text: str, cause: Failure | None = None, kind: type[StreamBroken] = StreamBroken) -> Halt:
    error = kind(text)
    if cause is not None:
        error.__cause__ = cause.error.open()
    return Halt(broken=PickledError(error))
