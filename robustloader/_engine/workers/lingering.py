"""Supervisors that outlast their loader by a few seconds, so that programs which the workers started can finish."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import threading

from ..._platform import signals
from ..._platform.processes import Child

_supervisors: dict[Child, int] = {}  # each with its trainer's pid, since that may have forked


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
