"""A loader's processes: their ids, their memory, and how often they were replaced."""

from __future__ import annotations

import itertools
import threading
from typing import Any

from .._faults.records import Phase
from .._platform.memory import young_process_bytes
from .._transport.status_page import FRESH, INHERITED, KEPT, LIMIT, PHASE, PID, RESTARTS, ROOM, SIZE, StatusPage


class ProcessStats:
    """The running processes, read from their status pages, so that figures are current between calls to `next()`."""

    def __init__(self) -> None:
        # The restarts on earlier status pages, and each page that is in use, with its supervisor's pid. Other threads
        # read this tuple, so it is replaced and never mutated.
        self._state: tuple[int, dict[StatusPage, int | None]] = (0, {})
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessStats, (), {"_state": (self.restarts, {})}

    def add(self, status_page: StatusPage, supervisor_pid: int | None) -> None:
        with self._lock:
            past, status_pages = self._state
            self._state = (past, {**status_pages, status_page: supervisor_pid})

    def remove(self, status_page: StatusPage) -> None:
        with self._lock:
            past, status_pages = self._state
            rest = {other: pid for other, pid in status_pages.items() if other is not status_page}
            self._state = (past + status_page.supervisor[RESTARTS], rest)

    def add_restarts(self, number: int) -> None:
        with self._lock:
            past, status_pages = self._state
            self._state = (past + number, status_pages)

    @property
    def restarts(self) -> int:
        past, status_pages = self._state
        return past + sum(status_page.supervisor[RESTARTS] for status_page in status_pages)

    @property
    def supervisor_pid(self) -> int | None:
        return next(reversed(self._state[1].values()), None)

    @property
    def worker_pids(self) -> list[int]:
        status_page = next(reversed(self._state[1]), None)
        if status_page is None:
            return []
        # Never 0, which os.kill takes for the whole job.
        pids = list(itertools.takewhile(bool, (row[PID] for row in status_page.workers)))
        return pids if len(pids) >= status_page.supervisor[KEPT] else []

    def is_at_work(self, pid: int) -> bool:
        """Whether this is a worker that has not begun to exit of its own accord."""
        rows = (row for status_page in self._state[1] for row in status_page.workers)
        return any(row[PID] == pid and row[PHASE] != Phase.LEFT for row in rows)

    def worker_memory(self) -> int:
        return sum(self.memory_as_watched()[0])

    def memory_for_a_worker(self) -> tuple[int, int | None]:
        """The most that one has needed, or 0 until one has been measured after a batch; and the memory that is free."""
        status_page = next(reversed(self._state[1]), None)
        if status_page is None or not any(row[FRESH] for row in status_page.workers):
            return 0, None
        return max(max(row[FRESH], row[SIZE]) for row in status_page.workers), self.memory_as_watched()[2]

    def memory_as_watched(self) -> tuple[list[int], int | None, int | None]:
        """Each worker's memory, the tightest limit and the room under it, as the supervisor last measured them."""
        status_page = next(reversed(self._state[1]), None)
        if status_page is None:
            return [], None, None
        # An exact count would hold up the trainer for 25 ms for each GiB that a worker maps.
        sizes = [row[SIZE] or young_process_bytes(row[PID], row[INHERITED]) for row in status_page.workers if row[PID]]
        limit = status_page.supervisor[LIMIT]
        return (sizes, limit, status_page.supervisor[ROOM]) if limit else (sizes, None, None)
