"""The supervisor process: starting, reaping and ending the workers."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import time
from typing import Any

import psutil

from ..._faults.records import Phase
from ..._platform import descriptors, forks, libc, lifelines, processes, signals, threads
from ..._platform.descriptors import close_all
from ..._platform.handover import Descriptor
from ..._platform.heap import return_freed_memory
from ..._platform.memory import anonymous_bytes
from ..._platform.pages import map_shared
from ..._platform.system import remove_openmp_file
from ..._transport.channel import Channel, socket_pair, wait_for
from ..._transport.status_page import (
    CHILDREN_LEFT,
    ENDING,
    JOB,
    PHASE,
    PID,
    RESTARTS,
    STOP,
    TICKS,
    TIME_LEFT,
    WORKERS_LEAVING,
    StatusPage,
)
from ..supervisor import EnsureWorker, KnownHang, Refused, Started, Supervisor, SupervisorConfig
from ..watched_worker import WatchedWorker, process_state
from .worker import OWNER_VARIABLE, work

_UNASKED_STARTS = 3  # automatic restarts in a row of a worker that dies before it gets a job
_TIME_TO_KILL, _LOOK_AT_THE_TRAINER = 0.5, 0.05
_GONE = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def supervise(config: SupervisorConfig, source: Any, status_file: int, channel_fd: int) -> None:
    libc.name_process("robust-super")
    descriptors.make_offsets_private()  # so that every worker starts from the offsets of `iter()`
    supervisor = _SupervisorProcess(config, source, status_file, channel_fd)
    try:
        supervisor.run()
    finally:
        supervisor.stop_workers()


class _Alarm:
    """A descriptor that becomes readable when a child ends."""

    def __init__(self) -> None:
        self.fd, self.write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signals.outlive_job_wide_signals()
        signal.signal(signal.SIGCHLD, signals.do_nothing)
        signal.set_wakeup_fd(self.write_end, warn_on_full_buffer=False)
        signals.let_through()
        forks.keep_from_children(self)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fd, 4096)

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        close_all([self.fd, self.write_end])


class _SupervisorProcess(Supervisor["LinuxWorker"]):
    def __init__(self, config: SupervisorConfig, source: Any, status_file: int, channel_fd: int) -> None:
        self._adopts_orphans = libc.adopt_orphans()
        self._source = source
        self._status_file = status_file
        self._channel = Channel(channel_fd)
        self._method = "spawn" if config.start_method == "spawn" else "fork"  # this process stands for a fork server
        if "torch" in sys.modules:  # so it is quick, and then needn't be done in each worker
            importlib.import_module("..worker", __package__)
        lifelines.continue_instead(channel_fd)  # from here on, the supervisor itself checks that the trainer is alive
        remove_openmp_file(os.getpid())
        if config.options.budget_bytes:
            return_freed_memory()  # a worker could otherwise grow unnoticed into free pages inherited from the trainer
        self._alarm = _Alarm()
        super().__init__(config, StatusPage(map_shared(status_file).handle()), self._channel.send)
        self._unasked = [0] * len(self._status_page.workers)

    def run(self) -> None:
        self._status_page.supervisor[TICKS] += 1
        for worker in range(self._config.workers):
            self._start(worker)
        self.keep_watch()

    def _wait(self, seconds: float) -> bool:
        self._channel.flush()
        self._status_page.supervisor[TICKS] += 1
        readable = wait_for([self._channel], seconds, self._alarm.fd)
        orders = list(iter(self._channel.receive, None)) if readable else []
        if self._channel.ended or self._status_page.supervisor[STOP]:
            return False
        if readable:
            self._alarm.clear()
            self._reap()
        for order, _ in orders:
            self._obey(order)
        return True

    def _time_with_the_trainer(self, seconds: float) -> float | None:
        trainer = process_state(self._config.trainer_pid)
        return None if trainer in _GONE else 0.0 if trainer == psutil.STATUS_STOPPED else seconds

    def _end(self, watched: LinuxWorker) -> None:
        self._replace(self._watched.pop(watched.worker), None)

    def _obey(self, order: EnsureWorker | KnownHang) -> None:
        if isinstance(order, EnsureWorker):
            self._start(order.worker, order.is_retry)
        else:
            self.note_known_hang(order.trace)

    def _start(self, worker: int, is_retry: bool = False) -> None:
        if worker in self._watched or self._status_page.supervisor[STOP]:
            return
        row = self._status_page.workers[worker]
        is_restart = row[PID] != 0 and not is_retry
        watched = LinuxWorker(worker, self._status_page, self._progress.new_stall(), self._config.options.budget_bytes)
        try:
            trainers_end = watched.start(self._method, self._source, self._config.script, self._status_file)
        except OSError as error:
            self._channel.send(Refused(worker, error))
            return
        self._memory.offer_to_oom_killer(watched.pid)
        self._watched[worker] = watched
        self._status_page.supervisor[RESTARTS] += is_restart
        self._status_page.supervisor[TICKS] += 1
        self._channel.send(Started(worker, watched.pid), [trainers_end])

    def _reap_children(self) -> list[tuple[LinuxWorker, int | None]]:
        """Reaps every child that has ended, adopted orphans too."""
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (news := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                watched = next((watched for watched in self._watched.values() if watched.pid == news.si_pid), None)
                if watched is None:
                    os.waitpid(news.si_pid, 0)
                else:
                    ended.append((self._watched.pop(watched.worker), watched.reap()))
                    if not self._adopts_orphans:
                        watched.kill_marked()
        return ended

    def _reap(self) -> None:
        ended = self._reap_children()
        for watched, status in ended:
            self._replace(watched, status)
        if ended:
            self._kill_strays()

    def _replace(self, watched: LinuxWorker, status: int | None) -> None:
        worker, phase = watched.worker, watched.row[PHASE]
        death = self._report_end(watched, status)
        self._unasked[worker] = 0 if watched.row[JOB] >= 0 else self._unasked[worker] + 1
        if death is None or self._unasked[worker] >= _UNASKED_STARTS:
            return  # the trainer will ask for the restart
        if death.reason is None or phase not in (Phase.STARTING, Phase.CONTROL):
            self._start(worker)

    def _kill_strays(self) -> None:
        """Kill any descendants of dead workers that escaped the worker's process group."""
        living = {watched.pid for watched in self._watched.values()}
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error, OSError):
                if child.pid in living or os.getpgid(child.pid) in living:
                    continue
                if child.environ().get(OWNER_VARIABLE, "") not in map(str, living):
                    for process in (child, *child.children(recursive=True)):
                        process.kill()

    def stop_workers(self) -> None:
        """Let the workers finish, and then the programs that they have started, unless the trainer is killed."""
        row, workers = self._status_page.supervisor, self._watched
        deadline = time.monotonic() + row[TIME_LEFT] / 1000
        farewells: list[int] = []
        signal.signal(signals.TRAINER_EXITS, lambda number, _: farewells.append(number))
        row[ENDING] = WORKERS_LEAVING
        self._status_page.order_stop()
        everyone = list(workers.values())  # while their pipes are open, their groups live on
        while time.monotonic() < deadline and (process_state(self._config.trainer_pid) not in _GONE or farewells):
            for watched in list(workers.values()):
                if (status := watched.status()) is not None:
                    del workers[watched.worker]
                    if status and watched.row[PHASE] != Phase.LEFT:
                        watched.kill()
                        self._channel.send(watched.describe_death(status, self._memory.explain_sigkill))
            if not workers:
                if not self._has_children() or not self._has_programs(everyone):
                    break
                if row[ENDING] != CHILDREN_LEFT:
                    row[ENDING] = CHILDREN_LEFT
                    own = [fd for watched in everyone for fd in watched.descriptors]
                    descriptors.let_go_of_all(but={*own, self._channel.fd, self._alarm.fd, self._alarm.write_end})
                    self._channel.stop_sending()  # which ends the trainer's wait
            wait_for([], _LOOK_AT_THE_TRAINER, self._alarm.fd)
            self._alarm.clear()
        for watched in workers.values():
            watched.kill()
        for watched in everyone if not self._adopts_orphans else ():
            watched.kill_marked()
        deadline = time.monotonic() + _TIME_TO_KILL
        while self._has_children() and time.monotonic() < deadline:
            self._kill_strays()
            wait_for([], 0.01, self._alarm.fd)
            self._alarm.clear()
        self._channel.stop_sending()

    @staticmethod
    def _has_programs(workers: list[LinuxWorker]) -> bool:
        own = {pid for watched in workers for pid in (watched.pid, watched.shell)}
        return any(child.pid not in own for child in psutil.Process().children())

    def _has_children(self) -> bool:
        self._reap_children()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True


