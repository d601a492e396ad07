"""The watch loop.

It decides one thing, when to kill a worker, since that can't wait for the trainer. What a death
means for the batches is the trainer's to decide.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

import psutil

from .._fetch.jobs import Notice
from .._policy.faults import ON_A_SAMPLE, Phase
from .._policy.hangs import Pace, Stall
from .._system import forks, libc, lifelines, processes, signals
from .._system.heap import return_freed_memory
from .._system.pages import map_shared
from .._text import duration
from .._transport.board import FAREWELL, HAS_HUNG, JOB, PHASE, PID, POSITION, PULSE, RESTARTS, SLOWEST, STOP, Board
from .._transport.cargo import Cargo
from .._transport.channel import Channel, close_all, wait_for
from .._transport.messages import Briefing, EnsureWorker, KnownHang, Left, Refused, Stalled, Started
from .._worker.isolation import OWNER_VARIABLE
from .forking import can_fork_after_importing
from .memory import MemoryWatch
from .ward import Ward, process_state

_TICK, _SHORTEST_TICK = 0.25, 0.005
_GRACE = 1.0  # for workers to finish the sample in hand
_USAGE_INTERVAL = 10.0
_UNASKED_STARTS = 3  # in a row, of a worker that dies before it is given a job
_GONE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def supervise(briefing: Briefing, source: Any, board_file: int, channel_fd: int) -> None:
    libc.name_process("robust-super")
    libc.adopt_orphans()
    supervisor = _Supervisor(briefing, source, board_file, channel_fd)
    try:
        supervisor.run()
    finally:
        supervisor.dismiss_workers()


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
    def __init__(self, briefing: Briefing, source: Any, board_file: int, channel_fd: int) -> None:
        self._briefing = briefing
        self._source = source
        self._board_file = board_file
        self._board = Board(map_shared(board_file).handle())
        self._channel = Channel(channel_fd)
        can_fork = not isinstance(source, Cargo) or can_fork_after_importing(source.modules)
        self._method = "fork" if can_fork else "spawn"
        lifelines.continue_instead(channel_fd)  # from here on it can see for itself whether the trainer lives
        processes.remove_openmp_file(os.getpid())
        if briefing.options.budget_bytes:
            return_freed_memory()  # a worker that filled the trainer's free pages would not be seen to grow
        self._alarm = _Alarm()
        self._wards: dict[int, Ward] = {}
        self._unasked = [0] * briefing.workers
        self._pace = Pace()
        self._memory = MemoryWatch(briefing, self._board, lambda text: self._channel.send(Notice("memory", text)))
        self._reporting: set[Ward] = set()
        self._known_hangs: set[str] = set()
        timeout = briefing.options.sample_timeout
        self._tick = min(_TICK, max(timeout / 8, _SHORTEST_TICK)) if isinstance(timeout, (int, float)) else _TICK

    def run(self) -> None:
        self._board.supervisor[PULSE] += 1
        for worker in range(self._briefing.workers):
            self._start(worker)
        watched_at = time.monotonic()
        while True:
            self._board.supervisor[PULSE] += 1
            seconds = min(watched_at + self._tick - time.monotonic(), self._memory.interval(self._wards.values()))
            readable = wait_for([self._channel], seconds, self._alarm.fd)
            orders = list(iter(self._channel.receive, None)) if readable else []
            if self._channel.ended or self._board.supervisor[STOP]:
                return
            if readable:
                self._alarm.clear()
                self._reap()
            for order, _ in orders:
                self._obey(order)
            now = time.monotonic()
            at_tick = now - watched_at >= self._tick
            self._memory.look(self._wards.values(), now, at_tick)
            if at_tick:
                trainer = process_state(self._briefing.trainer_pid)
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
        if isinstance(timeout := self._briefing.options.sample_timeout, (int, float)):
            self._tick = min(self._tick, max(timeout / 50, _SHORTEST_TICK))

    def _start(self, worker: int, is_retry: bool = False) -> None:
        if worker in self._wards or self._board.supervisor[STOP]:
            return
        row = self._board.workers[worker]
        is_restart = row[PID] != 0 and not is_retry
        options = self._briefing.options
        stall = Stall(options.sample_timeout, self._briefing.is_stream, self._pace)
        ward = Ward(worker, self._board, stall, options.budget_bytes)
        try:
            trainers_end = ward.start(self._method, self._source, self._board_file)
        except OSError as error:
            self._channel.send(Refused(worker, error))
            return
        self._wards[worker] = ward
        self._board.supervisor[RESTARTS] += is_restart
        self._board.supervisor[PULSE] += 1
        self._channel.send(Started(worker, ward.pid), [trainers_end])

    def _ended_wards(self) -> list[tuple[Ward, int | None]]:
        """Reaps every child that has ended, adopted orphans too."""
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (news := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                ward = next((ward for ward in self._wards.values() if ward.pid == news.si_pid), None)
                if ward is None:
                    os.waitpid(news.si_pid, 0)
                else:
                    ended.append((self._wards.pop(ward.worker), ward.reap()))
        return ended

    def _reap(self) -> None:
        ended = self._ended_wards()
        for ward, status in ended:
            self._bury(ward, status)
        if ended:
            self._kill_strays()

    def _bury(self, ward: Ward, status: int | None) -> None:
        worker, phase = ward.worker, ward.row[PHASE]
        death = None if phase == Phase.LEFT else ward.post_mortem(status, self._memory.explain_sigkill)
        self._channel.send(death or Left(worker))
        ward.vacate()
        self._reporting.discard(ward)
        self._unasked[worker] = 0 if ward.row[JOB] >= 0 else self._unasked[worker] + 1
        if death is None or self._unasked[worker] >= _UNASKED_STARTS:
            return  # the trainer says when
        if death.reason is None or phase not in (Phase.STARTING, Phase.WITNESS):
            self._start(worker)

    def _kill_strays(self) -> None:
        """End the descendants of dead workers that had left their process group."""
        living = {ward.pid for ward in self._wards.values()}
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error, OSError):
                if child.pid in living or os.getpgid(child.pid) in living:
                    continue
                if child.environ().get(OWNER_VARIABLE, "") not in map(str, living):
                    for process in (child, *child.children(recursive=True)):
                        process.kill()

    def _watch(self, elapsed: float, now: float) -> None:
        for ward in self._wards.values():
            is_sample = ward.row[PHASE] not in (Phase.STARTING, Phase.IDLE, Phase.LEFT)
            ward.stall.observe(ward.beat, ward.owes_work, elapsed, now, is_sample)
            if ward.row[SLOWEST]:
                self._pace.note(ward.row[SLOWEST] / 1e6, now)
                ward.row[SLOWEST] = 0
        for ward in list(self._wards.values()):
            if ward.enforce(now):
                self._bury(self._wards.pop(ward.worker), None)
            elif ward.sentence is None:
                self._check_progress(ward, elapsed, now)

    def _check_progress(self, ward: Ward, elapsed: float, now: float) -> None:
        stall = ward.stall
        if not stall.seconds:
            ward.forget_usage()
            ward.stack_check = None
            self._reporting.discard(ward)
            return
        if ward.row[PHASE] == Phase.LEFT:  # a thread of the dataset's may keep it from ending
            if stall.seconds > _GRACE:
                ward.kill()
            return
        if (stall.seconds - elapsed) // _USAGE_INTERVAL < stall.seconds // _USAGE_INTERVAL and ward.has_been_busy(now):
            stall.note_busy()
        stopped = ward.is_stopped
        limit = stall.limit(starting=ward.row[PHASE] == Phase.STARTING and not stopped)
        if stall.seconds >= limit or (not stopped and self._hangs_again(ward)):
            others = (other for other in self._wards.values() if other is not ward)
            crowded = any(other.stall.seconds >= stall.seconds / 2 for other in others)
            state = "was frozen by a signal" if stopped else "hung, with no progress"
            ward.condemn("hang", f"{state} for {duration(stall.seconds)}, and was killed", crowded)
        elif ward in self._reporting:  # it has had a tick to write its stack
            self._reporting.remove(ward)
            position = ward.row[POSITION] if ward.row[PHASE] in ON_A_SAMPLE else None
            facts = (stall.seconds, limit, stopped, ward.stack().text)
            self._channel.send(Stalled(ward.worker, ward.row[JOB], position, *facts))
        elif stall.report_is_due():
            if not stopped:
                ward.ask_for_stack()
            self._reporting.add(ward)

    def _hangs_again(self, ward: Ward) -> bool:
        """Whether it has stalled for the short limit, on a sample that has hung before or where others have."""
        if ward.row[PHASE] not in ON_A_SAMPLE or ward.stall.seconds < ward.stall.short_limit():
            return False
        if ward.row[HAS_HUNG]:
            return True
        if not self._known_hangs or ward.stack_check == "read":
            return False
        if ward.stack_check is None:
            ward.stack_check = "asked"
            ward.ask_for_stack()
            return False
        stack = ward.stack()
        if stack.text:  # otherwise it hasn't been written yet
            ward.stack_check = "read"
        return stack.trace in self._known_hangs

    def dismiss_workers(self) -> None:
        self._board.supervisor[FAREWELL] = 1
        self._board.order_stop()
        deadline = time.monotonic() + _GRACE
        while self._wards and time.monotonic() < deadline:
            for ward, status in self._ended_wards():
                if status and ward.row[PHASE] != Phase.LEFT:
                    self._channel.send(ward.post_mortem(status, self._memory.explain_sigkill))
            if self._wards:
                wait_for([], deadline - time.monotonic(), self._alarm.fd)
                self._alarm.clear()
        for ward in self._wards.values():
            ward.kill()
        deadline = time.monotonic() + _GRACE / 2
        while self._has_children() and time.monotonic() < deadline:
            self._kill_strays()
            wait_for([], 0.01, self._alarm.fd)
            self._alarm.clear()
        self._channel.leave_open_until_exit()

    def _has_children(self) -> bool:
        self._ended_wards()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True
