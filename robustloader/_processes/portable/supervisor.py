"""The supervisor on systems other than Linux: a thread of the trainer.

Workers can't be forked there, so a process that held a copy of the dataset would start them no sooner. The trainer
starts them, and this thread only watches and reaps them.
"""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from functools import partial
from typing import Any, Callable

import psutil

from ..._faults.hangs import SHORT_TIME_TO_FINISH
from ..._platform import libc
from ..._platform.families import Family
from ..._platform.handover import Descriptor
from ..._platform.spawning import TwoSteps
from ..._platform.surroundings import Surroundings
from ..._transport.pipes import TrainersEnd
from ..._transport.status_page import STACK_END, STACK_WANTED, THEN_EXIT, THEN_GO_ON, StatusPage
from ..supervisor import Supervisor, SupervisorConfig
from ..watched_worker import ExplainSigkill, WatchedWorker
from .worker import set_up, work

_POLL_WHILE_EXITING = 0.005
_FIRST_WINDOWS_EXCEPTION = 0x80000000
# The statuses from PowerShell's Stop-Process, from Ctrl-C, and from psutil and `os.kill`.
_FROM_OUTSIDE = (0xFFFFFFFF, 0xC000013A, signal.SIGTERM)
_TIME_TO_DIE = 2.0


class SupervisorThread(Supervisor["PortableWorker"]):
    """It appends to `reports` what a supervisor process would send, and then calls `on_news`."""

    def __init__(self, config: SupervisorConfig, status_page: StatusPage, on_news: Callable[[], None]) -> None:
        self._on_news = on_news
        self.reports: deque[Any] = deque()
        super().__init__(config, status_page, partial(_report, self.reports, on_news))  # a method would make a cycle
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopping = False
        self._time_to_finish = SHORT_TIME_TO_FINISH
        self.error: Exception | None = None  # that ended the thread
        self._thread = threading.Thread(target=self._run, name="robustloader-supervisor", daemon=True)
        self._thread.start()

    def new_worker(self, worker: int) -> PortableWorker:
        return PortableWorker(worker, self._status_page, self._progress.new_stall(), self._config.options.budget_bytes)

    def watch(self, watched: PortableWorker) -> None:
        """The trainer adds workers, and only this thread removes them."""
        self._watched[watched.worker] = watched

    def wake(self) -> None:
        self._wake_ups.put(None)

    def _run(self) -> None:
        try:
            self.keep_watch()
        except Exception as error:
            self.error = error
            self._on_news()
        self._stop_workers()

    def _wait(self, seconds: float) -> bool:
        everyone = list(self._watched.values())
        is_exiting = any(watched.channel.ended for watched in everyone)
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=max(0.0, min(seconds, _POLL_WHILE_EXITING) if is_exiting else seconds))
        for watched in everyone:
            if watched.has_exited:
                self._end(watched)
        return not self._is_stopping

    def _end(self, watched: PortableWorker) -> None:
        del self._watched[watched.worker]
        self._report_end(watched, watched.reap())

    def _stop_workers(self) -> None:
        self._status_page.order_stop()
        everyone, deadline = list(self._watched.values()), time.monotonic() + self._time_to_finish
        for watched in everyone:
            watched.channel.stop_sending()
        while time.monotonic() < deadline and not all(each.has_exited for each in everyone):
            time.sleep(_POLL_WHILE_EXITING)
        for watched in everyone:
            if watched.has_exited:
                self._end(watched)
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


if sys.platform == "win32":
    from ..._platform.windows_processes import start
else:
    from ..._platform.processes import start


class PortableWorker(WatchedWorker):
    def start(
        self, method: str, source: Any, status_file: int, channel: TrainersEnd, surroundings: Surroundings | None
    ) -> None:
        self._clear_row(inherited=0)
        self.row[STACK_END] = self.row[STACK_WANTED] = 0
        self.channel = channel
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._stacks = libc.memory_file()
            self._fds.append(self._stacks)
            self._family = family = Family()
            on_failure.callback(family.end)
            status_file, stacks = Descriptor(status_file), Descriptor(self._stacks)
            first = partial(set_up, family.ticket, surroundings)
            then = partial(work, self.worker, source, status_file, channel.other_end, stacks)
            steps = TwoSteps(f"robustloader-worker-{self.worker}", first, then)
            pythons_variables = surroundings.for_a_new_python() if surroundings else contextlib.nullcontext()
            with contextlib.closing(steps), pythons_variables:
                self._process = start(method, steps.name, steps)
            on_failure.callback(self.reap)
            family.admit(self._process)
            channel.start()
            on_failure.pop_all()
        self._note_started(self._process.pid)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        self._process.send()
        self._family.end()

    def reap(self) -> int | None:
        """Kill it unless it has exited, and take in its last messages. Returns its exit status."""
        self.kill()
        self._process.end()
        self.channel.finish(_TIME_TO_DIE)
        return self._process.poll()

    def _request_stack(self, then_die: bool) -> None:
        self.row[STACK_WANTED] = THEN_EXIT if then_die else THEN_GO_ON

    def _io_bytes(self, process: psutil.Process) -> int:
        with contextlib.suppress(AttributeError):  # macOS doesn't count them
            counts = process.io_counters()
            # Windows counts a socket's traffic as "other".
            return counts.read_bytes + counts.write_bytes + getattr(counts, "other_bytes", 0)
        return 0

    def _cause_of(self, status: int, explain_sigkill: ExplainSigkill) -> tuple[str, str | None]:
        is_windows = sys.platform == "win32"
        from_outside = f"was ended with status {status}, probably by another program", None
        if is_windows and status in _FROM_OUTSIDE:
            return from_outside
        if 0 < status < _FIRST_WINDOWS_EXCEPTION and self.is_importing:
            return super()._cause_of(status, explain_sigkill)
        if is_windows and status >= _FIRST_WINDOWS_EXCEPTION:
            return f"crashed with the Windows exception 0x{status:08X}", "crash"
        # A worker that ends itself writes its stack first. That is the only sign where the status tells nothing.
        has_stack = os.fstat(self._stacks).st_size > max(self._dump_read, self.row[STACK_END])
        if is_windows and status >= 0 and not has_stack:
            return from_outside
        if why := self._process.why_status_is_lost:
            return f"ended, with a status that is lost since {why}", "crash" if has_stack else None
        return super()._cause_of(status, explain_sigkill)
