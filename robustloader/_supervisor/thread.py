"""The supervisor on systems other than Linux: a thread of the trainer.

Workers can't be forked there, so a process that held a copy of the dataset would start them no sooner. The trainer
starts them, and this thread only watches and reaps them.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from functools import partial
from typing import Any, Callable

from .._core.hangs import SHORT_TIME_TO_FINISH
from .._core.jobs import Notice
from .._faults.records import Death, Phase
from .._transport.messages import Left, SupervisorConfig
from .._transport.status_page import PHASE, StatusPage
from .memory import MemoryWatch
from .portable_worker import PortableWorker
from .progress import ProgressWatch

_POLL_WHILE_EXITING = 0.005


class SupervisorThread:
    """It appends to `reports` what a supervisor process would send, and then calls `on_news`."""

    def __init__(self, config: SupervisorConfig, status_page: StatusPage, on_news: Callable[[], None]) -> None:
        self._budget = config.options.budget_bytes
        self._status_page = status_page
        self._on_news = on_news
        self.reports: deque[Any] = deque()
        self._report = report = partial(_report, self.reports, on_news)  # a method would make a cycle with the watches
        self._progress = ProgressWatch(config, report)
        self._memory = MemoryWatch(config, status_page, lambda text: report(Notice("memory", text)))
        self._watched: dict[int, PortableWorker] = {}  # the trainer adds to it, and this thread removes
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopping = False
        self._time_to_finish = SHORT_TIME_TO_FINISH
        self.error: Exception | None = None  # that ended the thread
        self._thread = threading.Thread(target=self._run, name="robustloader-supervisor", daemon=True)
        self._thread.start()

    def new_worker(self, worker: int) -> PortableWorker:
        return PortableWorker(worker, self._status_page, self._progress.new_stall(), self._budget)

    def watch(self, watched: PortableWorker) -> None:
        self._watched[watched.worker] = watched

    def note_known_hang(self, trace: str) -> None:
        self._progress.note_known_hang(trace)

    def wake(self) -> None:
        self._wake_ups.put(None)

    def _run(self) -> None:
        try:
            self._keep_watch()
        except Exception as error:
            self.error = error
            self._on_news()
        self._stop_workers()

    def _keep_watch(self) -> None:
        watched_at = time.monotonic()
        while not self._is_stopping:
            everyone = list(self._watched.values())
            seconds = min(watched_at + self._progress.tick - time.monotonic(), self._memory.interval(everyone))
            is_exiting = any(watched.channel.ended for watched in everyone)
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=max(0.0, min(seconds, _POLL_WHILE_EXITING) if is_exiting else seconds))
            for watched in everyone:
                if watched.has_exited:
                    self._report(self._end(watched))
            everyone, now = list(self._watched.values()), time.monotonic()
            at_tick = now - watched_at >= self._progress.tick
            self._memory.look(everyone, at_tick)
            if at_tick:
                for stuck in self._progress.look(everyone, now - watched_at, now):
                    self._report(self._end(stuck))
                watched_at = now

    def _end(self, watched: PortableWorker) -> Death | Left:
        del self._watched[watched.worker]
        status, has_left = watched.reap(), watched.row[PHASE] == Phase.LEFT
        death = None if has_left else watched.describe_death(status, self._memory.explain_sigkill)
        watched.release_memory()
        return death or Left(watched.worker)

    def _stop_workers(self) -> None:
        self._status_page.order_stop()
        everyone, deadline = list(self._watched.values()), time.monotonic() + self._time_to_finish
        for watched in everyone:
            watched.channel.stop_sending()
        while time.monotonic() < deadline and not all(each.has_exited for each in everyone):
            time.sleep(_POLL_WHILE_EXITING)
        for watched in everyone:
            if watched.has_exited:
                self._report(self._end(watched))
            else:
                del self._watched[watched.worker]
                watched.reap()
                watched.close()

    def stop(self, seconds: float = 0.0) -> None:
        """End the workers, and wait for that. They get so long to finish."""
        self._time_to_finish, self._is_stopping = seconds, True
        self.wake()
        if threading.current_thread() is not self._thread:  # the garbage collector may call this there
            self._thread.join()
            self._stop_workers()  # any that the trainer started as the thread failed


def _report(reports: deque[Any], on_news: Callable[[], None], message: Any) -> None:
    reports.append(message)
    on_news()
