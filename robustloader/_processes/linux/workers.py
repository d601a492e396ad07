"""Workers under a supervisor process, on Linux.

    trainer ── keys, freed blocks ──▶ workers       one channel for each worker process
       │    ◀── batch descriptions ──    ▲          the batches' bytes are in the worker's arena
       └──── deaths, stalls ──── supervisor

Nothing here refers to the user's objects, so a finaliser can hold it without keeping the loader alive.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing.util
import os
import signal
import threading
import time
from typing import Any, Iterator

import psutil

from ..._faults.hangs import TIME_TO_FINISH
from ..._faults.records import Death, Notice, Stalled
from ..._fetch.source import Source
from ..._observe.process_stats import ProcessStats
from ..._options import Reach
from ..._platform import libc, lifelines, processes, signals
from ..._platform.handover import Descriptor
from ..._platform.pages import map_shared
from ..._platform.processes import Child
from ..._platform.spawning import Scriptless, this_script
from ..._platform.surroundings import SourceFiles
from ..._transport import pickled_dataset
from ..._transport.channel import Channel, socket_pair, wait_for
from ..._transport.status_page import CHILDREN_LEFT, ENDING, KEPT, TICKS, TIME_LEFT, StatusPage, size_for
from ..supervisor import EnsureWorker, KnownHang, Refused, Started, SupervisorConfig
from ..workers import ChannelLink, Connected, LinkedWorkers, SupervisorLost
from .supervisor import supervise

_TIME_TO_KILL = 0.8  # for the supervisor, once the workers' time is up
_SILENCE_IF_STOPPED = 1.0
_SILENCE = 60.0  # forking a very large trainer takes seconds
_supervisors: dict[Child, int] = {}  # each with its trainer's pid, since that may have forked


class SupervisedWorkers(LinkedWorkers):
    def __init__(self, source: Source, method: str, stats: ProcessStats, workers: int) -> None:
        self._links = {}
        self._stats = stats
        self._is_forked = method == "fork"
        self._owner = os.getpid()
        self._is_shut_down = False
        self._readable: set[int] = set()
        self._waited = 0.0  # in the last wait, if nothing came
        self._ticks = 0
        self._silence = 0.0
        spec = source.spec
        script, self._source_files = ({}, None) if self._is_forked else (this_script(), SourceFiles())
        options = spec.options.sent_to(Reach.SUPERVISOR)
        config = SupervisorConfig(
            self._owner, method, workers, source.may_wait_for_data, source.workers_hold_data, options, script
        )
        reap()
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            given: Any = spec
            if self._is_forked:
                importlib.import_module("..worker", __package__)  # once, and not in each supervisor
            else:
                given = pickled_dataset.pickle_dataset(spec)
                always.callback(given.close)
            status_file = libc.memory_file(size_for(spec.workers))
            always.callback(os.close, status_file)
            self._status = StatusPage(map_shared(status_file).handle())
            self._status.supervisor[KEPT] = workers
            ours, theirs = socket_pair()
            always.callback(os.close, theirs)
            self._channel = Channel(ours)
            on_failure.callback(self._channel.hang_up)
            lifelines.arm(theirs)
            fds = Descriptor(status_file), Descriptor(theirs)
            name = Scriptless("robustloader-supervisor")
            self._supervisor = processes.start(method, name, supervise, config, given, *fds)
            on_failure.callback(self._supervisor.end)
            lifelines.aim(theirs, self._supervisor.pid)
            stats.add(self._status, self._supervisor.pid)
            on_failure.pop_all()
        self.supervisor_pid: int | None = self._supervisor.pid

    def request(self, worker: int, is_retry: bool) -> None:
        self._channel.send(EnsureWorker(worker, is_retry))

    def note_known_hang(self, trace: str) -> None:
        self._channel.send(KnownHang(trace))

    def flush(self) -> None:
        for link in self._links.values():
            if link.channel.backlog:
                link.flush()
        if self._channel.backlog:
            self._channel.flush()

    def wait(self, seconds: float, for_worker: int | None) -> None:
        began = time.monotonic()
        seconds = 0 if any(link.early for link in self._links.values()) else seconds
        self._readable = wait_for([*(link.channel for link in self._links.values()), self._channel], seconds)
        self._waited = 0.0 if self._readable else min(seconds, time.monotonic() - began)  # any longer was suspension

    def messages(self) -> Iterator[tuple[int | None, Any]]:
        for worker, link in self._links.items():
            if link.channel.fd in self._readable or link.early:
                while (message := link.receive()) is not None:
                    yield worker, message
                    if not link.has_more_results:
                        break
        if self._channel.fd in self._readable:
            for message, fds in iter(self._channel.receive, None):
                yield from self._from_supervisor(message, fds)
        if self._channel.ended or (self._waited > 0 and self._has_failed()):
            for worker in self._links:
                yield from self._unread(worker)
            is_frozen = not self._channel.ended and self._supervisor.poll() is None
            never_ran = not self._has_run
            self.shut_down(0)
            yield None, SupervisorLost(self._supervisor.pid, None if is_frozen else self._supervisor.poll(), never_ran)

    def _from_supervisor(self, message: Any, fds: Any) -> Iterator[tuple[int | None, Any]]:
        if isinstance(message, Notice):
            yield None, message
            return
        worker = message.worker
        if isinstance(message, Started):
            row = self._status.workers[worker]
            link = self._links[worker] = ChannelLink(Channel(fds[0]), message.pid, row, self._is_forked)
            message = Connected(link)
            yield from ((None, notice) for notice in self._notices_of_edits())
        elif not isinstance(message, Refused):
            yield from self._unread(worker)  # results sent before the worker stalled or ended still count
            if not isinstance(message, Stalled):
                self._links.pop(worker).close()
        yield worker, message

    @property
    def _has_run(self) -> bool:
        return self._status.supervisor[TICKS] > 0

    def _has_failed(self) -> bool:
        """Whether the supervisor is dead or frozen. Call it after each wait in which nothing came."""
        if self._supervisor.poll() is not None:
            return True
        ticks = self._status.supervisor[TICKS]
        self._silence = self._silence + self._waited if ticks == self._ticks else 0.0
        self._ticks = ticks
        if self._silence < _SILENCE_IF_STOPPED:
            return False
        return self._is_stopped() or (ticks > 0 and self._silence > _SILENCE)

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._supervisor.pid).status() == psutil.STATUS_STOPPED
        return False

    def shut_down(self, seconds: float = TIME_TO_FINISH) -> list[Death | SupervisorLost]:
        if self._is_shut_down or os.getpid() != self._owner:
            return []
        self._is_shut_down = True
        losses: list[Death | SupervisorLost] = []
        was_lost = has_left_children = False
        try:
            self._status.supervisor[TIME_LEFT] = int(1000 * seconds)
            self._status.order_stop()
            for link in self._links.values():
                link.close()
            self._links.clear()
            self._channel.stop_sending()
            self._supervisor.send(signal.SIGCONT)
            if seconds and self._has_run:  # a supervisor that hasn't run has no workers
                losses += self._last_deaths(seconds + _TIME_TO_KILL)
                has_ended = self._channel.ended or self._supervisor.poll() is not None
                was_lost = has_ended and not self._status.supervisor[ENDING]
                has_left_children = self._status.supervisor[ENDING] == CHILDREN_LEFT
        finally:
            self._channel.hang_up()
            self._stats.remove(self._status)
            if has_left_children:
                leave_running(self._supervisor)
            else:
                self._supervisor.end()  # the kernel then ends any worker that is left
        return [*losses, SupervisorLost(self._supervisor.pid, self._supervisor.poll(), False)] if was_lost else losses

    def _last_deaths(self, seconds: float) -> list[Death]:
        deaths = []
        deadline = time.monotonic() + seconds
        while not self._channel.ended and self._supervisor.poll() is None and time.monotonic() < deadline:
            wait_for([self._channel], 0.05)
            for message, fds in iter(self._channel.receive, None):
                for fd in fds:
                    Channel(fd).hang_up()
                if isinstance(message, Death):
                    deaths.append(message)
        return deaths


# Supervisors that outlast their loader by a few seconds, so that programs which the workers started can finish.


def leave_running(supervisor: Child) -> None:
    """It kills those programs at once if the trainer is killed, so it must be told of an ordinary exit."""
    _supervisors[supervisor] = os.getpid()
    if threading.main_thread().is_alive():
        _tell_at_exit(os.getpid())
    else:
        _tell()


def reap() -> None:
    for supervisor, trainer in list(_supervisors.items()):
        if trainer != os.getpid() or supervisor.poll() is not None:
            _supervisors.pop(supervisor, None)


@functools.lru_cache(maxsize=None)
def _tell_at_exit(pid: int) -> None:
    multiprocessing.util.Finalize(None, _tell, exitpriority=0)  # unlike atexit, this runs in any kind of process


def _tell() -> None:
    reap()
    for supervisor in list(_supervisors):
        supervisor.send(signals.TRAINER_EXITS)
