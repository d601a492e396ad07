"""Timing the batches that one process makes."""

from __future__ import annotations

import math
import operator
import os
from time import perf_counter, process_time
from typing import Any

from .cpus import placement, queued_seconds
from .timings import Cost

_SLOW = 0.002  # seconds for a batch that gets a report of its own
_SECONDS_IN_A_REPORT = 0.01  # a report takes system calls, so quicker batches share one
_MEASURED_IN_A_ROW, _BATCHES_SKIPPED = 64, 6
_FIRST_PLACEMENT = 0.2  # seconds of work; the next comes after twice as much, and so on


class _BatchCpu:
    """The CPU time of batches that are made in the trainer, between its steps.

    Reading it takes two system calls, so in a long run of quick batches, one in a few gives the share of all.
    """

    def __init__(self) -> None:
        self._reading = self._share = 0.0
        self._to_skip = 0
        self._to_measure = _MEASURED_IN_A_ROW

    def start(self) -> None:
        if not self._to_skip:
            self._reading = process_time()

    def stop(self, seconds: float) -> float:
        if self._to_skip and seconds < _SLOW:
            self._to_skip -= 1
            return self._share * seconds
        before, self._reading = self._reading, process_time()
        # If this batch was to be skipped, the last reading is a few steps old, and gives only an upper bound.
        cpu = min(self._reading - before, seconds if self._to_skip else math.inf)
        self._share = cpu / max(seconds, 1e-9)
        self._to_measure = _MEASURED_IN_A_ROW if seconds >= _SLOW else self._to_measure - 1
        self._to_skip = _BATCHES_SKIPPED if self._to_measure <= 0 else 0
        return cpu


class Stopwatch:
    """A worker does nothing but make batches, so its CPU time is read once a report."""

    def __init__(self, in_worker: bool) -> None:
        self._in_worker = in_worker
        self.collating = self.packing = 0.0
        self._seconds = self._began = self._cpu = self._worked = 0.0
        self._batch_cpu = _BatchCpu()
        self._batches = self._largest = 0
        self._stamps: list[float] = []
        self._slowest = (0.0, -1)
        self._usage = (0.0, 0.0)
        self._busy_threads: list[int] = []  # a library may do the work in a pool
        self._reports = 0
        self._was_slow = True
        self._next_placement = _FIRST_PLACEMENT if in_worker else math.inf

    def start(self) -> None:
        self._stamps, self._slowest = [], (0.0, -1)
        if not self._reports or (self._was_slow and not self._in_worker):
            self._usage = self._read_usage()
        if not self._in_worker:
            self._batch_cpu.start()
        self._began = perf_counter()

    def stamps(self) -> list[float]:
        """The caller appends `perf_counter()` after each of the batch's samples."""
        self._stamps = [perf_counter()]
        return self._stamps

    def note_sample(self, position: int, seconds: float) -> None:
        self._slowest = max(self._slowest, (seconds, position))

    def stop(self, batch_bytes: int = 0) -> Cost | None:
        """The cost of the batches since the last report, if it is time for one."""
        latest = perf_counter() - self._began
        if not self._in_worker:
            self._cpu += self._batch_cpu.stop(latest)
        self._seconds += latest
        self._batches += 1
        if batch_bytes > self._largest:
            self._largest = batch_bytes
        knows_usage, self._was_slow = self._in_worker or self._was_slow, latest >= _SLOW
        if self._was_slow or self._reports < 2 or self._seconds >= _SECONDS_IN_A_REPORT:
            return self._report(latest, knows_usage)
        return None

    def _read_usage(self) -> tuple[float, float]:
        """CPU time, with that of children that have ended; and the time spent waiting for a core."""
        return sum(os.times()[2:4]) + (process_time() if self._in_worker else 0.0), queued_seconds(self._busy_threads)

    def _report(self, latest: float, knows_usage: bool) -> Cost:
        seconds, cpu, queued = self._seconds, self._cpu, 0.0
        if knows_usage:
            before, self._usage = self._usage, self._read_usage()
            cpu += self._usage[0] - before[0]
            queued = max(0.0, min(self._usage[1] - before[1], seconds - cpu))
        self._worked += seconds
        place: Any = None
        if self._worked >= self._next_placement:
            found, self._busy_threads = placement()
            place, self._next_placement, self._usage = tuple(found), 2 * self._worked, self._read_usage()
        times = seconds, cpu, queued, self.collating, self.packing
        cost = Cost(self._batches, *times, self._largest, latest, self._slowest_sample(), not self._reports, place)
        self._seconds = self._cpu = self.collating = self.packing = self._batches = self._largest = 0
        self._reports += 1
        return cost

    def _slowest_sample(self) -> tuple[int, float] | None:
        times = map(operator.sub, self._stamps[1:], self._stamps)
        seconds, position = max([self._slowest, *zip(times, range(len(self._stamps)))])
        return (position, seconds) if self._was_slow and position >= 0 else None
