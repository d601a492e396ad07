"""The worker's side of an explicit memory budget: a check before and after each batch."""

from __future__ import annotations

import os
import time

from ..._faults.errors import LoaderError
from ..._fetch.heartbeat import Heartbeat, Stopped
from ..._platform.heap import return_freed_memory
from ..._platform.memory import Gauge
from ..._text import size
from ..._transport.status_page import (
    BATCHES,
    CLAIM,
    FOR_MEMORY,
    FRESH,
    GROWTH,
    INHERITED,
    RECYCLE,
    SET_UP,
    SIZE,
    StatusPage,
)
from . import rules

# Avoids deadlock: the worker to be recycled may be waiting for the trainer, and the trainer for this worker.
_LONGEST_WAIT = 10.0


class MemoryBudget:
    def __init__(self, status_page: StatusPage, heartbeat: Heartbeat, budget: int) -> None:
        self._status_page = status_page
        self._heartbeat = heartbeat
        self._row = heartbeat.row
        self._budget = budget
        self._gauge = Gauge(
            os.getpid(),
            heartbeat.row[INHERITED : INHERITED + 1],
            tolerance=budget // (50 * len(status_page.workers)),
            time_share=0.05,
        )
        self._before = self._measure()

    def _measure(self, may_be_stale: bool = True) -> int:
        now = self._row[SIZE] = self._row[CLAIM] = self._gauge.read(may_be_stale)
        return now

    def before_batch(self) -> None:
        """Wait until there is room for the batch's expected growth, or leave to make room."""
        row, status_page = self._row, self._status_page
        worker = next(index for index, other in enumerate(status_page.workers) if other is row)
        deadline = time.monotonic() + _LONGEST_WAIT
        trimmed = False
        while True:
            self._before = self._measure()
            row[SET_UP] = row[SET_UP] or max(self._before, 1)
            # Claim before checking, so that two workers can't take the same room.
            row[CLAIM] = rules.next_claim(status_page.loads()[worker])
            loads = status_page.loads()
            if rules.fits(loads, self._budget) or time.monotonic() > deadline:
                return
            if not trimmed:
                trimmed = True
                return_freed_memory()
                continue
            if not any(load.leaving for load in loads):
                largest = rules.largest_recyclable(loads, self._budget)
                if largest is None:
                    return
                status_page.workers[largest][RECYCLE] = FOR_MEMORY
            row[CLAIM] = row[SIZE]
            if row[RECYCLE]:
                raise Stopped
            self._heartbeat.pause(0.002)

    def has_used_most_room(self) -> bool:
        """Whether the work since `before_batch` has taken over half of what this worker's share had left."""
        room = self._budget // len(self._status_page.workers) - self._before
        return self._measure(may_be_stale=False) - self._before > room // 2

    def after_batch(self, finished: bool = True) -> LoaderError | None:
        """The error to end the run with, if recycling can't help."""
        row = self._row
        now = self._measure(may_be_stale=row[BATCHES] > 0)
        if row[BATCHES]:
            row[GROWTH] = rules.expected_growth(row[GROWTH], now - self._before)
            return None
        row[FRESH] = now if finished else max(now, row[FRESH])
        if finished and rules.fresh_total(self._status_page.loads()) > self._budget:
            return_freed_memory()
            row[FRESH] = self._measure(may_be_stale=False)
        total = rules.fresh_total(self._status_page.loads())
        if total <= self._budget:
            return None
        return LoaderError(
            f"memory_budget is {size(self._budget)}, but new workers need {size(total)} or more "
            "between them by the end of their first batch, so recycling them can't help. Raise memory_budget, "
            "or lower num_workers or batch_size. A stream's first batch includes its replay, which leaks again "
            "what the first pass did, unless the dataset has state_dict, reads through guarded or never ends."
        )
