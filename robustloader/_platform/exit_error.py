"""The error that a process is ending with, for a function that runs at its exit."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import sys
from typing import Any

_TOOL = 4  # a sys.monitoring tool id that is not reserved
_caught: list[BaseException] = []


def watch_this_child() -> None:
    """Record this child's uncaught error, which from Python 3.12 multiprocessing clears before exit functions run.

    Only multiprocessing's outermost function is monitored, so the program runs no slower.
    """
    monitoring: Any = getattr(sys, "monitoring", None)
    if monitoring is not None:
        with contextlib.suppress(ValueError, AttributeError):  # the id is taken, perhaps by an earlier call
            monitoring.use_tool_id(_TOOL, "robustloader")
            monitoring.register_callback(_TOOL, monitoring.events.LINE, _note_error)
            outermost = multiprocessing.process.BaseProcess._bootstrap  # type: ignore[attr-defined]
            monitoring.set_local_events(_TOOL, outermost.__code__, monitoring.events.LINE)


def _note_error(*_: object) -> None:
    if (error := sys.exc_info()[1]) is not None:
        _caught[:] = [error]


def final_error() -> BaseException | None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = sys.exc_info()[1] or next(iter(_caught), uncaught)
    if isinstance(error, SystemExit):  # as a child of torch.multiprocessing.spawn ends after an error
        return error.__context__ if error.code else None
    return error
