"""Setting up and closing file descriptors, and finding those that a process has inherited. Only Linux lists them."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import stat
import sys
from typing import Any, Callable, Iterator, Sequence, Tuple

from .system import is_linux

_MEMORY_DEVICES = 1  # their major number
_F_SETNOSIGPIPE = 73  # on macOS
Identity = Tuple[int, int, int]  # of an open file: its descriptor, device and inode


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def avoid_sigpipe(pipe: Any) -> None:
    """This thread's writes to a pipe with no reader will only raise, even if the program lets SIGPIPE end it."""
    if sys.platform == "darwin":  # it signals the process, not the thread
        import fcntl

        fcntl.fcntl(pipe, _F_SETNOSIGPIPE, 1)
    elif sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})


def close_after_exit_handlers(close: Callable[[], None]) -> None:
    """atexit releases its arguments once every handler has run, which is before the slow unloading of torch."""
    atexit.register(id, _Closer(close))


class _Closer:
    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close

    def __del__(self) -> None:
        self._close()


def _open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    """Without standard input, output and error, which are meant to be shared."""
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd") if is_linux() else ()):
            with contextlib.suppress(OSError):  # the listing's own is closed by now
                if fd > 2:
                    yield fd, os.fstat(fd)


def identity_of(fd: int) -> Identity:
    facts = os.fstat(fd)
    return fd, facts.st_dev, facts.st_ino


def sockets() -> dict[int, int]:
    """The inode of each open socket, by descriptor."""
    return {fd: facts.st_ino for fd, facts in _open_descriptors() if stat.S_ISSOCK(facts.st_mode)}


def devices() -> set[int]:
    """The descriptors of devices, such as a GPU's driver. /dev/null, /dev/urandom and their kin are safe to share."""
    found = _open_descriptors()
    return {fd for fd, facts in found if stat.S_ISCHR(facts.st_mode) and os.major(facts.st_rdev) != _MEMORY_DEVICES}


def reads_files() -> bool:
    """Whether a file that has a name is open for reading. psutil can't list open files under gVisor."""
    import fcntl  # Windows lacks it

    return any(
        os.path.isfile(os.readlink(f"/proc/self/fd/{fd}"))
        and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        for fd, _ in _open_descriptors()
    )


def make_offsets_private() -> set[Identity]:
    """Give this process its own offset in each file that is open for reading only. Returns the files still shared.

    A forked process shares each open file's offset with its parent and siblings. Opening the file again through
    /proc works even if it has been renamed or deleted.
    """
    shared = set()
    for fd, facts in _open_descriptors():
        if stat.S_ISREG(facts.st_mode) and not _reopen(fd):
            shared.add((fd, facts.st_dev, facts.st_ino))
    return shared


def _reopen(fd: int) -> bool:
    import fcntl  # Windows lacks it

    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        if flags & os.O_ACCMODE != os.O_RDONLY:
            return False
        offset = os.lseek(fd, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{fd}", flags & ~os.O_NOFOLLOW)
        try:
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, fd, inheritable=os.get_inheritable(fd))
        finally:
            os.close(own)
    except OSError:
        return False
    return True
