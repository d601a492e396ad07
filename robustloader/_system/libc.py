"""System calls that Python lacks, or that some of its builds lack."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)

_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_MADV_REMOVE = 9
_MADV_POPULATE_WRITE = 23
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# glibc before 2.27 has no wrapper.
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def memory_file(size: int = 0) -> int:
    """A descriptor of anonymous shared memory: it has no name to leak and no /dev/shm limit."""
    if hasattr(_libc, "memfd_create"):
        fd: int = _libc.memfd_create(b"robustloader", _MFD_CLOEXEC)
    else:
        fd = _libc.syscall(_SYS_MEMFD_CREATE[platform.machine()], b"robustloader", _MFD_CLOEXEC)
    if fd < 0:
        raise _last_error()
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def memory_file_of(data: bytes | memoryview) -> int:
    fd = memory_file()
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_shared(fd: int) -> mmap.mmap:
    """Map the whole file without keeping a descriptor, as `mmap.mmap(fd)` would.

    The file is laid over an anonymous mapping, whose object then unmaps it with no Python code: a
    `__del__` method would swallow a Ctrl-C that arrived while it ran.
    """
    size = os.fstat(fd).st_size
    pages = mmap.mmap(-1, size)
    address = address_of(pages)
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise _last_error()
    return pages


def address_of(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


def fault_in(pages: mmap.mmap, size: int) -> None:
    """Take all the page faults in one call. Kernels before 5.14 take them one by one instead."""
    with contextlib.suppress(OSError):
        pages.madvise(_MADV_POPULATE_WRITE, 0, size)


def discard(pages: mmap.mmap) -> None:
    """Free the memory now, though other processes still map it."""
    with contextlib.suppress(OSError):
        pages.madvise(_MADV_REMOVE)


def _prctl(option: int, argument: object) -> None:
    zero = ctypes.c_ulong(0)
    _libc.prctl(option, argument, zero, zero, zero)


def signal_on_parent_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def name_process(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())


def keep_freed_memory(limit: int) -> None:
    """Stop glibc from handing back, and so faulting in again, the pages that every batch needs."""
    tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if hasattr(_libc, "mallopt") and not tuned:
        _libc.mallopt(_M_MMAP_THRESHOLD, min(limit, 32 << 20))  # the most that glibc accepts
        _libc.mallopt(_M_TRIM_THRESHOLD, limit)


def return_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
