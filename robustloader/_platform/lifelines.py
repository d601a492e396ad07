"""Having the kernel kill a process when the other end of its pipe or socket closes.

That needs no code of the process's own to run, so it works on one that is hung or still importing.
Data that arrives has the same effect. Some sandboxes lack it, so nothing relies on it alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal

_F_SETSIG = 10


def arm(fd: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, _F_SETSIG, number)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)


def aim(fd: int, pid: int) -> None:
    """A negative pid is a process group."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETOWN, pid)


def continue_instead(fd: int) -> None:
    """For a process that watches the other end itself, which it can't do while it is stopped."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # an inherited handler would run at every message
    arm(fd, signal.SIGCONT)
