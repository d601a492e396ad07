"""Starting, signalling and reaping one worker process, on Linux."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any

import psutil

from .._platform import descriptors, forks, libc, lifelines, processes, signals, threads
from .._platform.handover import Descriptor
from .._platform.memory import anonymous_bytes
from .._platform.openmp import remove_openmp_file
from .._transport.channel import socket_pair
from .._worker.isolation import OWNER_VARIABLE
from .._worker.main import work
from .watched_worker import WatchedWorker


class LinuxWorker(WatchedWorker):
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
