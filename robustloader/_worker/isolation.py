"""Making a new process a worker: one that can be watched, and ended with all that it started."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
from typing import Any, NoReturn

from .._platform import libc, lifelines, signals

OWNER_VARIABLE = "ROBUSTLOADER_WORKER_PID"  # marks the programs that it runs, wherever they go


def isolate(lifeline: int, stacks: int) -> None:
    libc.name_process("robust-worker")
    os.environ[OWNER_VARIABLE] = str(os.getpid())
    _die_with_supervisor(lifeline)
    _record_stacks(stacks)
    _set_signals()
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # the same share, but waking it doesn't preempt the trainer
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # a worker can be replaced, and the trainer can't


def _die_with_supervisor(lifeline: int) -> None:
    """With the whole process group, so that its children go too."""
    os.setpgid(0, 0)
    libc.signal_on_parent_death(signal.SIGKILL)
    lifelines.aim(lifeline, -os.getpid())
    os.set_blocking(lifeline, False)
    with contextlib.suppress(BlockingIOError):
        os.read(lifeline, 1)
        os._exit(1)  # it had closed already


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

    # A pool ends its processes with SIGTERM, perhaps before they have run a line.
    def before_fork() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.JOB_WIDE)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        signals.obey_job_wide_signals()
        after_fork()

    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
    signals.let_through()
