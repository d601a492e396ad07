"""A lock that processes share through a file."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import ContextManager, Iterator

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


@contextlib.contextmanager
def in_use(path: str) -> Iterator[None]:
    """Share the file's lock with any others that use it. Where there are no locks, go on without."""
    with _holding(path, exclusive=False):
        yield


def if_unused(path: str) -> ContextManager[bool]:
    """Keep out those that would use the file, and give True, unless there are some already or that can't be known."""
    return _holding(path, exclusive=True)


@contextlib.contextmanager
def _holding(path: str, exclusive: bool) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                file = stack.enter_context(open(path, "r+b"))  # NFS locks only what is open for writing
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                is_held = True
        yield is_held
