"""A lock that processes share through a file."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Iterator

_LOCK_WAIT = 2.0


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold the lock. If the file system has no locks, go on without: the later of two concurrent writers wins."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    deadline = time.monotonic() + _LOCK_WAIT
    with open(path, "ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process holds {path}") from None
                time.sleep(0.005)
                continue
            except OSError:
                pass
            break
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a process forked meanwhile shares the lock
                fcntl.flock(file, fcntl.LOCK_UN)
