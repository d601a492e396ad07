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

from .._fetch.jobs import Recipe
from .._policy.faults import Death
from .._supervisor.main import supervise
from .._system import libc, lifelines, processes
from .._system.pages import map_shared
from .._system.processes import Descriptor
from .._transport import cargo
from .._transport.board import FAREWELL, JOB, PASSED, PULSE, SENT, Board, sent_stamp, size_for
from .._transport.channel import Channel, socket_pair, wait_for
from .._transport.loans import Loans
from .._transport.messages import Briefing, Order
from .ledger import Vitals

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
        self.send(Order(None, None, None, *self.loans.settle(keep_all)).flatten())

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


class Crew:
    def __init__(self, recipe: Recipe, method: str, vitals: Vitals) -> None:
        self.links: dict[int, Link] = {}
        self._vitals = vitals
        self._owner = os.getpid()
        self._dismissed = False
        self.was_lost = False  # the supervisor was found dead when it was dismissed
        self._pulse = 0
        self._silence = 0.0
        briefing = Briefing(self._owner, method, recipe.workers, recipe.is_stream, recipe.options)
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            source: Any = recipe
            if method != "fork":
                source = cargo.stow(recipe)
                always.callback(source.close)
            board_file = libc.memory_file(size_for(recipe.workers))
            always.callback(os.close, board_file)
            self.board = Board(map_shared(board_file).handle())
            ours, theirs = socket_pair()
            always.callback(os.close, theirs)
            self.channel = Channel(ours)
            on_failure.callback(self.channel.hang_up)
            lifelines.arm(theirs)
            fds = Descriptor(board_file), Descriptor(theirs)
            self.supervisor = processes.start(method, "robustloader-supervisor", supervise, briefing, source, *fds)
            on_failure.callback(self.supervisor.end)
            lifelines.aim(theirs, self.supervisor.pid)
            vitals.enrol(self.supervisor.pid, self.board)
            on_failure.pop_all()

    def connect(self, worker: int, pid: int, fd: int) -> None:
        self.links[worker] = Link(fd, pid, self.board.workers[worker])

    @property
    def has_run(self) -> bool:
        return self.board.supervisor[PULSE] > 0

    def has_failed(self, waited: float) -> bool:
        """Whether the supervisor is dead or frozen. Call it after each wait in which nothing came."""
        if self.channel.ended or self.supervisor.poll() is not None:
            return True
        pulse = self.board.supervisor[PULSE]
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
            self.board.order_stop()
            for link in self.links.values():
                link.close()
            self.links.clear()
            self.channel.stop_sending()
            self.supervisor.send(signal.SIGCONT)
            if not by_force and self.has_run:  # otherwise it is still importing
                deaths = self._hear_out()
                has_ended = self.channel.ended or self.supervisor.poll() is not None
                self.was_lost = has_ended and not self.board.supervisor[FAREWELL]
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
