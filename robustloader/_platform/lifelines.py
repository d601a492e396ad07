"""Having the kernel kill a process when the other end of its pipe or socket closes.

The process runs no code for this, so it works even if the process is hung or still importing. A write or a read at the
other end can trigger the signal too. Some sandboxes lack the feature, so nothing relies on it alone.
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
    """Set the process that gets the signal. A negative pid is a process group."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETOWN, pid)


def continue_instead(fd: int) -> None:
    """Send SIGCONT instead of SIGKILL, to a process that watches the other end itself but can't while stopped."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # an inherited handler would run at every message
    arm(fd, signal.SIGCONT)