class LinuxWorker(WatchedWorker):
    """Starting, signalling and reaping one worker process, on Linux."""

    shell: int | None = None  # the pid of the process that stands in for its lifeline

    def start(self, method: str, source: Any, script: dict[str, Any], status_file: int) -> int:
        """Returns the trainer's end of the channel."""
        self._clear_row(anonymous_bytes(os.getpid()) if method == "fork" else 0)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            trainers_end, workers_end = socket_pair()
            always.callback(os.close, workers_end)
            self._channel_inode = os.fstat(workers_end).st_ino
            self._fds.append(trainers_end)
            on_failure.callback(self.close)
            # The supervisor holds both ends, so that its death kills the worker's group even if the worker has gone.
            read_end, write_end = os.pipe()
            self._fds += read_end, write_end
            lifelines.arm(read_end)
            lifelines.arm(write_end)
            lifeline = os.dup(read_end)
            always.callback(os.close, lifeline)
            self._stacks = libc.memory_file()
            self._fds.append(self._stacks)
            workers_stacks = os.dup(self._stacks)
            always.callback(os.close, workers_stacks)
            forks.keep_from_children(self)
            fds = map(Descriptor, (status_file, workers_end, lifeline, workers_stacks))
            name = f"robustloader-worker-{self.worker}"
            self._child = processes.start(method, name, work, self.worker, source, script, *fds)
            # The worker does this too, but later. If it were stopped first, gVisor would send the trainer SIGHUP.
            with contextlib.suppress(OSError):  # a spawned one can no longer be moved
                os.setpgid(self._child.pid, self._child.pid)
            lifelines.aim(write_end, -self._child.pid)
            if method != "fork":  # a spawned worker can't do this itself until it has finished importing
                lifelines.aim(lifeline, self._child.pid)
            if not lifelines.signals_whole_groups():
                self.shell = lifelines.start_shell(read_end, self._child.pid, {OWNER_VARIABLE: str(self._child.pid)})
            on_failure.pop_all()
        self._note_started(self._child.pid)
        self._proof = threads.DeadlockProof(self.pid)
        self._fds.remove(trainers_end)
        return trainers_end

    def _request_stack(self, then_die: bool) -> None:
        self._child.send(signals.DUMP_STACK_AND_DIE if then_die else signals.DUMP_STACK)
        if then_die:
            self._child.send(signal.SIGCONT)

    def _io_bytes(self, process: psutil.Process) -> int:
        return processes.io_bytes(process.pid)

    def _socket_waits(self, process: psutil.Process) -> int:
        """Linux counts no bytes for `recv` and `send`. A process that has opened a socket may be waiting for it."""
        inherited = {self._channel_inode, *descriptors.sockets().values()}
        return threads.count_waits(process.pid) if threads.sockets_of(process.pid) - inherited else 0

    def is_deadlocked(self) -> bool:
        return self._proof.look()

    def kill(self) -> None:
        """Kill the worker and its process group. The pid can't be reused until the worker is reaped."""
        self._child.send()
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)

    def kill_marked(self) -> None:
        """Search all processes for the programs that it started, which may have left its group."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(OWNER_VARIABLE) == str(self.pid):
                    process.kill()

    def reap(self) -> int | None:
        """Call this once the worker has exited. Returns its exit status."""
        self.kill()
        return self.status()

    def status(self) -> int | None:
        """Once it has exited, this reaps it, and leaves the programs that it has started."""
        if (status := self._child.poll()) is not None:
            remove_openmp_file(self.pid)
        return status
