"""Mapping shared memory, in huge pages where the kernel has them.

Faulting in, mapping and freeing a block costs ten times as much in small pages as filling it does.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys

from .libc import last_error, library
from .system import is_linux

if library is not None:
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    library.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

HUGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_REMOVE, _MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 9, 14, 23, 25


def _advise(address: int, length: int, advice: int) -> bool:
    """Returns whether it was taken. The numbers mean other things on other systems."""
    return is_linux() and bool(library.madvise(address, length, advice) == 0)


class Pages(mmap.mmap):
    """A file's pages, which lie from `start` for `length` bytes."""

    start: int
    length: int
    address: int

    def handle(self) -> ctypes.Array[ctypes.c_char]:
        """A buffer over the pages, which lives exactly as long as the tensors and arrays made from it."""
        return (ctypes.c_char * self.length).from_buffer(self, self.start)

    def discard(self) -> None:
        """Free the memory now, though other processes still map it."""
        _advise(self.address, self.length, _MADV_REMOVE)


def map_shared(fd: int) -> Pages:
    """Map the whole file without keeping a descriptor, as `mmap.mmap(fd)` would.

    The file is laid over an anonymous mapping, whose object then unmaps it with no Python code: a
    `__del__` method would swallow a Ctrl-C that arrived while it ran. A large file starts on a huge page.
    """
    length = os.fstat(fd).st_size
    if sys.platform == "win32":  # which doesn't limit the handle that the mapping keeps
        pages = Pages(fd, length)
        pages.start, pages.length, pages.address = 0, length, ctypes.addressof(ctypes.c_char.from_buffer(pages))
        return pages
    slack = HUGE if length >= HUGE else 0
    pages = Pages(-1, length + slack, mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    pages.start, pages.length = slack and -base % HUGE, length
    pages.address = base + pages.start
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if library.mmap(pages.address, length, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != pages.address:
        raise last_error()
    return pages


@functools.lru_cache(maxsize=None)
def huge_pages_allowed() -> bool:
    try:
        with open("/sys/kernel/mm/transparent_hugepage/enabled", "rb", buffering=0) as file:
            return b"[never]" not in file.read()
    except OSError:
        return False


def ask_for_huge_pages(start: int, end: int) -> None:
    """For private memory that has not been touched yet."""
    start -= start % mmap.PAGESIZE
    _advise(start, end - start, _MADV_HUGEPAGE)


class Filler:
    """Allocates a new memory file's pages all at once, instead of one fault at a time."""

    def __init__(self) -> None:
        self._can_collapse = True

    def fill(self, pages: Pages, start: int, end: int, needed: int) -> None:
        """Kernels before 6.1 give small pages, and those before 5.14 take the faults one by one, later."""
        huge = (end - start) // HUGE * HUGE
        if huge and self._can_collapse and huge_pages_allowed():
            for offset in range(start, start + huge, HUGE):  # MADV_COLLAPSE skips a range that has no page at all
                pages[pages.start + offset] = 0
            # A failure may follow a long search of fragmented memory, so don't try again after one.
            self._can_collapse = _advise(pages.address + start, huge, _MADV_COLLAPSE)
        _advise(pages.address + start, needed - start, _MADV_POPULATE_WRITE)
