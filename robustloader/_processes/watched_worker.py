"""One worker process, from the supervisor's side. A subclass has what depends on the system."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import mmap
import os
import time
from typing import Callable, NamedTuple, Optional, Tuple

import psutil

from .._faults.hangs import Activity, Stall
from .._faults.records import Death, Phase
from .._platform import system
from .._platform.descriptors import close_all
from .._platform.memory import Gauge
from .._transport.status_page import (
    BATCHES,
    BEAT,
    CLAIM,
    DRAWS,
    FRESH,
    HAS_HUNG,
    INHERITED,
    ITEMS,
    JOB,
    NOTE,
    PASSED,
    PHASE,
    PID,
    POSITION,
    RECYCLE,
    SET_UP,
    SIZE,
    SLOWEST,
    STOP,
    TAKEN,
    StatusPage,
    has_unread_message,
)
from .stacks import Stack, read_stack

_CRASH_SIGNALS = {"SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL"}
_TIME_TO_DUMP = 0.5
_TIME_TO_DIE = 5.0
_BUSY_SHARE = 0.001  # of a core; a loop that only sleeps uses less
_LONGEST_DUMP = 1 << 20


ExplainSigkill = Callable[["WatchedWorker", float], Tuple[str, Optional[str]]]


class _Usage(NamedTuple):
    """Totals for a worker and its children."""

    when: float
    cpu: float
    traffic: int  # 0 where the system doesn't count it
    socket_waits: int


class WatchedWorker(abc.ABC):
    _stacks: int  # the file to which the worker writes its stack

    def __init__(self, worker: int, status_page: StatusPage, stall: Stall, budget: int | None) -> None:
        self.worker = worker
        self.row = status_page.workers[worker]
        self._note = status_page.notes[worker]
        self._budget = budget
        self.born = time.monotonic()
        self.size = self.first_size = self.size_before_sample = self.growth_in_sample = 0
        self._measured_beat: object = None
        self._size_at_beat = 0
        self.stall = stall
        self.kill_reason: Death | None = None  # once the supervisor has decided to kill it
        self._kill_ordered_at = 0.0
        self._dump_read = 0
        self.stack_check: str | None = None  # for a known hang, in this stall: "asked", then "read"
        self.is_reporting = False  # it has been asked for its stack, for a report of its stall
        self._usage: _Usage | None = None
        self._fds: list[int] = []

    def _clear_row(self, inherited: int) -> None:
        """Before the process starts."""
        row = self.row
        row[PHASE], row[JOB], row[INHERITED] = Phase.STARTING, -1, inherited
        row[TAKEN] = row[PASSED] = row[BATCHES] = row[NOTE] = row[STOP] = row[HAS_HUNG] = row[SLOWEST] = 0
        row[BEAT] = row[SET_UP] = 0

    def _note_started(self, pid: int) -> None:
        self.pid = self.row[PID] = pid
        tolerance, time_share = (self._budget or 4 << 30) // 100, 0.02 if self._budget else 0.002
        self._gauge = Gauge(pid, self.row[INHERITED : INHERITED + 1], tolerance, time_share)

    @abc.abstractmethod
    def kill(self) -> None:
        """Kill the worker, and what it has started."""

    @abc.abstractmethod
    def _request_stack(self, then_die: bool) -> None: ...

    @abc.abstractmethod
    def _io_bytes(self, process: psutil.Process) -> int:
        """A count that grows as the process reads and writes."""

    def _socket_waits(self, process: psutil.Process) -> int:
        """A count that grows as the process uses a socket, where `_io_bytes` leaves those out."""
        return 0

    def is_deadlocked(self) -> bool:
        """Whether that is proved, which takes two calls."""
        return False

    @property
    def descriptors(self) -> list[int]:
        return self._fds

    def close(self) -> None:
        fds, self._fds = self._fds, []
        close_all(fds)

    def release_memory(self) -> None:
        """Clear a dead worker's memory figures, so that the other workers can use its share."""
        self.row[SIZE] = self.row[CLAIM] = self.row[BATCHES] = self.row[RECYCLE] = 0
        if self._budget is None or (self.kill_reason is not None and self.kill_reason.reason == "memory"):
            self.row[FRESH] = 0
        self.close()

    def measure(self) -> int:
        """A dying worker keeps the size that it last had."""
        beat, size = self.beat, self._gauge.read()
        if size and self.row[PHASE] != Phase.LEFT:
            if beat != self._measured_beat:
                self._measured_beat, self._size_at_beat, self.size_before_sample = beat, size, self.size
            self.size = size
            self.growth_in_sample = size - self._size_at_beat if beat == self.beat else 0
            self.first_size = self.first_size or size
        return self.size

    @property
    def growth_when_new(self) -> int:
        """What the finished samples of its first batch have added."""
        row = self.row
        return row[SET_UP] and (row[FRESH] if row[BATCHES] else self._size_at_beat) - row[SET_UP]

    @property
    def beat(self) -> tuple[int, int]:
        return self.row[BEAT], self.row[POSITION]

    @property
    def owes_work(self) -> bool:
        return self.row[PHASE] != Phase.IDLE or has_unread_message(self.row)

    @property
    def is_on_first_sample(self) -> bool:
        """Or still starting."""
        return not self.row[BATCHES] and not self.row[PASSED]

    @property
    def is_importing(self) -> bool:
        return not self.row[BEAT]

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):  # Wine can't tell
            return process_state(self.pid) == psutil.STATUS_STOPPED
        return False

    def activity(self, now: float) -> Activity:
        """What the worker and its children have done since the last call."""
        before, usage = self._usage, self._measure_usage(now)
        self._usage = usage
        if before is None:
            return Activity.NONE
        if usage.traffic != before.traffic:
            return Activity.IO
        if abs(usage.cpu - before.cpu) <= max(0.015, _BUSY_SHARE * (now - before.when)):
            return Activity.NONE
        may_hide_io = not usage.traffic or usage.socket_waits != before.socket_waits
        return Activity.IO if may_hide_io else Activity.CPU

    def _measure_usage(self, now: float) -> _Usage:
        cpu, traffic, socket_waits = 0.0, 0, 0
        with contextlib.suppress(psutil.Error, OSError):
            root = psutil.Process(self.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error, OSError):
                    cpu += sum(process.cpu_times()[:4])
                    traffic += self._io_bytes(process)
                    socket_waits += self._socket_waits(process)
        dumps = os.fstat(self._stacks).st_size  # the supervisor asked for these, so they are not activity
        return _Usage(now, cpu, max(0, traffic - dumps), socket_waits)

    def forget_usage(self) -> None:
        self._usage = None

    def ask_for_stack(self) -> None:
        self._dump_read = os.fstat(self._stacks).st_size
        self._request_stack(then_die=False)

    def stack(self, crashed: bool = False) -> Stack:
        """The stack that the worker has dumped since the last call."""
        if os.fstat(self._stacks).st_size <= self._dump_read:
            return Stack()
        with mmap.mmap(self._stacks, 0, access=mmap.ACCESS_READ) as pages:  # reading would move the worker's offset
            dump = pages[self._dump_read : self._dump_read + _LONGEST_DUMP]
        os.lseek(self._stacks, 0, os.SEEK_END)  # Windows has just put it at the start
        self._dump_read += len(dump)
        return read_stack(dump.decode(errors="replace"), crashed)

    def order_kill(self, reason: str, how: str, deadlocked: bool = False) -> None:
        stalled = self.stall.seconds if reason == "hang" else 0.0
        self.kill_reason = dataclasses.replace(self._death(how, reason), deadlocked=deadlocked, stalled=stalled)
        self._kill_ordered_at = time.monotonic()
        self._dump_read = os.fstat(self._stacks).st_size
        self._request_stack(then_die=True)

    def enforce(self, now: float) -> bool:
        """Follow up an ordered kill with SIGKILL. True if the worker is stuck in the kernel and must be abandoned."""
        if self.kill_reason is None or now - self._kill_ordered_at < _TIME_TO_DUMP:
            return False
        self.kill()
        return now - self._kill_ordered_at > _TIME_TO_DIE

    def _cause_of(self, status: int, explain_sigkill: ExplainSigkill) -> tuple[str, str | None]:
        """How it ended, and the quarantine reason if a sample can be to blame."""
        if status > 0 and self.is_importing:
            how = f"exited with status {status}. Its error is on standard error. Each worker imports the script"
            return f'{how}, which must iterate the loader only under `if __name__ == "__main__":`', "crash"
        if status >= 0:
            return f"exited with status {status}", "crash"
        name = system.signal_name(-status)
        if name == "SIGKILL":
            return explain_sigkill(self, time.monotonic())
        return (f"crashed with {name}", "crash") if name in _CRASH_SIGNALS else (f"was killed by {name}", None)

    def describe_death(self, status: int | None, explain_sigkill: ExplainSigkill) -> Death:
        death = self.kill_reason
        if death is None:
            assert status is not None
            death = self._death(*self._cause_of(status, explain_sigkill))
        stack = self.stack(crashed=death.reason == "crash") if death.reason else Stack()
        facts = {"stack": stack.text, "place": stack.place or death.how, "trace": stack.trace}
        flags = {"draws": bool(self.row[DRAWS]), "importing": self.is_importing}
        return dataclasses.replace(death, **facts, **flags)  # type: ignore[arg-type]

    def _death(self, how: str, reason: str | None) -> Death:
        row = self.row
        phase = Phase(row[PHASE])
        note = bytes(self._note[: row[NOTE]]) if phase is Phase.LOADING else b""
        return Death(self.worker, self.pid, how, reason, phase, row[JOB], row[POSITION], row[PASSED], note, row[ITEMS])


def process_state(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD
