"""Cleaning up after LLVM's OpenMP, which conda's torch uses."""

from __future__ import annotations

import contextlib
import os

from .system import is_linux


def remove_openmp_file(pid: int) -> None:
    """Delete the file that it creates in each forked process, and that `os._exit` leaves."""
    for suffix in ("", f"_{os.getuid()}") if is_linux() else ():
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}{suffix}")
