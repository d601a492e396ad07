"""What a loader remembers over its life."""

from __future__ import annotations

import bisect
import contextlib
import operator
import os
import threading
from array import array
from collections import Counter
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from .._core.loaded_keys import LoadedKeys
from .._core.quarantine import QuarantineList
from .._core.repeats import Tally
from .._platform.memory import private_bytes
from .._transport.status_page import LIMIT, PID, RESTARTS, ROOM, SIZE, StatusPage

if TYPE_CHECKING:
    from .event_log import EventLog

_MOST_SUBSTITUTIONS = 1 << 20


class Substitutions:
    """Where this epoch's substitutes are, in bounded memory since an epoch can be endless."""

    def __init__(self) -> None:
        self._batches = array("q")
        self._positions = array("q")
        self._known_from = 0

    def add(self, batch: int, positions: Iterable[int]) -> None:
        for position in sorted(positions):
            self._batches.append(batch)
            self._positions.append(position)
        if len(self._batches) > _MOST_SUBSTITUTIONS:
            self._known_from = self._batches[_MOST_SUBSTITUTIONS // 2]
            cut = bisect.bisect_left(self._batches, self._known_from)
            del self._batches[:cut], self._positions[:cut]

    def of(self, batch: int) -> list[int]:
        batch = operator.index(batch)
        if batch < self._known_from:
            raise IndexError(f"substitutes are on record from batch {self._known_from} on, not for batch {batch}")
        start, end = bisect.bisect_left(self._batches, batch), bisect.bisect_right(self._batches, batch)
        return self._positions[start:end].tolist()


class Vitals:
    """The running processes, read from their boards so that it is true between calls to `next()`."""

    def __init__(self) -> None:
        # Replaced whole, never changed, since other threads read it: past restarts, and the crews.
        self._state: tuple[int, dict[int, StatusPage]] = (0, {})
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Vitals, (), {"_state": (self.restarts, {})}

    def enrol(self, supervisor_pid: int, status_page: StatusPage) -> None:
        with self._lock:
            past, status_pages = self._state
            self._state = (past, {**status_pages, supervisor_pid: status_page})

    def retire(self, supervisor_pid: int) -> None:
        with self._lock:
            past, status_pages = self._state
            rest = {pid: status_page for pid, status_page in status_pages.items() if pid != supervisor_pid}
            self._state = (past + status_pages[supervisor_pid].supervisor[RESTARTS], rest)

    def add_restarts(self, number: int) -> None:
        with self._lock:
            past, status_pages = self._state
            self._state = (past + number, status_pages)

    @property
    def restarts(self) -> int:
        past, status_pages = self._state
        return past + sum(status_page.supervisor[RESTARTS] for status_page in status_pages.values())

    @property
    def supervisor_pid(self) -> int | None:
        return next(reversed(self._state[1].keys()), None)

    @property
    def worker_pids(self) -> list[int]:
        status_page = next(reversed(self._state[1].values()), None)
        pids = [row[PID] for row in status_page.workers] if status_page else []
        return pids if all(pids) else []  # never 0, which os.kill takes for the whole job

    def worker_memory(self) -> int:
        return sum(map(private_bytes, self.worker_pids))

    def memory_as_watched(self) -> tuple[list[int], int | None, int | None]:
        """Each worker's, the tightest limit and what is left of it, as of the supervisor's last look."""
        status_page = next(reversed(self._state[1].values()), None)
        if status_page is None:
            return [], None, None
        sizes = [row[SIZE] or private_bytes(row[PID]) for row in status_page.workers]
        limit = status_page.supervisor[LIMIT]
        return (sizes, limit, status_page.supervisor[ROOM]) if limit else (sizes, None, None)


class LoaderState:
    event_log: EventLog | None = None
    recalls_saved_quarantine = True
    working_folder = ""  # when the loader was built, for a relative log_dir

    def __init__(self) -> None:
        with contextlib.suppress(OSError):
            self.working_folder = os.getcwd()
        self.quarantine = QuarantineList()
        self.substitutions = Substitutions()
        self.vitals = Vitals()
        self.epochs = self.batches = self.substituted = self.skipped = self.retried = 0
        self.samples = self.redrawn = 0
        self.wait_seconds = 0.0
        self.proven = False  # a sample has loaded
        self.first_good: Sequence[Any] = ()  # the key of one, in this epoch or the last that had any
        self.latest_good: Sequence[Any] = ()
        self.good_batch: Sequence[Any] = ()  # keys that have passed every step together
        self.loaded_keys = LoadedKeys()
        self.convictions: Counter[str] = Counter()  # of samples that kill workers, by the stack at which they do
        self.reported = Tally()

    @property
    def known_good_keys(self) -> list[Any]:
        return [*self.latest_good, *self.first_good]

    @property
    def known_good(self) -> dict[str, Any]:
        """As the fields of a job."""
        return {"known_good_keys": self.known_good_keys, "good_batch": self.good_batch}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "first_good": (), "latest_good": (), "good_batch": (), "event_log": None}
