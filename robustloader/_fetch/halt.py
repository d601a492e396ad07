"""Ending a stream's fetch early."""

from __future__ import annotations

from typing import Any

from .._carrier import Carrier
from .._errors import StreamBroken
from .._policy.faults import Failure
from .attempts import Signal
from .jobs import Outcome

USE_GUARDED = "To lose only the bad record, load each one through robustloader.guarded(load, keys) in __iter__."


class Halt(Signal):
    """Ends the fetch with this outcome."""

    def __init__(self, **fields: Any) -> None:
        self.outcome = Outcome(**fields)


def broken(text: str, cause: Failure | None = None, kind: type[StreamBroken] = StreamBroken) -> Halt:
    error = kind(text)
    if cause is not None:
        error.__cause__ = cause.error.open()
    return Halt(broken=Carrier(error))
