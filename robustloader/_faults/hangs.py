"""When a worker that makes no progress counts as hung."""

from __future__ import annotations

import math
from collections import deque
from enum import Enum, auto

FIRST_REPORT = 30.0
FIRST_ITEM_WAIT = 5.0  # seconds that a stream's replacement worker keeps its turn while it has no item
TIME_TO_FINISH = 5.0  # as in torch: for a worker's last sample and its clean-up, and for the programs that it started
SHORT_TIME_TO_FINISH = 1.0  # when an error or Ctrl-C is waiting to be shown
IDLE_LIMIT = 240.0  # two tries fit inside NCCL's ten-minute timeout
BUSY_LIMIT = 1800.0
START_ALLOWANCE = 10.0  # a tight limit for samples isn't meant for worker_init_fn
_SLOWEST_FACTOR = 20
_SHORTER_BY = 10
_RECENT = 3600.0


class Activity(Enum):
    """What a stalled worker and its children did between two looks."""

    NONE = auto()
    CPU = auto()  # and nothing else
    IO = auto()


class Pace:
    """Tracks the slowest recent sample, over all workers."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()  # (when, seconds), slowest first

    def note(self, seconds: float, now: float) -> None:
        while self._falling and self._falling[-1][1] <= seconds:
            self._falling.pop()
        self._falling.append((now, seconds))
        while self._falling[0][0] < now - _RECENT:
            self._falling.popleft()

    @property
    def slowest(self) -> float:
        return self._falling[0][1] if self._falling else 0.0


class Stall:
    """One worker's time without progress."""

    def __init__(self, sample_timeout: float | str | None, may_wait_for_data: bool, pace: Pace) -> None:
        self._timeout = sample_timeout
        self.may_wait_for_data = may_wait_for_data
        self._pace = pace
        self._beat: object = None
        self._is_sample = True
        self._next_report = FIRST_REPORT
        self._last_busy = 0.0
        self.is_busy = False  # at the latest look, it was doing something that earns the long limit
        self.seconds = 0.0

    def observe(self, beat: object, owes_work: bool, elapsed: float, now: float, is_sample: bool = True) -> None:
        """`elapsed` excludes time spent suspended. `is_sample` is False while the worker starts or exits."""
        if owes_work and beat == self._beat:
            self.seconds += elapsed
            return
        if self.seconds and self._is_sample:
            self._pace.note(self.seconds, now)
        self._is_sample = is_sample
        self._beat = beat if owes_work else None
        self.seconds = self._last_busy = 0.0
        self.is_busy = False
        self._next_report = FIRST_REPORT

    def note_activity(self, activity: Activity, is_first_sample: bool) -> None:
        """A first sample may compile code or build a cache. A later one that only computes is taken to be looping."""
        self.is_busy = activity is Activity.IO or (activity is Activity.CPU and is_first_sample)
        if self.is_busy:
            self._last_busy = self.seconds

    def limit(self, starting: bool = False) -> float:
        """The value of `seconds` at which the worker is to be killed, if it goes on as it is."""
        if isinstance(self._timeout, (int, float)):
            return max(self._timeout, START_ALLOWANCE) if starting else self._timeout
        if self._timeout is None or self.may_wait_for_data:
            return math.inf
        return self._automatic_limit(math.inf if self.is_busy else self._last_busy)

    def _automatic_limit(self, busy_until: float) -> float:
        return max(min(busy_until + IDLE_LIMIT, BUSY_LIMIT), _SLOWEST_FACTOR * self._pace.slowest)

    def short_limit(self) -> float:
        """Like `limit`, for a sample that has hung before, or a line where others have. Being busy earns nothing."""
        is_automatic = self._timeout == "auto" and not self.may_wait_for_data
        limit = self._automatic_limit(0.0) if is_automatic else self.limit()
        return min(limit, max(limit / _SHORTER_BY, _SLOWEST_FACTOR * self._pace.slowest))

    def report_is_due(self) -> bool:
        if self.seconds < self._next_report:
            return False
        self._next_report = min(2 * self._next_report, self._next_report + 600)
        return True
