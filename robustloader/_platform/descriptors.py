"""Setting up and closing file descriptors, and finding those that a process has inherited. Only Linux lists them."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import sys
from typing import Any, Collection, Iterator, Sequence, Tuple

from .system import is_linux

_F_SETNOSIGPIPE = 73  # on macOS
Identity = Tuple[int, int, int]  # of an open file: its descriptor, device and inode
_found: dict[tuple[int, int], int] = {}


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


def descriptor_of(file: tuple[int, int]) -> int:
    """One that this process has for the file with this device and inode. Raises OSError if it has none."""
    with contextlib.suppress(KeyError, OSError):
        if identity_of(_found[file])[1:] == file:
            return _found[file]
    _found.clear()
    _found.update({(facts.st_dev, facts.st_ino): fd for fd, facts in _open_descriptors()})
    if file not in _found:
        raise FileNotFoundError
    return _found[file]


def let_go_of_all(but: Collection[int]) -> None:
    """Release inherited locks and ports. The numbers stay taken, since objects may still close them."""
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for fd, _ in list(_open_descriptors()):
            if fd not in but and fd != nothing.fileno():
                os.dup2(nothing.fileno(), fd, inheritable=False)


def sockets() -> dict[int, int]:
    """The inode of each open socket, by descriptor."""
    return {fd: facts.st_ino for fd, facts in _open_descriptors() if stat.S_ISSOCK(facts.st_mode)}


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
