"""The supervisor's loop, and what it and the trainer tell each other.

It decides only when to kill a worker, since that can't wait for the trainer. The trainer decides what a death means
for the batches. On Linux it is a process (`linux/`), and elsewhere a thread of the trainer (`portable/`).
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any, Callable, Generic, NamedTuple, TypeVar

from .._faults.records import Death, Notice, Phase
from .._options import Options
from .._transport.status_page import PHASE, StatusPage
from .memory.watch import MemoryWatch
from .progress import ProgressWatch
from .watched_worker import WatchedWorker

_W = TypeVar("_W", bound=WatchedWorker)


class SupervisorConfig(NamedTuple):
    """All that the supervisor knows of the loader."""

    trainer_pid: int
    start_method: str
    workers: int  # to start at once
    may_wait_for_data: bool
    workers_hold_data: bool
    options: Options
    script: dict[str, Any] = {}  # for workers that are not forked from the trainer to import


class Supervisor(ABC, Generic[_W]):
    def __init__(self, config: SupervisorConfig, status_page: StatusPage, report: Callable[[Any], None]) -> None:
        """`report` takes a message for the trainer."""
        self._config = config
        self._status_page = status_page
        self._report = report
        self._watched: dict[int, _W] = {}  # by worker id
        self._progress = ProgressWatch(config.options.sample_timeout, config.may_wait_for_data, report)
        self._memory = MemoryWatch(
            config.options, config.workers_hold_data, status_page, lambda text: report(Notice("memory", text))
        )

    def keep_watch(self) -> None:
        """Until the loader is closed or the trainer has gone."""
        progress, memory, watched_at = self._progress, self._memory, time.monotonic()
        while True:
            until_tick = watched_at + progress.tick - time.monotonic()
            if not self._wait(min(until_tick, memory.interval(list(self._watched.values())))):
                return
            everyone, now = list(self._watched.values()), time.monotonic()
            at_tick = now - watched_at >= progress.tick
            memory.look(everyone, at_tick)
            if at_tick:
                if (elapsed := self._time_with_the_trainer(now - watched_at)) is None:
                    return
                for stuck in progress.look(everyone, elapsed, now):
                    self._end(stuck)
                watched_at = now

    @abstractmethod
    def _wait(self, seconds: float) -> bool:
        """Wait for up to so long, and deal with any worker that has ended. False if it is time to stop."""

    @abstractmethod
    def _end(self, watched: _W) -> None:
        """Stop watching a worker that is stuck in the kernel, and report it."""

    def _time_with_the_trainer(self, seconds: float) -> float | None:
        """How much of the time since the last tick counts towards a hang. None if the trainer has gone."""
        return seconds

    def _report_end(self, watched: _W, status: int | None) -> Death | None:
        """None if the worker left of its own accord."""
        has_left = watched.row[PHASE] == Phase.LEFT
        death = None if has_left else watched.describe_death(status, self._memory.explain_sigkill)
        watched.release_memory()
        self._report(death or Left(watched.worker))
        return death

    def note_known_hang(self, trace: str) -> None:
        self._progress.note_known_hang(trace)


# Trainer to supervisor


class EnsureWorker(NamedTuple):
    """Start this worker, unless it is running."""

    worker: int
    is_retry: bool = False  # the previous process never got going, so this doesn't count as another restart


class KnownHang(NamedTuple):
    """Samples have hung at this stack, so a worker that stalls there again is killed sooner."""

    trace: str


# Supervisor to trainer. A death is sent as a `Death`.


class Started(NamedTuple):
    """Comes with the trainer's end of a channel to the new worker."""

    worker: int
    pid: int


class Refused(NamedTuple):
    worker: int
    error: OSError


class Left(NamedTuple):
    """The worker ended of its own accord, and has told the trainer why."""

    worker: int
