"""How much memory a process has to itself."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import sys
import time
from typing import MutableSequence

import psutil

from . import libc
from .system import is_linux

_WORDS_OF_USAGE, _PHYS_FOOTPRINT = 12, 9  # macOS's struct rusage_info_v0
_MAPPING = re.compile(rb"Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB")


def private_bytes(pid: int) -> int:
    """The process's private anonymous memory: not files, shared memory, or inherited pages that it hasn't copied.

    psutil's USS counts mapped files too. This takes milliseconds. 0 if the process is gone.
    """
    return sum(min(int(clean) + int(dirty), int(anonymous)) for clean, dirty, anonymous in _mappings(pid)) << 10


def _mappings(pid: int) -> list[tuple[bytes, bytes, bytes]]:
    try:
        with open(f"/proc/{pid}/smaps", "rb") as file:
            return _MAPPING.findall(file.read())
    except OSError:
        return []


def young_process_bytes(pid: int, inherited: int) -> int:
    """A quick estimate of `private_bytes`, for a process so new that each page fault has given it a page."""
    anonymous = anonymous_bytes(pid)
    return max(anonymous - inherited, min(anonymous, _faults(pid) * mmap.PAGESIZE))


class Gauge:
    """Estimates a worker's private memory, in microseconds rather than the milliseconds of `private_bytes`.

    The estimate is the worker's anonymous memory less what it still shares with its parent. Copying a shared page
    causes a page fault without adding anonymous memory, so the slow count is repeated only after enough such faults.
    """

    def __init__(self, pid: int, inherited: MutableSequence[int], tolerance: int, time_share: float) -> None:
        self._pid = pid
        self._inherited = inherited  # one cell, which the worker and the supervisor share
        self._tolerance = tolerance
        self._time_share = time_share
        self._counted = (0, inherited[0])  # faults and anonymous bytes, at the last slow count
        self._next_count = 0.0

    def read(self, may_be_stale: bool = True) -> int:
        """0 if the process is gone. With `may_be_stale`, slow counts are limited to `time_share` of the time."""
        anonymous = anonymous_bytes(self._pid)
        began = time.monotonic()
        if anonymous and (began >= self._next_count or not may_be_stale):
            faults = _faults(self._pid)
            unexplained = (faults - self._counted[0]) * mmap.PAGESIZE - (anonymous - self._counted[1])
            # gVisor counts no faults, and calls every page private.
            if faults and (unexplained > self._tolerance or not may_be_stale) and self._inherited[0] > self._tolerance:
                cpu_before = time.thread_time()
                self._count(anonymous)
                self._next_count = began + (time.thread_time() - cpu_before) / self._time_share
                self._counted = (faults, anonymous)
            elif unexplained < 0:  # growth in huge pages causes few faults, and must not mask later copies
                self._counted = (faults, anonymous)
        return max(0, anonymous - self._inherited[0])

    def _count(self, anonymous: int) -> None:
        before = self._inherited[0]
        # If the process grows between these reads, the inherited part comes out too small, and counts as private.
        inherited = max(0, min(anonymous, anonymous_bytes(self._pid)) - private_bytes(self._pid))
        # Prefer the worker's own count to the supervisor's.
        if self._pid == os.getpid() or self._inherited[0] == before:
            self._inherited[0] = inherited


def anonymous_bytes(pid: int) -> int:
    if not is_linux():
        return _unshared_bytes(pid)
    fields = _read(f"/proc/{pid}/statm").split()
    resident, from_files = map(int, fields[1:3] or (0, 0))
    if resident and not from_files:  # gVisor leaves that field at 0
        return _anonymous_by_mapping(pid, tuple(fields))
    return (resident - from_files) * mmap.PAGESIZE


def _unshared_bytes(pid: int) -> int:
    if sys.platform == "darwin":  # its resident size leaves out compressed pages, and includes mapped files
        usage = (ctypes.c_uint64 * _WORDS_OF_USAGE)()
        return 0 if libc.library.proc_pid_rusage(pid, 0, usage) else int(usage[_PHYS_FOOTPRINT])
    try:
        figures = psutil.Process(pid).memory_info()
    except (psutil.Error, OSError):
        return 0
    return int(figures.vms if psutil.WINDOWS else figures.rss - getattr(figures, "shared", 0))  # Windows' is private


@functools.lru_cache(maxsize=256)
def _anonymous_by_mapping(pid: int, _totals: tuple[bytes, ...]) -> int:
    """It takes milliseconds, so it is repeated only when the process's totals have changed."""
    return sum(int(anonymous) for _, _, anonymous in _mappings(pid)) << 10


def _faults(pid: int) -> int:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split() if is_linux() else []
    return int(fields[7]) if fields else 0


def _read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 1024)
        finally:
            os.close(fd)
    except OSError:
        return b""
