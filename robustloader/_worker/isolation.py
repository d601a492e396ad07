"""Sets up a new worker process on Linux so that it can be watched, and killed along with everything that it starts."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal

from .._platform import libc, lifelines, signals
from .._transport.channel import wait_for
from .stack_dumps import record_last_stack

OWNER_VARIABLE = "ROBUSTLOADER_WORKER_PID"  # marks a worker's subprocesses, even if they leave its process group


def isolate(lifeline: int, stacks: int) -> None:
    libc.name_process("robust-worker")
    os.environ[OWNER_VARIABLE] = str(os.getpid())
    _die_with_supervisor(lifeline)
    _record_stacks(stacks)
    signals.set_for_a_worker()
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
    record_last_stack(stacks)
    faulthandler.register(signals.DUMP_STACK, stacks)
    faulthandler.register(signals.DUMP_STACK_AND_DIE, stacks, chain=True)
