"""Tunes glibc's malloc to keep the pages that every batch needs, instead of freeing and faulting them in again."""

from __future__ import annotations

import ctypes
import os

from . import pages
from .libc import library
from .system import is_linux

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_LARGEST_THRESHOLD = 32 << 20  # that glibc accepts
_MOST_KEPT = 256 << 20
_BATCHES_OF_ROOM = 4


class Heap:
    """A worker's heap. Under a memory budget it keeps at most `share` bytes free, and uses no huge pages."""

    def __init__(self, share: int | None) -> None:
        is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
        is_ours = is_linux() and hasattr(library, "mallopt") and not is_tuned
        self._may_grow = is_ours and share is None
        self._largest = pages.HUGE // 2
        self._end = 0
        if is_ours:
            library.sbrk.restype, library.sbrk.argtypes = ctypes.c_void_p, (ctypes.c_ssize_t,)
            kept = min(_MOST_KEPT, share or _MOST_KEPT)
            library.mallopt(_M_MMAP_THRESHOLD, min(kept, _LARGEST_THRESHOLD))
            library.mallopt(_M_TRIM_THRESHOLD, kept)

    def expect(self, size: int) -> None:
        """The user's code has built a batch of this size in the heap, and will build more."""
        if size > self._largest and self._may_grow and 2 * size <= _MOST_KEPT:
            self._largest = size
            self._end = self._end or library.sbrk(0)
            library.mallopt(_M_TOP_PAD, min(_BATCHES_OF_ROOM * size, _MOST_KEPT // 2))
            if size >= _LARGEST_THRESHOLD // 2:
                library.mallopt(_M_MMAP_MAX, 0)
        if self._end and (end := library.sbrk(0)) != self._end:
            if end > self._end and pages.huge_pages_allowed():
                pages.ask_for_huge_pages(self._end, end)
            self._end = end


def return_freed_memory() -> None:
    if hasattr(library, "malloc_trim"):
        library.malloc_trim(0)
