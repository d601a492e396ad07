"""The supervisor's main loop.

The supervisor decides only when to kill a worker, since that can't wait for the trainer. The trainer decides what a
death means for the batches.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

import psutil

from .._core.faults import ON_A_SAMPLE, Phase
from .._core.hangs import Pace, Stall
from .._core.jobs import Notice
from .._core.text import duration
from .._platform import descriptors, forks, libc, lifelines, processes, signals
from .._platform.heap import return_freed_memory
from .._platform.pages import map_shared
from .._transport.channel import Channel, close_all, wait_for
from .._transport.messages import EnsureWorker, KnownHang, Left, Refused, Stalled, Started, SupervisorConfig
from .._transport.pickled_dataset import PickledDataset
from .._transport.status_page import (
    ENDING,
    HAS_HUNG,
    JOB,
    PHASE,
    PID,
    POSITION,
    RESTARTS,
    SLOWEST,
    STOP,
    TICKS,
    StatusPage,
)
from .._worker.isolation import OWNER_VARIABLE
from .forking import can_fork_after_importing
from .memory import MemoryWatch
from .watched_worker import WatchedWorker, process_state

_TICK, _SHORTEST_TICK = 0.25, 0.005
_GRACE = 1.0  # for workers to finish the sample in hand
_USAGE_INTERVAL = 10.0
_UNASKED_STARTS = 3  # automatic restarts in a row of a worker that dies before it gets a job
_GONE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def supervise(config: SupervisorConfig, source: Any, status_file: int, channel_fd: int) -> None:
    libc.name_process("robust-super")
    libc.adopt_orphans()
    descriptors.make_offsets_private()  # so that every worker starts from the offsets of `iter()`
    supervisor = _Supervisor(config, source, status_file, channel_fd)
    try:
        supervisor.run()
    finally:
        supervisor.stop_workers()


class _Alarm:
    """A descriptor that becomes readable when a child ends."""

    def __init__(self) -> None:
        self.fd, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signals.outlive_job_wide_signals()
        signal.signal(signal.SIGCHLD, signals.do_nothing)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        signals.let_through()
        forks.keep_from_children(self)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fd, 4096)

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        close_all([self.fd, self._write_end])


class _Supervisor:
    def __init__(self, config: SupervisorConfig, source: Any, status_file: int, channel_fd: int) -> None:
        self._config = config
        self._source = source
        self._status_file = status_file
        self._status_page = StatusPage(map_shared(status_file).handle())
        self._channel = Channel(channel_fd)
        can_fork = not isinstance(source, PickledDataset) or can_fork_after_importing(
            source.modules, [channel_fd, *source.descriptors]
        )
        self._method = "fork" if can_fork else "spawn"
        lifelines.continue_instead(channel_fd)  # from here on, the supervisor itself checks that the trainer is alive
        processes.remove_openmp_file(os.getpid())
        if config.options.budget_bytes:
            return_freed_memory()  # a worker could otherwise grow unnoticed into free pages inherited from the trainer
        self._alarm = _Alarm()
        self._watched_workers: dict[int, WatchedWorker] = {}
        self._unasked = [0] * len(self._status_page.workers)
        self._pace = Pace()
        self._memory = MemoryWatch(config, self._status_page, lambda text: self._channel.send(Notice("memory", text)))
        self._reporting: set[WatchedWorker] = set()
        self._known_hangs: set[str] = set()
        timeout = config.options.sample_timeout
        self._tick = min(_TICK, max(timeout / 8, _SHORTEST_TICK)) if isinstance(timeout, (int, float)) else _TICK

    def run(self) -> None:
        self._status_page.supervisor[TICKS] += 1
        for worker in range(self._config.workers):
            self._start(worker)
        watched_at = time.monotonic()
        while True:
            self._status_page.supervisor[TICKS] += 1
            seconds = min(
                watched_at + self._tick - time.monotonic(), self._memory.interval(self._watched_workers.values())
            )
            readable = wait_for([self._channel], seconds, self._alarm.fd)
            orders = list(iter(self._channel.receive, None)) if readable else []
            if self._channel.ended or self._status_page.supervisor[STOP]:
                return
            if readable:
                self._alarm.clear()
                self._reap()
            for order, _ in orders:
                self._obey(order)
            now = time.monotonic()
            at_tick = now - watched_at >= self._tick
            self._memory.look(self._watched_workers.values(), now, at_tick)
            if at_tick:
                trainer = process_state(self._config.trainer_pid)
                if trainer in _GONE:
                    return
                # A long gap means that this process was suspended, and the rest of the job with it.
                elapsed = 0.0 if trainer == psutil.STATUS_STOPPED else min(now - watched_at, 2 * self._tick)
                self._watch(elapsed, now)
                watched_at = now
            self._channel.flush()

    def _obey(self, order: EnsureWorker | KnownHang) -> None:
        if isinstance(order, EnsureWorker):
            self._start(order.worker, order.is_retry)
            return
        self._known_hangs.add(order.trace)
        if isinstance(timeout := self._config.options.sample_timeout, (int, float)):
            self._tick = min(self._tick, max(timeout / 50, _SHORTEST_TICK))

    def _start(self, worker: int, is_retry: bool = False) -> None:
        if worker in self._watched_workers or self._status_page.supervisor[STOP]:
            return
        row = self._status_page.workers[worker]
        is_restart = row[PID] != 0 and not is_retry
        options = self._config.options
        stall = Stall(options.sample_timeout, self._config.may_wait_for_data, self._pace)
        watched = WatchedWorker(worker, self._status_page, stall, options.budget_bytes)
        try:
            trainers_end = watched.start(self._method, self._source, self._status_file)
        except OSError as error:
            self._channel.send(Refused(worker, error))
            return
        self._memory.offer_to_oom_killer(watched.pid)
        self._watched_workers[worker] = watched
        self._status_page.supervisor[RESTARTS] += is_restart
        self._status_page.supervisor[TICKS] += 1
        self._channel.send(Started(worker, watched.pid), [trainers_end])

    def _reap_children(self) -> list[tuple[WatchedWorker, int | None]]:
        """Reaps every child that has ended, adopted orphans too."""
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (news := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                watched = next(
                    (watched for watched in self._watched_workers.values() if watched.pid == news.si_pid), None
                )
                if watched is None:
                    os.waitpid(news.si_pid, 0)
                else:
                    ended.append((self._watched_workers.pop(watched.worker), watched.reap()))
        return ended

    def _reap(self) -> None:
        ended = self._reap_children()
        for watched, status in ended:
            self._report_end(watched, status)
        if ended:
            self._kill_strays()

    def _report_end(self, watched: WatchedWorker, status: int | None) -> None:
        worker, phase = watched.worker, watched.row[PHASE]
        death = None if phase == Phase.LEFT else watched.describe_death(status, self._memory.explain_sigkill)
        watched.release_memory()
        self._channel.send(death or Left(worker))
        self._reporting.discard(watched)
        self._unasked[worker] = 0 if watched.row[JOB] >= 0 else self._unasked[worker] + 1
        if death is None or self._unasked[worker] >= _UNASKED_STARTS:
            return  # the trainer will ask for the restart
        if death.reason is None or phase not in (Phase.STARTING, Phase.KNOWN_GOOD):
            self._start(worker)

    def _kill_strays(self) -> None:
        """Kill any descendants of dead workers that escaped the worker's process group."""
        living = {watched.pid for watched in self._watched_workers.values()}
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error, OSError):
                if child.pid in living or os.getpgid(child.pid) in living:
                    continue
                if child.environ().get(OWNER_VARIABLE, "") not in map(str, living):
                    for process in (child, *child.children(recursive=True)):
                        process.kill()

    def _watch(self, elapsed: float, now: float) -> None:
        for watched in self._watched_workers.values():
            is_sample = watched.row[PHASE] not in (Phase.STARTING, Phase.IDLE, Phase.LEFT)
            watched.stall.observe(watched.beat, watched.owes_work, elapsed, now, is_sample)
            if watched.row[SLOWEST]:
                self._pace.note(watched.row[SLOWEST] / 1e6, now)
                watched.row[SLOWEST] = 0
        for watched in list(self._watched_workers.values()):
            if watched.enforce(now):
                self._report_end(self._watched_workers.pop(watched.worker), None)
            elif watched.kill_reason is None:
                self._check_progress(watched, elapsed, now)

    def _check_progress(self, watched: WatchedWorker, elapsed: float, now: float) -> None:
        stall = watched.stall
        if not stall.seconds:
            watched.forget_usage()
            watched.stack_check = None
            self._reporting.discard(watched)
            return
        if watched.row[PHASE] == Phase.LEFT:  # a thread that the dataset started may keep the worker from exiting
            if stall.seconds > _GRACE:
                watched.kill()
            return
        if (stall.seconds - elapsed) // _USAGE_INTERVAL < stall.seconds // _USAGE_INTERVAL and watched.has_been_busy(
            now
        ):
            stall.note_busy()
        stopped = watched.is_stopped
        limit = stall.limit(starting=watched.row[PHASE] == Phase.STARTING and not stopped)
        if stall.seconds >= limit or (not stopped and self._hangs_again(watched)):
            others = (other for other in self._watched_workers.values() if other is not watched)
            crowded = any(other.stall.seconds >= stall.seconds / 2 for other in others)
            state = "was frozen by a signal" if stopped else "hung, with no progress"
            watched.order_kill("hang", f"{state} for {duration(stall.seconds)}, and was killed", crowded)
        elif watched in self._reporting:  # the worker has had one tick to write its stack
            self._reporting.remove(watched)
            position = watched.row[POSITION] if watched.row[PHASE] in ON_A_SAMPLE else None
            facts = (stall.seconds, limit, stopped, watched.stack().text)
            self._channel.send(Stalled(watched.worker, watched.row[JOB], position, *facts))
        elif stall.report_is_due():
            if not stopped:
                watched.ask_for_stack()
            self._reporting.add(watched)

    def _hangs_again(self, watched: WatchedWorker) -> bool:
        """Whether the worker has stalled past the short limit, on a sample or at a stack that has hung before."""
        if watched.row[PHASE] not in ON_A_SAMPLE or watched.stall.seconds < watched.stall.short_limit():
            return False
        if watched.row[HAS_HUNG]:
            return True
        if not self._known_hangs or watched.stack_check == "read":
            return False
        if watched.stack_check is None:
            watched.stack_check = "asked"
            watched.ask_for_stack()
            return False
        stack = watched.stack()
        if stack.text:  # empty if the worker hasn't written its stack yet
            watched.stack_check = "read"
        return stack.trace in self._known_hangs

    def stop_workers(self) -> None:
        self._status_page.supervisor[ENDING] = 1
        self._status_page.order_stop()
        deadline = time.monotonic() + _GRACE
        while self._watched_workers and time.monotonic() < deadline:
            for watched, status in self._reap_children():
                if status and watched.row[PHASE] != Phase.LEFT:
                    self._channel.send(watched.describe_death(status, self._memory.explain_sigkill))
            if self._watched_workers:
                wait_for([], deadline - time.monotonic(), self._alarm.fd)
                self._alarm.clear()
        for watched in self._watched_workers.values():
            watched.kill()
        deadline = time.monotonic() + _GRACE / 2
        while self._has_children() and time.monotonic() < deadline:
            self._kill_strays()
            wait_for([], 0.01, self._alarm.fd)
            self._alarm.clear()
        self._channel.leave_open_until_exit()

    def _has_children(self) -> bool:
        self._reap_children()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True
