"""Where a cache's entries are kept, and how much room they may have."""

from __future__ import annotations

import os
import shutil
import stat
from typing import NamedTuple

from .._platform.limits import Limits
from .._text import show_file

DEFAULT_SHARE = 0.25  # of the free space
_MEMORY_RESERVE, _MOST_MEMORY_RESERVE = 0.1, 8 << 30  # more than the point at which workers are recycled
_DISK_RESERVE, _MOST_DISK_RESERVE = 0.05, 256 << 20
SYSTEM_ROOT = "/"


class Room(NamedTuple):
    free: int
    reserve: int  # of that, to leave to the rest of the job

    @property
    def spare(self) -> int:
        return self.free - self.reserve


class Space:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._limits = Limits(SYSTEM_ROOT) if folder is None else None

    def room(self) -> Room:
        if self._limits is None:
            total, _, free = shutil.disk_usage(self._folder or "")
            return Room(free, int(min(_DISK_RESERVE * total, _MOST_DISK_RESERVE)))
        limit = self._limits.tightest()
        return Room(limit.room, int(min(_MEMORY_RESERVE * limit.total, _MOST_MEMORY_RESERVE))) if limit else Room(0, 0)


def prepare_folder(folder: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    _require_private(folder, os.stat(folder), stat.S_IWOTH)


def open_private(path: str, flags: int) -> int:
    fd = os.open(
        path, flags | os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0), 0o600
    )
    try:
        _require_private(path, os.fstat(fd), stat.S_IWOTH | stat.S_IWGRP)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _require_private(path: str, facts: os.stat_result, forbidden: int) -> None:
    if os.name == "posix" and (facts.st_uid != os.geteuid() or facts.st_mode & forbidden):
        raise PermissionError(
            f"other users can write to {show_file(path)}. A cache's entries are pickles, which can run code, so give "
            "it a folder of your own."
        )
