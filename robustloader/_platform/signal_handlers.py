"""Finding the program's signal handlers. An error from one can surface in any line that the main thread runs."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import signal
from types import CodeType
from typing import Any

# SIGALRM is left out, since datasets use it for time limits of their own.
_SIGNALS = [int(number) for number in signal.valid_signals() if number != getattr(signal, "SIGALRM", None)]


def handlers_code() -> set[CodeType]:
    codes = set()
    for number in _SIGNALS:
        handler: Any = _signal.getsignal(number)  # `signal.getsignal` is far slower
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            codes.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    return {code for code in codes if code is not None}
