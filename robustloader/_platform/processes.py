"""Starting a process that multiprocessing sets up but does not manage.

multiprocessing's after-fork hooks must run, for the managers, queues and locks in a dataset. But a daemon trainer
may not have a managed child, and at exit multiprocessing would send such a child SIGTERM and join it.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.popen_fork
import multiprocessing.util
import os
import re
import signal
import sys
import time
from typing import Any, Callable

import psutil

from . import signals

_TIME_TO_DIE = 2.0
_IO_COUNT = re.compile(rb"^(?:[rw]?char|read_bytes): (\d+)", re.MULTILINE)  # gVisor has "char" for "rchar"


class Child:
    """A process that this one started."""

    def __init__(self, pid: int, popen: Any = None) -> None:
        self.pid = pid
        self._popen = popen
        self._status: int | None = None
        self._orphan: psutil.Process | None = None  # the process, once its fork server has died
        self.why_status_is_lost: str | None = None

    def poll(self) -> int | None:
        """The exit status, negative for a signal, once it has ended. 0 if that is lost."""
        if self._status is None:
            is_served = self._popen and self._popen.method == "forkserver"
            self._status = self._ask_fork_server() if is_served else self._reap()
            if self._status is not None and self._popen:
                self._popen.close()
        return self._status

    def _ask_fork_server(self) -> int | None:
        """Not `Popen.poll`, which takes the server's death for the child's. A job-wide signal kills the server."""
        if not multiprocessing.connection.wait([self._popen.sentinel], 0):
            return None
        with contextlib.suppress(EOFError):
            return int(multiprocessing.forkserver.read_signed(self._popen.sentinel))
        self.why_status_is_lost = "multiprocessing's fork server has died"
        with contextlib.suppress(psutil.NoSuchProcess):
            self._orphan = self._orphan or psutil.Process(self.pid)
            if self._orphan.is_running() and self._orphan.status() != psutil.STATUS_ZOMBIE:
                return None
        return 0

    def _reap(self) -> int | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            self.why_status_is_lost = "the program ignores SIGCHLD or waits for any child"
            return 0
        if pid == 0:
            return None
        return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def send(self, number: int = signal.SIGKILL) -> None:
        if self._status is None:  # after that the pid may be someone else's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        deadline = time.monotonic() + _TIME_TO_DIE
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.0005)


def start(method: str, name: str, target: Callable[..., None], *arguments: Any) -> Child:
    """The new process starts with the signals in `signals.OURS` blocked."""
    context: Any = multiprocessing if method == "fork" else multiprocessing.get_context(method)
    process = context.Process(target=_run, args=(target, arguments), name=name, daemon=False)
    if method == "fork":
        return _fork(process)
    # Start multiprocessing's helper processes first: later, they would inherit the signal mask or undo it.
    importlib.import_module("multiprocessing.resource_tracker").ensure_running()
    if method == "forkserver":
        multiprocessing.forkserver.ensure_running()
    with signals.held_back():
        popen = process._Popen(process)
    return Child(popen.pid, popen)


def _fork(process: Any) -> Child:
    """Fork directly, since multiprocessing leaks four descriptors each time a fork fails."""
    multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
    collecting = gc.isenabled()
    pid = 0
    gc.disable()
    try:
        with signals.held_back():
            pid = os.fork()
            if pid == 0:
                status = 1
                try:
                    gc.freeze()  # finalisers of the parent's garbage must run only in the parent
                    if collecting:
                        gc.enable()
                    status = _bootstrap(process)
                finally:
                    os._exit(status)
    except BaseException:  # a Ctrl-C that was held back
        if pid:
            Child(pid).end()
        raise
    finally:
        if collecting:
            gc.enable()
    return Child(pid)


def _bootstrap(process: Any) -> int:
    """Where multiprocessing runs a forked child's own exit handlers, as later versions of Python do, so does this."""
    runs_handlers = hasattr(multiprocessing.popen_fork, "atexit")
    if runs_handlers:
        atexit._clear()
    status: int = process._bootstrap()
    if runs_handlers:
        atexit._run_exitfuncs()
    return status


def _run(target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    twin: Any = sys.modules.get("multiprocess.util")  # the `multiprocess` package keeps its own hooks and children
    if twin is not None:
        twin.process._children = set()
        twin.process.current_process()._config["daemon"] = False
        twin._finalizer_registry.clear()
        twin._run_after_forkers()
    try:
        target(*arguments)
    finally:
        for util in (twin, multiprocessing.util):
            if util is not None:
                util._exit_function()


def io_bytes(pid: int) -> int:
    """A count that grows as the process reads and writes. 0 where the kernel keeps none."""
    try:
        with open(f"/proc/{pid}/io", "rb") as file:
            return sum(map(int, _IO_COUNT.findall(file.read())))
    except OSError:
        return 0
