"""Sets up a new worker process so that it can be watched, and killed along with everything that it starts."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
from typing import Any, NoReturn

from .._platform import libc, lifelines, signals
from .._transport.channel import wait_for

OWNER_VARIABLE = "ROBUSTLOADER_WORKER_PID"  # marks a worker's subprocesses, even if they leave its process group


def isolate(lifeline: int, stacks: int) -> None:
    libc.name_process("robust-worker")
    os.environ[OWNER_VARIABLE] = str(os.getpid())
    _die_with_supervisor(lifeline)
    _record_stacks(stacks)
    _set_signals()
    with contextlib.suppress(OSError):
        # SCHED_BATCH gets the same CPU share, but a waking worker doesn't preempt the trainer.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _die_with_supervisor(lifeline: int) -> None:
    """Have the kernel kill this worker's whole process group when the supervisor dies."""
    os.setpgid(0, 0)
    libc.signal_on_parent_death(signal.SIGKILL)
    lifelines.aim(lifeline, -os.getpid())
    if wait_for([], 0, lifeline):  # not a read, which would trigger the signal
        os._exit(1)  # the supervisor has already died
    os.close(lifeline)  # if two processes closed the two ends at once, neither end would signal


def _record_stacks(stacks: int) -> None:
    """faulthandler needs no GIL, so it can show a hang inside C code."""
    faulthandler.disable()
    faulthandler.enable(stacks)
    faulthandler.register(signals.DUMP_STACK, stacks)
    faulthandler.register(signals.DUMP_STACK_AND_DIE, stacks, chain=True)
    real_exit = os._exit

    def exit_with_stack(status: int) -> NoReturn:
        faulthandler.dump_traceback(stacks)
        real_exit(status)

    def leave_children_out() -> None:
        faulthandler.disable()
        os._exit = real_exit

    os._exit = exit_with_stack
    os.register_at_fork(after_in_child=leave_children_out)


def _set_signals() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # this group isn't the terminal's foreground
    signals.outlive_job_wide_signals()
    masks: Any = threading.local()

    # A multiprocessing pool stops its processes with SIGTERM, perhaps before they have run a line. So signals are
    # blocked until the child has its default handlers back.
    def before_fork() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.JOB_WIDE)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        signals.obey_job_wide_signals()
        after_fork()

    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
    signals.let_through()
