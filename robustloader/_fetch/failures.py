"""Describing why a sample is bad."""

from __future__ import annotations

import contextlib
import io
import os
import traceback
from typing import Any, Iterator

from .._carrier import Carrier, format_error
from .._policy.faults import Failure
from .._text import one_line, show_error

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_PATH = 4096


def from_error(reason: str, error: BaseException, summary: str = "") -> Failure:
    steps = list(traceback.walk_tb(error.__traceback__))
    place = f"{steps[-1][0].f_code.co_filename}:{steps[-1][1]}" if steps else ""
    frames = [frame for frame, _ in reversed(steps) if not frame.f_code.co_filename.startswith(_PACKAGE)]
    file = None
    with contextlib.suppress(Exception):  # the frames hold the user's objects, which may do anything
        file = next(_files_in(error, frames), None)
    return Failure(
        reason=reason,
        summary=summary or show_error(error),
        traceback=format_error(error),
        kind=f"{reason} {type(error).__name__} {place}",
        error=Carrier(error),
        file=file and one_line(file),
    )


def of_none() -> Failure:
    return from_error("none", TypeError("the dataset returned None for this sample"), "the sample is None")


def of_rejection() -> Failure:
    return from_error("invalid", ValueError("validate returned False for this sample"), "validate returned False")


def _files_in(error: BaseException, frames: list[Any]) -> Iterator[str]:
    """Names of the file that was being read, likeliest first."""
    if isinstance(error, OSError) and isinstance(error.filename, (str, bytes, os.PathLike)):
        yield os.fsdecode(error.filename)
    for frame in frames:
        if frame.f_locals is frame.f_globals:  # a module being imported
            continue
        values = list(frame.f_locals.values())[::-1]
        for value in values:
            name = getattr(value, "name", None) if isinstance(value, io.IOBase) else None
            if isinstance(name, (str, os.PathLike)) and os.path.isfile(name):
                yield os.fsdecode(name)
        for value in values:
            if isinstance(value, (str, os.PathLike)):
                path = os.fsdecode(value)
                if len(path) < _LONGEST_PATH and os.path.isfile(path):
                    yield path
