"""System calls that Python lacks, or that some of its builds lack."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import sys
import tempfile
from typing import Any

from . import rlimits
from .system import is_linux

library: Any = None if sys.platform == "win32" else ctypes.CDLL(None, use_errno=True)

_CHUNK = 1 << 20
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
# glibc before 2.27 has no wrapper.
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def memory_file(size: int = 0, label: bytes = b"robustloader") -> int:
    """A descriptor of anonymous shared memory: it has no name to leak and no /dev/shm limit."""
    if size > rlimits.largest_file():  # trying would also bring SIGXFSZ
        raise OSError(errno.EFBIG, f"Shared memory of {size} bytes is over the file size limit: raise `ulimit -f`")
    if not is_linux():
        return _temporary_file(size)
    if hasattr(library, "memfd_create"):
        fd: int = library.memfd_create(label, _MFD_CLOEXEC)
    else:
        fd = library.syscall(_SYS_MEMFD_CREATE[platform.machine()], label, _MFD_CLOEXEC)
    if fd < 0:
        raise last_error()
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def _temporary_file(size: int) -> int:
    """Written out in full, so that a full disk raises here, and doesn't crash whoever writes to a mapping of it."""
    try:
        with tempfile.TemporaryFile(prefix="robustloader-") as file:
            for start in range(0, size, _CHUNK):
                file.write(bytes(min(_CHUNK, size - start)))
            file.seek(0)
            return os.dup(file.fileno())
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        where = f"in the temporary folder, {tempfile.gettempdir()}. Free some, or set TMPDIR"
        raise OSError(errno.ENOSPC, f"No space is left for the workers' shared memory {where}") from None


def memory_file_of(data: bytes | memoryview) -> int:
    fd = memory_file(len(data))
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _prctl(option: int, argument: object) -> bool:
    zero = ctypes.c_ulong(0)
    return bool(library.prctl(option, argument, zero, zero, zero) == 0)


def signal_on_parent_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def adopt_orphans() -> bool:
    """False if the system can't, as older versions of gVisor can't."""
    return _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def name_process(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())
