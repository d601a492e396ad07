"""Ending a worker with everything that it has started, on systems that lack Linux's `lifelines`.

It happens when the trainer says so or dies. Once the worker has joined, it runs no code for this, so it may be hung.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
from typing import Any

from . import forks

if sys.platform == "win32":
    _EXTENDED_LIMITS, _SIZE_OF_LIMITS, _OFFSET_OF_FLAGS = 9, 144, 16  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
    _KILL_ON_JOB_CLOSE = 0x2000
    _kernel = ctypes.WinDLL("kernel32")
    _kernel.CreateJobObjectW.restype = ctypes.c_void_p

    class Family:
        """A job object, whose processes Windows ends when the trainer's handle to it closes."""

        ticket = None

        def __init__(self) -> None:
            self._job: Any = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
            limits = ctypes.create_string_buffer(_SIZE_OF_LIMITS)
            ctypes.c_uint32.from_buffer(limits, _OFFSET_OF_FLAGS).value = _KILL_ON_JOB_CLOSE
            _kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, _SIZE_OF_LIMITS)

        def admit(self, process: Any) -> None:
            _kernel.AssignProcessToJobObject(self._job, ctypes.c_void_p(process.handle))

        def end(self) -> None:
            job, self._job = self._job, None
            if job is not None:
                _kernel.CloseHandle(job)

    def join(ticket: None) -> None:
        """The trainer has done it all."""

else:
    from .lifelines import shell_that_kills

    class Family:
        """A process group, with a shell in it that kills the group once the trainer's pipe has a line or closes."""

        def __init__(self) -> None:
            self.ticket, self._lifeline = multiprocessing.Pipe(duplex=False)  # the worker passes the ticket to `join`
            forks.keep_from_children(self._lifeline)

        def admit(self, process: Any) -> None:
            """The worker joins by itself."""

        def end(self) -> None:
            with contextlib.suppress(OSError):
                os.write(self._lifeline.fileno(), b"\n")
            self._lifeline.close()
            self.ticket.close()  # only now, or a write to a dead worker's pipe would bring SIGPIPE

    _shells: list[subprocess.Popen[bytes]] = []  # dropping a running one would warn

    def join(ticket: Any) -> None:
        """Called in the worker."""
        os.setpgid(0, 0)
        with ticket:
            _shells.append(subprocess.Popen(shell_that_kills(0), stdin=ticket.fileno()))
