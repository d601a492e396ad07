"""Which operating system this is, and the small things that differ with it. This module imports on any system."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import os
import signal
import sys
from types import CodeType
from typing import Any

# Set by the tests, so that the code for other systems runs on Linux too. Spawned workers inherit it.
AVOID_LINUX = "_ROBUSTLOADER_AVOID_LINUX"
# SIGALRM is left out, since datasets use it for time limits of their own.
_SIGNALS = [int(number) for number in signal.valid_signals() if number != getattr(signal, "SIGALRM", None)]


def is_linux() -> bool:
    return sys.platform.startswith("linux") and AVOID_LINUX not in os.environ


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


# Cleaning up after LLVM's OpenMP, which conda's torch uses.


def remove_openmp_file(pid: int) -> None:
    """Delete the file that it creates in each forked process, and that `os._exit` leaves."""
    for suffix in ("", f"_{os.getuid()}") if is_linux() else ():
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}{suffix}")


# Finding the program's signal handlers. An error from one can surface in any line that the main thread runs.


def handlers_code() -> set[CodeType]:
    codes = set()
    for number in _SIGNALS:
        handler: Any = _signal.getsignal(number)  # `signal.getsignal` is far slower
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            codes.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    return {code for code in codes if code is not None}
