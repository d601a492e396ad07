"""Watching the workers' memory, and explaining a SIGKILL."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Callable, Collection

from ..._faults.records import ON_A_SAMPLE, Phase
from ..._options import Options
from ..._platform.limits import Limit, Limits
from ..._text import duration, size
from ..._transport.status_page import (
    BATCHES,
    CLAIM,
    FOR_MEMORY,
    FRESH,
    LIMIT,
    PHASE,
    RECYCLE,
    ROOM,
    SIZE,
    STOP,
    StatusPage,
)
from ..watched_worker import WatchedWorker
from . import rules

SYSTEM_ROOT = "/"
_BUSY_INTERVAL, _IDLE_INTERVAL = 0.008, 0.06  # seconds between checks, under an explicit budget
_LIMITS_INTERVAL = 2.0
_KILL_LASTS = 60.0  # a large process takes a while to die after the kernel has counted it
_IN_USER_CODE = (*ON_A_SAMPLE, Phase.BATCH, Phase.CONTROL, Phase.STARTING)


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
    def __init__(
        self, options: Options, workers_hold_data: bool, status_page: StatusPage, warn: Callable[[str], None]
    ) -> None:
        self._budget = options.budget_bytes
        self._acts = options.memory_budget is not None
        self._workers_hold_data = workers_hold_data
        self._status_page = status_page
        self._warn = warn
        self._limits = Limits(SYSTEM_ROOT)
        self._in_cgroup, self._on_host = map(_Tally, self._limits.oom_kills())
        self._limit: Limit | None = None
        self._read_at, self._total_then = -math.inf, 0
        self._trend = rules.Trend()
        self._warned_of_brink = False
        self._is_killed_as_a_group = self._limits.kills_as_a_group()

    def offer_to_oom_killer(self, pid: int) -> None:
        """Have the kernel kill this worker before the trainer, which can't be replaced.

        Where the whole container would die with it, that would only make this job the host's first victim.
        """
        if not self._is_killed_as_a_group:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
                file.write("1000")

    def interval(self, watched_workers: Collection[WatchedWorker]) -> float:
        if self._budget is None:
            return math.inf
        return (
            _BUSY_INTERVAL if any(watched.row[PHASE] != Phase.IDLE for watched in watched_workers) else _IDLE_INTERVAL
        )

    def look(self, watched_workers: Collection[WatchedWorker], at_tick: bool) -> None:
        if self._budget is not None:
            self._keep_to_budget(watched_workers, self._budget, at_tick)
        elif at_tick:
            for watched in watched_workers:
                watched.row[SIZE] = watched.measure()
                if watched.row[BATCHES] and not watched.row[FRESH]:
                    watched.row[FRESH] = max(watched.size, 1)  # 0 would mean that it has not been measured
        if at_tick:
            self._follow_limits(watched_workers, time.monotonic())  # measuring may have taken a while

    def _keep_to_budget(self, watched_workers: Collection[WatchedWorker], budget: int, at_tick: bool) -> None:
        """Handle unexpected growth during a batch. Between batches, the workers enforce the budget themselves."""
        busy = [watched for watched in watched_workers if watched.row[PHASE] != Phase.IDLE]
        for watched in watched_workers if at_tick else busy:
            row = watched.row
            row[SIZE] = watched.measure()
            row[CLAIM] = max(row[CLAIM], watched.size)
            if not row[BATCHES]:
                row[FRESH] = max(row[FRESH], watched.size_before_sample)
        if not busy and not at_tick:
            return
        loads = self._status_page.loads()
        usual_growth = max((watched.growth_when_new for watched in watched_workers), default=0)
        for watched in busy:
            if watched.row[PHASE] in _IN_USER_CODE and rules.is_runaway(
                loads, watched.worker, watched.growth_in_sample, usual_growth, budget
            ):
                self._stop_runaway(watched, f"memory_budget is {size(budget)}")
        if not rules.is_overrun(loads, budget):
            return
        largest = rules.largest_recyclable(loads, budget)
        if largest is not None:
            self._status_page.workers[largest][RECYCLE] = FOR_MEMORY
            if not self._workers_hold_data:  # a stream's worker may hold the only copies of its items
                self._status_page.workers[largest][STOP] = FOR_MEMORY
        elif rules.fresh_total(loads) > budget:
            for watched in busy:
                watched.row[STOP] = FOR_MEMORY

    def _stop_runaway(self, watched: WatchedWorker, against: str) -> None:
        if watched.kill_reason is None:
            watched.order_kill(
                "memory", f"took {size(watched.growth_in_sample)} in one step ({against}), and was killed"
            )

    def _follow_limits(self, watched_workers: Collection[WatchedWorker], now: float) -> None:
        total = sum(watched.size for watched in watched_workers)
        before, room_lost = self._limit, math.inf
        moved = before is not None and abs(total - self._total_then) > before.room / 50
        if moved or now - self._read_at >= _LIMITS_INTERVAL:
            self._read_limits(now)
            self._total_then = total
            if before is not None and self._limit is not None:
                room_lost = before.room - self._limit.room
        if all(watched.row[BATCHES] for watched in watched_workers) or self._trend.has_begun:
            self._trend.note(now, total, room_lost)
        limit = self._limit
        if not self._acts or limit is None:
            return
        nearest = limit
        if self._budget is not None and self._workers_hold_data and self._budget - total < limit.room:
            # Recycling may cost a stream its state.
            nearest = Limit("memory_budget", self._budget, self._budget - total)
        if (self._budget is None or nearest is not limit) and self._trend.warning_is_due(nearest.room):
            left = duration(nearest.room / self._trend.rate)
            self._warn(
                f"the workers hold {size(total)} and are growing by {_rate(self._trend.rate)}. At that rate "
                f"{nearest.name} ({size(nearest.total)}) will be reached in {left}."
            )
        if self._budget is None and limit.room < rules.brink(limit.total, self._trend.burst):
            self._act_at_brink(watched_workers, limit, total)

    def _act_at_brink(self, watched_workers: Collection[WatchedWorker], limit: Limit, total: int) -> None:
        is_urgent = limit.room < rules.brink(limit.total, 0)
        if not self._workers_hold_data:  # a stream's worker may hold the only copy of a replay buffer
            for watched in watched_workers:
                if watched.row[PHASE] in _IN_USER_CODE and watched.growth_in_sample > max(
                    2 * limit.room, limit.total / 8
                ):
                    self._stop_runaway(watched, f"{limit.name} is {size(limit.total)}")
                    return
            largest = rules.worth_recycling(self._status_page.loads(), limit.total)
            if largest is not None:
                self._status_page.workers[largest][RECYCLE] = FOR_MEMORY
            leaving = [watched.row for watched in watched_workers if watched.row[RECYCLE]]
            for row in leaving:
                if is_urgent and row[PHASE] in ON_A_SAMPLE:  # the rest of its batch might not fit
                    row[STOP] = FOR_MEMORY
            if leaving:
                return
        if is_urgent and not self._warned_of_brink:
            self._warned_of_brink = True
            why = "a stream could lose its state" if self._workers_hold_data else "that wouldn't help"
            self._warn(
                f"only {size(limit.room)} of {limit.name} ({size(limit.total)}) is left. The workers hold "
                f"{size(total)}, and are not being recycled because {why}."
            )

    def _read_limits(self, now: float) -> None:
        self._read_at = now
        self._limit = limit = self._limits.tightest()
        if limit is not None:
            self._status_page.supervisor[ROOM], self._status_page.supervisor[LIMIT] = (
                max(0, int(limit.room)),
                int(limit.total),
            )
        self._count_kills(now)

    def _count_kills(self, now: float) -> None:
        kills = self._limits.oom_kills()
        self._in_cgroup.note(kills.in_cgroup, now)
        self._on_host.note(kills.on_host, now)

    def explain_sigkill(self, watched: WatchedWorker, now: float) -> tuple[str, str | None]:
        """A description of the death, and the quarantine reason if a sample can be to blame."""
        self._count_kills(now)
        # Prefer the reading from before the death, which has freed memory.
        limit = self._limit if self._limit and self._limit.kills else self._limits.tightest(that_kills=True)
        against = f"{limit.name} ({size(limit.total)})" if limit else "a memory limit"
        first, last = size(watched.first_size), size(watched.size)
        grown = ""
        if watched.first_size:  # 0 if the worker died before it was measured
            grown = f". Its memory had gone from {first} to {last} in {duration(now - watched.born)}"
            grown = f". Its memory had come to {last}" if first == last else grown
        in_cgroup, on_host = self._in_cgroup.claim(), self._on_host.claim()
        if in_cgroup:
            return f"was killed by the kernel's OOM killer (SIGKILL): {against} was reached{grown}", "memory"
        if on_host and not self._in_cgroup.is_kept:
            cause = f"The sender is unknown, but was probably the kernel's OOM killer at {against}"
        elif self._in_cgroup.is_kept or self._on_host.is_kept:
            cause = "The sender is unknown: the kernel recorded no out-of-memory kill"
        else:
            cause = "The sender is unknown: this system gives no count of out-of-memory kills"
        return f"was killed by SIGKILL. {cause}{grown}", None


def _rate(per_second: float) -> str:
    return f"{size(per_second)} a second" if per_second >= 1 << 20 else f"{size(3600 * per_second)} an hour"
