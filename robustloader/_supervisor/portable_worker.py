"""Starting, ending and reaping one worker process, on systems other than Linux."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from functools import partial
from typing import Any

import psutil

from .._platform import libc
from .._platform.families import Family
from .._platform.handover import Descriptor
from .._platform.spawning import TwoSteps
from .._platform.surroundings import Surroundings
from .._transport.pipes import TrainersEnd
from .._transport.status_page import STACK_END, STACK_WANTED, THEN_EXIT, THEN_GO_ON
from .._worker.before_imports import set_up
from .._worker.portable import work
from .watched_worker import ExplainSigkill, WatchedWorker

if sys.platform == "win32":
    from .._platform.windows_processes import start
else:
    from .._platform.processes import start

_FIRST_WINDOWS_EXCEPTION = 0x80000000
# The statuses from PowerShell's Stop-Process, from Ctrl-C, and from psutil and `os.kill`.
_FROM_OUTSIDE = (0xFFFFFFFF, 0xC000013A, signal.SIGTERM)
_TIME_TO_DIE = 2.0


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
