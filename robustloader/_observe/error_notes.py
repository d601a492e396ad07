"""Preparing the user's errors to be raised from `next()`."""

from __future__ import annotations

from .._faults.errors import RemoteError
from .._faults.pickled_error import PickledError, add_note, format_error
from .._faults.records import Failure
from .._text import duration


def fit_to_raise(error: BaseException, may_stop: bool = False) -> BaseException:
    """Wrap StopIteration and SystemExit, which would otherwise silently end the epoch or the program."""
    if isinstance(error, Exception) and (may_stop or not isinstance(error, StopIteration)):
        return error
    stand_in = RemoteError(f"loading raised {type(error).__name__}:\n{format_error(error)}")
    stand_in.__cause__ = error
    return stand_in


def original_error(failure: Failure, note: str) -> BaseException:
    error = fit_to_raise(failure.error.open())
    reading = f" It was reading {failure.file}." if failure.file else ""
    reading += f" Files in use: {', '.join(failure.candidates)}." if failure.candidates else ""
    add_note(error, f"{note}{reading} {failure.hint}".rstrip())
    return error


def outage_error(failure: Failure, origin: str, limit: float) -> BaseException:
    note = (
        f"Raised in {origin}. Other samples have failed too for {duration(limit)} (recovery_timeout), so none is to "
        "blame. They all need something that is out of reach: their storage, a lock that a killed worker held, or "
        "something that workers use up, such as a database's readers or connections."
    )
    return original_error(failure, note)


def final_error(pickled: PickledError, origin: str) -> BaseException:
    error = fit_to_raise(pickled.open())
    add_note(error, f"Raised in {origin}.")
    return error
