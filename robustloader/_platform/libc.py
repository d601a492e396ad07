"""System calls that Python lacks, or that some of its builds lack."""

from __future__ import annotations

import ctypes
import errno
import os
import platform

from . import rlimits

library = ctypes.CDLL(None, use_errno=True)

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
# glibc before 2.27 has no wrapper.
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def memory_file(size: int = 0) -> int:
    """A descriptor of anonymous shared memory: it has no name to leak and no /dev/shm limit."""
    if size > rlimits.largest_file():  # trying would also bring SIGXFSZ
        raise OSError(errno.EFBIG, f"Shared memory of {size} bytes is over the file size limit: raise `ulimit -f`")
    if hasattr(library, "memfd_create"):
        fd: int = library.memfd_create(b"robustloader", _MFD_CLOEXEC)
    else:
        fd = library.syscall(_SYS_MEMFD_CREATE[platform.machine()], b"robustloader", _MFD_CLOEXEC)
    if fd < 0:
        raise last_error()
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def memory_file_of(data: bytes | memoryview) -> int:
    fd = memory_file(len(data))
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _prctl(option: int, argument: object) -> None:
    zero = ctypes.c_ulong(0)
    library.prctl(option, argument, zero, zero, zero)


def signal_on_parent_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def name_process(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())
