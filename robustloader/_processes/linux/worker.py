"""Where a worker begins on Linux. It imports no torch until the script has had its turn."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
from typing import Any

from ..._platform import libc, lifelines, signals
from ..._platform.pages import map_shared
from ..._platform.spawning import import_script
from ..._transport.channel import Channel, wait_for
from ..._transport.status_page import BEAT, StatusPage
from ..stacks import record_last_stack

OWNER_VARIABLE = "ROBUSTLOADER_WORKER_PID"  # marks a worker's subprocesses, even if they leave its process group


def work(
    worker: int, source: Any, script: dict[str, Any], status_file: int, channel_fd: int, lifeline: int, stacks: int
) -> None:
    isolate(lifeline, stacks)
    status_page, channel = StatusPage(map_shared(status_file).handle()), Channel(channel_fd, in_worker=True)
    os.close(status_file)
    process: Any = multiprocessing.current_process()  # some programs pick a GPU or a seed by its number
    process._identity = (*process._identity[:-2], process._identity[-2] + worker)
    if script:
        import_script(script)
        signals.outlive_job_wide_signals()  # the script may have set handlers
    from ..worker import serve

    status_page.workers[worker][BEAT] += 1  # the imports are done
    serve(worker, source, status_page, channel, stacks)


def isolate(lifeline: int, stacks: int) -> None:
    """So that it can be watched, and killed along with everything that it starts."""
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
