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
_GVISORS_KERNEL = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # the version that it always gives


def arm(fd: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, _F_SETSIG, number)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)


def aim(fd: int, pid: int) -> None:
    """Set the process that gets the signal. A negative pid is a process group."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETOWN, pid)


def signals_whole_groups() -> bool:
    """gVisor signals only the group's first process."""
    return os.uname().version != _GVISORS_KERNEL


def shell_that_kills(group: int) -> list[str]:
    """A command that kills the group once its input has a line or ends. Group 0 is its own."""
    return ["/bin/sh", "-c", f"trap '' HUP INT TERM USR1 USR2; read line; kill -9 {-group} 2>/dev/null"]


def start_shell(fd: int, group: int, environment: dict[str, str]) -> int | None:
    """Do what `arm` and `aim` would, with a child process. Its own group spares it when the job's group is killed."""
    command, as_input = shell_that_kills(group), (os.POSIX_SPAWN_DUP2, fd, 0)
    with contextlib.suppress(OSError):
        return os.posix_spawn(command[0], command, environment, file_actions=[as_input], setpgroup=0)
    return None


def continue_instead(fd: int) -> None:
    """Send SIGCONT instead of SIGKILL, to a process that watches the other end itself but can't while stopped."""
    signal.signal(signal.SIGCONT, signal.SIG_DFL)  # an inherited handler would run at every message
    arm(fd, signal.SIGCONT)
