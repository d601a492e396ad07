"""One worker process, from the supervisor's side."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import time
from typing import Any, Callable

import psutil

from .._core.faults import Death, Phase
from .._core.hangs import Stall
from .._platform import descriptions, forks, libc, lifelines, processes, signals
from .._platform.memory import Gauge, anonymous_bytes
from .._platform.processes import Descriptor
from .._transport.channel import close_all, socket_pair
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
    SIZE,
    SLOWEST,
    STOP,
    TAKEN,
    StatusPage,
    has_unread_message,
)
from .._worker.main import work
from .stacks import Stack, read_stack

_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
_TIME_TO_DUMP = 0.5
_TIME_TO_DIE = 5.0
_BUSY_SHARE = 0.001  # of a core; a loop that only sleeps uses less
_LONGEST_DUMP = 1 << 20


class WatchedWorker:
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
        self._usage: tuple[float, float, int] | None = None
        self._fds: list[int] = []

    def start(self, method: str, source: Any, status_file: int) -> int:
        """Returns the trainer's end of the channel."""
        row = self.row
        row[PHASE], row[JOB] = Phase.STARTING, -1
        row[TAKEN] = row[PASSED] = row[BATCHES] = row[NOTE] = row[STOP] = row[HAS_HUNG] = row[SLOWEST] = 0
        row[INHERITED] = anonymous_bytes(os.getpid()) if method == "fork" else 0
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            trainers_end, workers_end = socket_pair()
            always.callback(os.close, workers_end)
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
            self._child = processes.start(method, f"robustloader-worker-{self.worker}", work, self.worker, source, *fds)
            lifelines.aim(write_end, -self._child.pid)
            if method != "fork":  # a spawned worker can't do this itself until it has finished importing
                lifelines.aim(lifeline, self._child.pid)
            on_failure.pop_all()
        self.pid = row[PID] = self._child.pid
        tolerance = (self._budget or 4 << 30) // 100
        self._gauge = Gauge(
            self.pid, row[INHERITED : INHERITED + 1], tolerance, time_share=0.02 if self._budget else 0.002
        )
        self._fds.remove(trainers_end)
        return trainers_end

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
    def beat(self) -> tuple[int, int]:
        return self.row[BEAT], self.row[POSITION]

    @property
    def owes_work(self) -> bool:
        return self.row[PHASE] != Phase.IDLE or has_unread_message(self.row)

    @property
    def is_stopped(self) -> bool:
        return process_state(self.pid) == psutil.STATUS_STOPPED

    def has_been_busy(self, now: float) -> bool:
        """Whether the worker or its children used the CPU or did I/O since the last call."""
        cpu, traffic = 0.0, 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.pid)
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    cpu += sum(process.cpu_times()[:4])
                    traffic += processes.io_bytes(process.pid)
        traffic -= os.fstat(self._stacks).st_size  # stack dumps that the supervisor asked for are not activity
        before, self._usage = self._usage, (now, cpu, traffic)
        if before is None:
            return False
        return traffic != before[2] or abs(cpu - before[1]) > max(0.015, _BUSY_SHARE * (now - before[0]))

    def forget_usage(self) -> None:
        self._usage = None

    def ask_for_stack(self) -> None:
        self._dump_read = os.fstat(self._stacks).st_size
        self._child.send(signals.DUMP_STACK)

    def stack(self, crashed: bool = False) -> Stack:
        """The stack that the worker has dumped since the last call."""
        dump = os.pread(self._stacks, _LONGEST_DUMP, self._dump_read)
        self._dump_read += len(dump)
        return read_stack(dump.decode(errors="replace"), crashed)

    def order_kill(self, reason: str, how: str, crowded: bool = False) -> None:
        self.kill_reason = self._death(how, reason, crowded)
        self._kill_ordered_at = time.monotonic()
        self._dump_read = os.fstat(self._stacks).st_size
        self._child.send(signals.DUMP_STACK_AND_DIE)
        self._child.send(signal.SIGCONT)

    def kill(self) -> None:
        """Kill the worker and its process group. The pid can't be reused until the worker is reaped."""
        self._child.send()
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)

    def enforce(self, now: float) -> bool:
        """Follow up an ordered kill with SIGKILL. True if the worker is stuck in the kernel and must be abandoned."""
        if self.kill_reason is None or now - self._kill_ordered_at < _TIME_TO_DUMP:
            return False
        self.kill()
        return now - self._kill_ordered_at > _TIME_TO_DIE

    def reap(self) -> int | None:
        """Call this once the worker has exited. Returns its exit status."""
        self.kill()
        processes.remove_openmp_file(self.pid)
        return self._child.poll()

    def describe_death(
        self, status: int | None, explain_sigkill: Callable[[WatchedWorker, float], tuple[str, str | None]]
    ) -> Death:
        death = self.kill_reason
        if death is None:
            assert status is not None
            if status >= 0:
                death = self._death(f"exited with status {status}", "crash")
            elif -status in _CRASH_SIGNALS:
                death = self._death(f"crashed with {descriptions.signal_name(-status)}", "crash")
            elif -status == signal.SIGKILL:
                death = self._death(*explain_sigkill(self, time.monotonic()))
            else:
                death = self._death(f"was killed by {descriptions.signal_name(-status)}", None)
        stack = self.stack(crashed=death.reason == "crash") if death.reason else Stack()
        facts = {"stack": stack.text, "place": stack.place or death.how, "trace": stack.trace}
        return dataclasses.replace(death, draws=bool(self.row[DRAWS]), **facts)  # type: ignore[arg-type]

    def _death(self, how: str, reason: str | None, crowded: bool = False) -> Death:
        row = self.row
        phase = Phase(row[PHASE])
        passed = row[PASSED] if phase in (Phase.LOADING, Phase.SIFTING) else 0
        note = bytes(self._note[: row[NOTE]]) if phase is Phase.LOADING else b""
        return Death(
            self.worker, self.pid, how, reason, phase, row[JOB], row[POSITION], passed, crowded, note, row[ITEMS]
        )


def process_state(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD
