"""Watching the workers' heartbeats: reporting a stall, and killing a worker that has hung."""

from __future__ import annotations

from typing import Callable, Collection, TypeVar

from .._faults.hangs import IDLE_LIMIT, TIME_TO_FINISH, Pace, Stall
from .._faults.records import ON_A_SAMPLE, Phase, Stalled
from .._text import duration
from .._transport.status_page import HAS_HUNG, HAS_LIMIT, JOB, PHASE, POSITION, SLOWEST
from .watched_worker import WatchedWorker

_TICK, _SHORTEST_TICK = 0.25, 0.005
_USAGE_INTERVAL = 10.0
_DEADLOCKED = "was deadlocked, with each of its threads waiting for a lock or for another thread, and was killed"
_W = TypeVar("_W", bound=WatchedWorker)


class ProgressWatch:
    def __init__(self, timeout: float | str | None, may_wait_for_data: bool, post: Callable[[Stalled], None]) -> None:
        self._timeout = timeout
        self._may_wait_for_data = may_wait_for_data
        self._post = post
        self._pace = Pace()
        self._known_hangs: set[str] = set()
        self.tick = _TICK  # seconds between looks
        self._look_often(8)

    def _look_often(self, times_in_a_timeout: int) -> None:
        if isinstance(self._timeout, (int, float)):
            self.tick = min(self.tick, max(self._timeout / times_in_a_timeout, _SHORTEST_TICK))

    def new_stall(self) -> Stall:
        return Stall(self._timeout, self._may_wait_for_data, self._pace)

    def note_known_hang(self, trace: str) -> None:
        self._known_hangs.add(trace)
        self._look_often(50)

    def look(self, everyone: Collection[_W], elapsed: float, now: float) -> list[_W]:
        """Returns the workers that are stuck in the kernel, and must be abandoned."""
        elapsed = min(elapsed, 2 * self.tick)  # a long gap means that this process was suspended, and the job with it
        for watched in everyone:
            is_sample = watched.row[PHASE] not in (Phase.STARTING, Phase.IDLE, Phase.LEFT)
            watched.stall.may_wait_for_data = self._may_wait_for_data and not watched.row[HAS_LIMIT]
            watched.stall.observe(watched.beat, watched.owes_work, elapsed, now, is_sample)
            if watched.row[SLOWEST]:
                self._pace.note(watched.row[SLOWEST] / 1e6, now)
                watched.row[SLOWEST] = 0
        stuck = []
        for watched in everyone:
            if watched.enforce(now):
                stuck.append(watched)
            elif watched.kill_reason is None:
                self._check_progress(watched, elapsed, now)
        return stuck

    def _check_progress(self, watched: WatchedWorker, elapsed: float, now: float) -> None:
        stall = watched.stall
        if not stall.seconds:
            watched.forget_usage()
            watched.stack_check = None
            watched.is_reporting = False
            return
        if watched.row[PHASE] == Phase.LEFT:  # a thread that the dataset started may keep the worker from exiting
            if stall.seconds > TIME_TO_FINISH:
                watched.kill()
            return
        if self._timeout is not None and stall.seconds >= _TICK and watched.is_deadlocked():
            watched.order_kill("hang", _DEADLOCKED, deadlocked=True)
            return
        if (stall.seconds - elapsed) // _USAGE_INTERVAL < stall.seconds // _USAGE_INTERVAL:
            stall.note_activity(watched.activity(now), watched.is_on_first_sample)
        stopped = watched.is_stopped
        limit = stall.limit(starting=watched.row[PHASE] == Phase.STARTING and not stopped)
        if watched.is_importing and not stopped:
            limit = max(limit, IDLE_LIMIT)
        if stall.seconds >= limit or (not stopped and self._hangs_again(watched)):
            state = "was frozen by a signal" if stopped else "hung, with no progress"
            watched.order_kill("hang", f"{state} for {duration(stall.seconds)}, and was killed")
        elif watched.is_reporting:  # the worker has had one tick to write its stack
            watched.is_reporting = False
            self._report(watched, limit, stopped)
        elif stall.report_is_due():
            if not stopped:
                watched.ask_for_stack()
            watched.is_reporting = True

    def _report(self, watched: WatchedWorker, limit: float, stopped: bool) -> None:
        stall, stack = watched.stall, watched.stack()
        is_at_a_known_hang = self._may_be_at_a_known_hang(watched) and stack.trace in self._known_hangs
        if not stopped and (watched.row[HAS_HUNG] or is_at_a_known_hang):
            limit = stall.short_limit()
        position = watched.row[POSITION] if watched.row[PHASE] in ON_A_SAMPLE else None
        facts = (stall.seconds, limit, stall.is_busy, stopped, stack.text)
        self._post(Stalled(watched.worker, watched.row[JOB], position, *facts))

    def _may_be_at_a_known_hang(self, watched: WatchedWorker) -> bool:
        return bool(self._known_hangs) and watched.row[PHASE] in ON_A_SAMPLE and watched.stack_check != "read"

    def _hangs_again(self, watched: WatchedWorker) -> bool:
        """Whether the worker has stalled past the short limit, in a step or at a stack that has hung before."""
        if watched.stall.seconds < watched.stall.short_limit():
            return False
        if watched.row[HAS_HUNG]:
            return True
        if not self._may_be_at_a_known_hang(watched):
            return False
        if watched.stack_check is None:
            watched.stack_check = "asked"
            watched.ask_for_stack()
            return False
        stack = watched.stack()
        if stack.text:  # empty if the worker hasn't written its stack yet
            watched.stack_check = "read"
        return stack.trace in self._known_hangs
