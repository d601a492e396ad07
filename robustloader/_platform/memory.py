"""How much memory a process has to itself."""

from __future__ import annotations

import mmap
import os
import re
import time
from typing import MutableSequence

_MAPPING = re.compile(rb"Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB")


def private_bytes(pid: int) -> int:
    """Its private anonymous pages: not files, shared memory, or what it inherited and hasn't copied.

    psutil's USS counts mapped files too. This takes milliseconds. 0 if the process is gone.
    """
    try:
        with open(f"/proc/{pid}/smaps", "rb") as file:
            mappings = _MAPPING.findall(file.read())
    except OSError:
        return 0
    return sum(min(int(clean) + int(dirty), int(anonymous)) for clean, dirty, anonymous in mappings) << 10


class Gauge:
    """A worker's private memory in microseconds.

    That is its anonymous memory less what it still shares with its parent. Copying such a page is a
    fault that adds no memory, so the slow count is needed only once enough of those have passed.
    """

    def __init__(self, pid: int, inherited: MutableSequence[int], tolerance: int, time_share: float) -> None:
        self._pid = pid
        self._inherited = inherited  # one cell, which the worker and the supervisor share
        self._tolerance = tolerance
        self._time_share = time_share
        self._counted = (0, inherited[0])  # faults and anonymous bytes, at the last slow count
        self._next_count = 0.0

    def read(self, may_be_stale: bool = True) -> int:
        """0 if the process is gone. Slow counts are put off to keep to `time_share`, if it may be stale."""
        anonymous = anonymous_bytes(self._pid)
        began = time.monotonic()
        if anonymous and (began >= self._next_count or not may_be_stale):
            faults = _faults(self._pid)
            unexplained = (faults - self._counted[0]) * mmap.PAGESIZE - (anonymous - self._counted[1])
            if (unexplained > self._tolerance or not may_be_stale) and self._inherited[0] > self._tolerance:
                cpu_before = time.thread_time()
                self._count(anonymous)
                self._next_count = began + (time.thread_time() - cpu_before) / self._time_share
                self._counted = (faults, anonymous)
            elif unexplained < 0:  # growth in huge pages, which must not hide the copies to come
                self._counted = (faults, anonymous)
        return max(0, anonymous - self._inherited[0])

    def _count(self, anonymous: int) -> None:
        before = self._inherited[0]
        # If it grows meanwhile, the inherited part comes out too small, and is counted as its own.
        inherited = max(0, min(anonymous, anonymous_bytes(self._pid)) - private_bytes(self._pid))
        if self._pid == os.getpid() or self._inherited[0] == before:  # the worker's own count is the better
            self._inherited[0] = inherited


def anonymous_bytes(pid: int) -> int:
    fields = _read(f"/proc/{pid}/statm").split()
    return (int(fields[1]) - int(fields[2])) * mmap.PAGESIZE if fields else 0


def _faults(pid: int) -> int:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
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
