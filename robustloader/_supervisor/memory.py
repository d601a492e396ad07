"""Watching the workers' memory, and explaining a SIGKILL."""

from __future__ import annotations

import math
from typing import Callable, Collection

from .._policy import memory
from .._policy.faults import ON_A_SAMPLE, Phase
from .._system.limits import Limit, Limits
from .._text import duration, size
from .._transport.board import BATCHES, CLAIM, FOR_MEMORY, FRESH, LIMIT, PHASE, RECYCLE, ROOM, SIZE, STOP, Board
from .._transport.messages import Briefing
from .ward import Ward

SYSTEM_ROOT = "/"
_BUSY_INTERVAL, _IDLE_INTERVAL = 0.008, 0.06  # between looks, under an explicit budget
_LIMITS_INTERVAL = 2.0
_KILL_LASTS = 60.0  # a large process takes a while to die after the kernel has counted it
_IN_USER_CODE = (*ON_A_SAMPLE, Phase.BATCH, Phase.WITNESS, Phase.STARTING)


class _Tally:
    """The kernel's OOM kills that no worker's death has yet accounted for."""

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._unclaimed = 0
        self._at = 0.0
        self.is_kept = count is not None

    def note(self, count: int | None, now: float) -> None:
        if now - self._at > _KILL_LASTS:
            self._unclaimed = 0
        if count is not None and self._count is not None and count > self._count:
            self._unclaimed += count - self._count
            self._at = now
        self._count = count

    def claim(self) -> bool:
        claimed = self._unclaimed > 0
        self._unclaimed -= claimed
        return claimed


