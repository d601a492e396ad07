"""How many workers `autotune=True` runs.

It predicts the number that keeps the trainer fed, from the time that a batch takes and the time of a step, and stays
within the cores and the memory. After adding workers it checks that batches haven't become slower in proportion, as
they do when a server or a disk is the limit.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from .cpus import workers_to_fill
from .timings import Cost

_HEADROOM = 1.2
_MOST_GROWTH = 4  # times, in one change
_STARVED = 0.03  # the share of its time that the trainer waits
_FULLY_BUSY = 0.8
_LEAST_GAIN = 0.5  # of the gain that the added workers should have given
_BATCHES_REMEMBERED = 500
_CONDITIONS_DIFFER = 1.5
_SECONDS_BEFORE_RETIRING, _PERIODS_BEFORE_RETIRING = 3.0, 3
_FIRST_HOLD, _LONGEST_HOLD = 30.0, 600.0


@dataclass
class Period:
    """What has happened with one number of workers."""

    seconds: float = 0.0
    waited: float = 0.0  # by the trainer
    delivered: int = 0
    made: int = 0
    working: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    times: list[float] = field(default_factory=list)

    def add(self, cost: Cost) -> None:
        self.made += cost.batches
        self.working += cost.seconds
        self.cpu += cost.computing
        self.queued += cost.queued
        self.times.append(cost.seconds / cost.batches)

    def is_enough(self, workers: int) -> bool:
        return self.made >= workers and self.delivered >= 2


class Decision(NamedTuple):
    workers: int
    why: str


class _Trial(NamedTuple):
    """How things stood before workers were added."""

    workers: int
    batch_seconds: float
    has_failed_once: bool = False  # a worker's first batch is often slow


class Autotuner:
    def __init__(self, workers: int, most: int, cores: float) -> None:
        self.workers = workers
        self.most = most
        self._cores = cores
        self._batches = self._times_the_usual = 0.0  # fading sums
        self._trial: _Trial | None = None
        self._ceiling: _Trial | None = None  # more workers than this haven't helped
        self._hold, self._held = _FIRST_HOLD / 2, 0.0
        self._surplus: list[tuple[float, int]] = []  # the latest periods, if each had more workers than it wanted

    def decide(self, period: Period, fitting_in_memory: int) -> Decision | None:
        change = self._change_for(period, max(1, fitting_in_memory))
        if change is not None:
            self.workers, self._surplus = change.workers, []
        return change

    def _change_for(self, period: Period, fitting: int) -> Decision | None:
        workers, usual, waiting = self.workers, statistics.median_low(period.times), period.waited / period.seconds
        if fitting < workers:
            self._trial = None
            return Decision(fitting, "no more fit in memory")
        if self._trial is not None:
            change = self._judge_trial(self._trial, usual, waiting)
            if change is not None or self._trial is not None:
                return change
        self._review_ceiling(period, usual)
        step = max(period.seconds - period.waited, 1e-9) / period.delivered
        needed = math.ceil(_HEADROOM * self._mean_batch_seconds(period, usual) / step)
        if waiting > _STARVED and period.working > _FULLY_BUSY * workers * period.seconds:
            needed = max(needed, workers + 1)
        by_cores = workers_to_fill(self._cores, period.working - period.queued, period.cpu)
        wanted = min(needed, by_cores, fitting, self.most, self._ceiling.workers if self._ceiling else self.most)
        if wanted > workers and waiting > _STARVED:
            self._trial = _Trial(workers, usual)
            return Decision(min(wanted, _MOST_GROWTH * workers), f"the trainer waits {waiting:.0%} of the time")
        return self._retire_surplus(period, min(math.ceil(_HEADROOM * needed), by_cores), by_cores < needed)

    def _mean_batch_seconds(self, period: Period, usual: float) -> float:
        """The usual time follows a change at once. What stragglers add to it shows only over many batches."""
        kept = max(0.0, 1 - period.made / _BATCHES_REMEMBERED)
        self._batches = kept * self._batches + period.made
        self._times_the_usual = kept * self._times_the_usual + period.working / usual
        return usual * self._times_the_usual / self._batches

    def _judge_trial(self, before: _Trial, usual: float, waiting: float) -> Decision | None:
        self._trial = None
        expected = self.workers / before.workers
        speed_up = expected * before.batch_seconds / usual
        if waiting <= _STARVED or speed_up - 1 >= _LEAST_GAIN * (expected - 1):
            return None
        if not before.has_failed_once:
            self._trial = before._replace(has_failed_once=True)
            return None
        useful = min(self.workers, max(before.workers, math.ceil(before.workers * speed_up * _HEADROOM - 0.5)))
        self._ceiling = _Trial(useful, max(before.batch_seconds, usual * useful / self.workers / _CONDITIONS_DIFFER))
        self._hold, self._held = min(2 * self._hold, _LONGEST_HOLD), 0.0
        return Decision(useful, "more workers only made each batch slower") if useful < self.workers else None

    def _review_ceiling(self, period: Period, usual: float) -> None:
        """It is lifted after a while, or at once if batches take another time than they should under it."""
        if self._ceiling is not None:
            self._held += period.seconds
            ratio = usual / self._ceiling.batch_seconds
            if self._held > self._hold or not 1 / _CONDITIONS_DIFFER < ratio < _CONDITIONS_DIFFER**2:
                self._ceiling = None

    def _retire_surplus(self, period: Period, wanted: int, lacks_cores: bool) -> Decision | None:
        if wanted >= self.workers:
            self._surplus = []
            return None
        self._surplus.append((period.seconds, wanted))
        seconds, numbers = zip(*self._surplus)
        if sum(seconds) < _SECONDS_BEFORE_RETIRING or len(seconds) < _PERIODS_BEFORE_RETIRING:
            return None
        return Decision(max(numbers), "there are no cores for more" if lacks_cores else "the rest were idle")
