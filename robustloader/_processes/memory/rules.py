"""When to recycle a worker, kill one or warn, given how much memory each has."""

from __future__ import annotations

from collections import deque
from typing import Sequence

from ..._transport.status_page import Load

_MIB = 1 << 20
_OVERRUN = 1.02  # past this multiple of the budget, a worker abandons its current batch
_OUTLIER = 1.5  # up to this multiple of what good samples took, it is the budget that is at fault
_BRINK_SHARE = 0.05
_WIDEST_BRINK = 4096 * _MIB
_SECONDS_TO_ACT = 2.0
_TREND_SECONDS = 600.0
_TREND_POINTS = 64


def next_claim(load: Load) -> int:
    return load.size + load.growth if load.batches else max(load.size, load.fresh)


def expected_growth(before: int, latest: int) -> int:
    """Quick to rise and slow to fall, since a leak may come in steps."""
    return max(latest, before * 7 // 8)


def largest_recyclable(loads: Sequence[Load], budget: int) -> int | None:
    """The largest worker worth recycling. A new process always does one batch first, so loading never stops."""
    candidates = [
        worker
        for worker, load in enumerate(loads)
        if load.batches and not load.leaving and load.size + load.growth - load.fresh > budget / (32 * len(loads))
    ]
    return max(candidates, key=lambda worker: loads[worker].size, default=None)


def fits(loads: Sequence[Load], budget: int) -> bool:
    return sum(load.claim for load in loads) <= budget


def is_overrun(loads: Sequence[Load], budget: int) -> bool:
    return sum(load.size for load in loads if not load.leaving) > _OVERRUN * budget


def fresh_total(loads: Sequence[Load]) -> int:
    return sum(load.fresh for load in loads)


def is_runaway(loads: Sequence[Load], worker: int, growth_in_sample: int, usual_growth: int, budget: int) -> bool:
    """Whether one sample has taken more than there would be room for if every worker were new.

    `usual_growth` is the most that good samples have added to a new worker.
    """
    own = loads[worker]
    needed = fresh_total(loads)
    if not own.batches:  # the growth may be a new worker's normal start-up, which must not count twice
        if own.size <= _OVERRUN * own.fresh or growth_in_sample <= _OUTLIER * usual_growth:
            return False
        needed += own.size - growth_in_sample - own.fresh
    return growth_in_sample > max(budget - needed, budget // 8)


def brink(limit: int, rate: float) -> float:
    """The amount of free memory below which the OOM killer is too close to wait any longer."""
    return min(_BRINK_SHARE * limit, _WIDEST_BRINK) + _SECONDS_TO_ACT * max(rate, 0.0)


def worth_recycling(loads: Sequence[Load], limit: int) -> int | None:
    """The worker that has grown most, if that is enough to help."""
    gains = {worker: load.size - load.fresh for worker, load in enumerate(loads) if load.batches}
    worker = max(gains, key=gains.__getitem__, default=None)
    if worker is None or any(load.leaving for load in loads):
        return None
    return worker if gains[worker] >= max(brink(limit, 0) / 16, loads[worker].size / 5, 16 * _MIB) else None


class Trend:
    """Tracks the growth of the workers' total memory, and decides when to warn."""

    def __init__(self) -> None:
        self._points: deque[tuple[float, int]] = deque(maxlen=_TREND_POINTS)
        self._latest = (0.0, 0)
        self._start: int | None = None
        self._warned_at: float = float("inf")  # the free memory at the last warning
        self.burst = 0.0  # bytes a second, between the last two readings

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    def note(self, now: float, total: int, room_lost: float = float("inf")) -> None:
        """`total` jumps when copied pages are counted, late. So a burst is no more than the free memory lost."""
        if self._start is None:
            self._start = total
        elif now > self._latest[0]:
            self.burst = min(total - self._latest[1], room_lost) / (now - self._latest[0])
        self._latest = (now, total)
        if not self._points or now - self._points[-1][0] >= min(now - self._points[0][0], _TREND_SECONDS) / 16:
            self._points.append(self._latest)

    @property
    def rate(self) -> float:
        """Bytes a second, or 0 unless memory grew in both halves of the recent past. That ignores a filled cache."""
        if len(self._points) < 3:
            return 0.0
        first, middle, last = self._points[0], self._points[len(self._points) // 2], self._latest
        rates = [(b[1] - a[1]) / (b[0] - a[0]) if b[0] > a[0] else 0.0 for a, b in ((first, middle), (middle, last))]
        return rates[1] if min(rates) > 0 and rates[1] > rates[0] / 8 else 0.0

    def warning_is_due(self, room: int) -> bool:
        """True once growth has taken a quarter of the free memory, and again each time the remainder halves."""
        grown = self._latest[1] - (self._start or 0)
        if 3 * grown < room or room >= self._warned_at / 2 or not self.rate:
            return False
        self._warned_at = max(room, 0) if room > grown / 16 else 0
        return True