class MemoryWatch:
    def __init__(self, briefing: Briefing, board: Board, warn: Callable[[str], None]) -> None:
        self._budget = briefing.options.budget_bytes
        self._acts = briefing.options.memory_budget is not None
        self._is_stream = briefing.is_stream
        self._board = board
        self._warn = warn
        self._limits = Limits(SYSTEM_ROOT)
        self._in_cgroup, self._on_host = map(_Tally, self._limits.oom_kills())
        self._limit: Limit | None = None
        self._read_at, self._total_then = -math.inf, 0
        self._trend = memory.Trend()
        self._warned_of_brink = False

    def interval(self, wards: Collection[Ward]) -> float:
        if self._budget is None:
            return math.inf
        return _BUSY_INTERVAL if any(ward.row[PHASE] != Phase.IDLE for ward in wards) else _IDLE_INTERVAL

    def look(self, wards: Collection[Ward], now: float, at_tick: bool) -> None:
        if self._budget is not None:
            self._keep_to_budget(wards, self._budget, at_tick)
        elif at_tick:
            for ward in wards:
                ward.row[SIZE] = ward.measure()
                if ward.row[BATCHES] and not ward.row[FRESH]:
                    ward.row[FRESH] = ward.size
        if at_tick:
            self._follow_limits(wards, now)

    def _keep_to_budget(self, wards: Collection[Ward], budget: int, at_tick: bool) -> None:
        """The workers keep to it between batches. This is for growth that they didn't expect."""
        busy = [ward for ward in wards if ward.row[PHASE] != Phase.IDLE]
        for ward in wards if at_tick else busy:
            row = ward.row
            row[SIZE] = ward.measure()
            row[CLAIM] = max(row[CLAIM], ward.size)
            if not row[BATCHES]:
                row[FRESH] = max(row[FRESH], ward.size_before_sample)
        if not busy and not at_tick:
            return
        loads = self._board.loads()
        for ward in busy:
            if ward.row[PHASE] in _IN_USER_CODE and memory.is_runaway(
                loads, ward.worker, ward.growth_in_sample, budget
            ):
                self._stop_runaway(ward, f"memory_budget is {size(budget)}")
        if not memory.is_overrun(loads, budget):
            return
        largest = memory.largest_recyclable(loads, budget)
        if largest is not None:
            self._board.workers[largest][RECYCLE] = FOR_MEMORY
            if not self._is_stream:  # whose items in hand may be the only copies
                self._board.workers[largest][STOP] = FOR_MEMORY
        elif memory.fresh_total(loads) > budget:
            for ward in busy:
                ward.row[STOP] = FOR_MEMORY

    def _stop_runaway(self, ward: Ward, against: str) -> None:
        if ward.sentence is None:
            ward.condemn("memory", f"took {size(ward.growth_in_sample)} in one step ({against}), and was killed")

    def _follow_limits(self, wards: Collection[Ward], now: float) -> None:
        total = sum(ward.size for ward in wards)
        if all(ward.row[BATCHES] for ward in wards) or self._trend.has_begun:
            self._trend.note(now, total)
        moved = self._limit is not None and abs(total - self._total_then) > self._limit.room / 50
        if moved or now - self._read_at >= _LIMITS_INTERVAL:
            self._read_limits(now)
            self._total_then = total
        limit = self._limit
        if not self._acts or limit is None:
            return
        nearest = limit
        if self._budget is not None and self._is_stream and self._budget - total < limit.room:
            nearest = Limit("memory_budget", self._budget, self._budget - total)  # recycling may cost it its state
        if (self._budget is None or nearest is not limit) and self._trend.warning_is_due(nearest.room):
            left = duration(nearest.room / self._trend.rate)
            self._warn(
                f"the workers hold {size(total)} and are growing by {_rate(self._trend.rate)}. At that rate "
                f"{nearest.name} ({size(nearest.total)}) will be reached in {left}."
            )
        if self._budget is None and limit.room < memory.brink(limit.total, self._trend.burst):
            self._act_at_brink(wards, limit, total)

    def _act_at_brink(self, wards: Collection[Ward], limit: Limit, total: int) -> None:
        if not self._is_stream:  # its worker may hold the only copy of a replay buffer
            for ward in wards:
                if ward.row[PHASE] in _IN_USER_CODE and ward.growth_in_sample > max(2 * limit.room, limit.total / 8):
                    self._stop_runaway(ward, f"{limit.name} is {size(limit.total)}")
                    return
            loads = self._board.loads()
            largest = memory.worth_recycling(loads, limit.total)
            if largest is not None:
                self._board.workers[largest][RECYCLE] = FOR_MEMORY
            if largest is not None or any(load.leaving for load in loads):
                return
        if not self._warned_of_brink and limit.room < memory.brink(limit.total, 0):
            self._warned_of_brink = True
            why = "a stream could lose its state" if self._is_stream else "that wouldn't help"
            self._warn(
                f"only {size(limit.room)} of {limit.name} ({size(limit.total)}) is left. The workers hold "
                f"{size(total)}, and are not being recycled because {why}."
            )

    def _read_limits(self, now: float) -> None:
        self._read_at = now
        self._limit = limit = self._limits.tightest()
        if limit is not None:
            self._board.supervisor[ROOM], self._board.supervisor[LIMIT] = max(0, int(limit.room)), int(limit.total)
        self._count_kills(now)

    def _count_kills(self, now: float) -> None:
        kills = self._limits.oom_kills()
        self._in_cgroup.note(kills.in_cgroup, now)
        self._on_host.note(kills.on_host, now)

    def explain_sigkill(self, ward: Ward, now: float) -> tuple[str, str | None]:
        """How the worker ended, and what a sample would be quarantined as."""
        self._count_kills(now)
        limit = self._limit or self._limits.tightest()  # as it was: the death has made room
        against = f"{limit.name} ({size(limit.total)})" if limit else "a memory limit"
        grown = f". It had gone from {size(ward.first_size)} to {size(ward.size)} in {duration(now - ward.born)}"
        grown = grown if ward.first_size else ""  # it died before it was measured
        in_cgroup, on_host = self._in_cgroup.claim(), self._on_host.claim()
        if in_cgroup:
            return f"was killed by the kernel's OOM killer (SIGKILL): {against} was reached{grown}", "memory"
        if on_host and not self._in_cgroup.is_kept:
            cause = f"probably by the kernel's OOM killer at {against}, though that can't be proved"
        elif self._in_cgroup.is_kept or self._on_host.is_kept:
            cause = "and the kernel counted no OOM kill here, so the cause can't be proved"
        else:
            cause = "and this kernel doesn't count OOM kills, so the cause can't be proved"
        return f"was killed by SIGKILL, {cause}{grown}", None


def _rate(per_second: float) -> str:
    return f"{size(per_second)} a second" if per_second >= 1 << 20 else f"{size(3600 * per_second)} an hour"
