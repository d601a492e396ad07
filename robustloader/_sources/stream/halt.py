"""Ending a stream's fetch early."""

from __future__ import annotations

from ..._core.answers import Answer, FatalError
from ..._faults.errors import StreamBroken
from ..._faults.pickled_error import PickledError
from ..._faults.records import Failure
from ..heartbeat import Signal

USE_GUARDED = "To lose only the bad record, load each one through robustloader.guarded(load, keys) in __iter__."


class Halt(Signal):
    """Ends the fetch with this answer."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


def broken(text: str, cause: Failure | None = None, kind: type[StreamBroken] = StreamBroken) -> Halt:
    error = kind(text)
    if cause is not None:
        error.__cause__ = cause.error.open()
    return Halt(FatalError(PickledError(error)))
