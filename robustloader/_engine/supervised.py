"""One supervisor and the trainer's lines to its workers: everything that must be let go of together.

It refers to none of the user's objects, so a finaliser can hold it without keeping the loader alive.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

import psutil

from .._core.faults import Death
from .._core.jobs import LoaderSpec
from .._observe.loader_state import Vitals
from .._platform import libc, lifelines, processes
from .._platform.pages import map_shared
from .._platform.processes import Descriptor
from .._supervisor.main import supervise
from .._transport import pickled_dataset
from .._transport.channel import Channel, socket_pair, wait_for
from .._transport.loans import Loans
from .._transport.messages import JobMessage, SupervisorConfig
from .._transport.status_page import ENDING, JOB, PASSED, SENT, TICKS, StatusPage, sent_stamp, size_for

_TIME_TO_LEAVE = 1.8
_SILENCE_IF_STOPPED = 1.0
_SILENCE = 60.0  # forking a very large trainer takes seconds


class Link:
    """The trainer's line to one life of a worker."""

    def __init__(self, fd: int, pid: int, row: Any) -> None:
        self.channel = Channel(fd)
        self.loans = Loans()
        self.pid = pid
        self.dispatched = 0  # how many of its lane's pending tasks it has been sent
        self.resumed = False
        self.waking_since: float | None = None  # a stream's replacement is finding its position
        self.epoch = -1  # of the last job sent
        self.known_good = 0  # it has been sent nothing, witnesses (1), or a good batch too (2)
        self._row = row

    def send(self, message: object) -> None:
        self.channel.send(message)
        self._row[SENT] = sent_stamp(self.pid, self.channel.sent)

    def return_blocks(self, keep_all: bool = False) -> None:
        self.send(JobMessage(None, None, None, *self.loans.settle(keep_all)).flatten())

    def flush(self) -> None:
        self.channel.flush()
        self._row[SENT] = sent_stamp(self.pid, self.channel.sent)

    @property
    def has_begun(self) -> bool:
        return bool(self._row[JOB] >= 0)

    @property
    def has_loaded(self) -> bool:
        return bool(self._row[PASSED])

    def close(self) -> None:
        self.channel.hang_up()
        self.loans.close()


class SupervisorHandle:
    def __init__(self, spec: LoaderSpec, method: str, vitals: Vitals) -> None:
        self.links: dict[int, Link] = {}
        self._vitals = vitals
        self._owner = os.getpid()
        self._dismissed = False
        self.was_lost = False  # the supervisor was found dead when it was dismissed
        self._pulse = 0
        self._silence = 0.0
        config = SupervisorConfig(self._owner, method, spec.workers, spec.is_stream, spec.options)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            source: Any = spec
            if method != "fork":
                source = pickled_dataset.pickle_dataset(spec)
                always.callback(source.close)
            status_file = libc.memory_file(size_for(spec.workers))
            always.callback(os.close, status_file)
            self.status_page = StatusPage(map_shared(status_file).handle())
            ours, theirs = socket_pair()
            always.callback(os.close, theirs)
            self.channel = Channel(ours)
            on_failure.callback(self.channel.hang_up)
            lifelines.arm(theirs)
            fds = Descriptor(status_file), Descriptor(theirs)
            self.supervisor = processes.start(method, "robustloader-supervisor", supervise, config, source, *fds)
            on_failure.callback(self.supervisor.end)
            lifelines.aim(theirs, self.supervisor.pid)
            vitals.enrol(self.supervisor.pid, self.status_page)
            on_failure.pop_all()

    def connect(self, worker: int, pid: int, fd: int) -> None:
        self.links[worker] = Link(fd, pid, self.status_page.workers[worker])

    @property
    def has_run(self) -> bool:
        return self.status_page.supervisor[TICKS] > 0

    def has_failed(self, waited: float) -> bool:
        """Whether the supervisor is dead or frozen. Call it after each wait in which nothing came."""
        if self.channel.ended or self.supervisor.poll() is not None:
            return True
        pulse = self.status_page.supervisor[TICKS]
        self._silence = self._silence + waited if pulse == self._pulse else 0.0
        self._pulse = pulse
        if self._silence < _SILENCE_IF_STOPPED:
            return False
        return self._is_stopped() or (pulse > 0 and self._silence > _SILENCE)

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.supervisor.pid).status() == psutil.STATUS_STOPPED
        return False

    def dismiss(self, by_force: bool = False) -> list[Death]:
        """End every process, and wait for that. Returns the deaths that hadn't been read."""
        if self._dismissed or os.getpid() != self._owner:
            return []
        self._dismissed = True
        deaths = []
        try:
            self.status_page.order_stop()
            for link in self.links.values():
                link.close()
            self.links.clear()
            self.channel.stop_sending()
            self.supervisor.send(signal.SIGCONT)
            if not by_force and self.has_run:  # otherwise it is still importing
                deaths = self._hear_out()
                has_ended = self.channel.ended or self.supervisor.poll() is not None
                self.was_lost = has_ended and not self.status_page.supervisor[ENDING]
        finally:
            self.channel.hang_up()
            self._vitals.retire(self.supervisor.pid)
            self.supervisor.end()  # the kernel then ends any worker that is left
        return deaths

    def _hear_out(self) -> list[Death]:
        deaths = []
        deadline = time.monotonic() + _TIME_TO_LEAVE
        while not self.channel.ended and self.supervisor.poll() is None and time.monotonic() < deadline:
            wait_for([self.channel], 0.05)
            for message, fds in iter(self.channel.receive, None):
                for fd in fds:
                    Channel(fd).hang_up()
                if isinstance(message, Death):
                    deaths.append(message)
        return deaths
