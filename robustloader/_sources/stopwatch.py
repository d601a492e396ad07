"""Timing the batches that one process makes."""

from __future__ import annotations

import operator
import os
from time import perf_counter, process_time

from .._core.costs import Cost
from .._platform.cpus import queued_seconds

_SECONDS_IN_A_REPORT = 0.002  # a report costs some microseconds, so quicker batches share one


class Stopwatch:
    def __init__(self) -> None:
        self.collating = self.packing = 0.0
        self._seconds = self._cpu = self._began = self._cpu_began = 0.0
        self._batches = self._largest = 0
        self._stamps: list[float] = []
        self._slowest = (0.0, -1)
        self._children = _cpu_of_children()
        self._queued: float | None = None  # at the start of the batch, if the one before was slow
        self.was_slow = True

    def start(self) -> None:
        self._stamps, self._slowest = [], (0.0, -1)
        self._queued = queued_seconds() if self.was_slow else None
        self._began, self._cpu_began = perf_counter(), process_time()

    def stamps(self) -> list[float]:
        """The caller appends `perf_counter()` after each of the batch's samples."""
        self._stamps = [perf_counter()]
        return self._stamps

    def note_sample(self, position: int, seconds: float) -> None:
        self._slowest = max(self._slowest, (seconds, position))

    def stop(self, batch_bytes: int = 0) -> Cost | None:
        """The cost of the batches since the last report, if it is time for one."""
        self._cpu += process_time() - self._cpu_began
        latest = perf_counter() - self._began
        self._seconds += latest
        self._batches += 1
        if batch_bytes > self._largest:
            self._largest = batch_bytes
        self.was_slow = latest >= _SECONDS_IN_A_REPORT
        return self._report(latest) if self._seconds >= _SECONDS_IN_A_REPORT else None

    def _report(self, latest: float) -> Cost:
        slowest, queued = None, 0.0
        if self.was_slow:
            times = map(operator.sub, self._stamps[1:], self._stamps)
            seconds, position = max([self._slowest, *zip(times, range(len(self._stamps)))])
            slowest = (position, seconds) if position >= 0 else None
            queued = 0.0 if self._queued is None else min(queued_seconds() - self._queued, latest)
            before, self._children = self._children, _cpu_of_children()
            self._cpu += self._children - before
        times_spent = self._seconds, self._cpu, queued, self.collating, self.packing
        cost = Cost(self._batches, *times_spent, self._largest, latest, slowest)
        self._seconds = self._cpu = self.collating = self.packing = self._batches = self._largest = 0
        return cost


def _cpu_of_children() -> float:
    return sum(os.times()[2:4])
