"""The signals that the supervisor and the workers ignore, and the signals that they use themselves."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from typing import Any, Iterator

# Terminals and schedulers send these to every process of a job. The trainer decides what they
# mean, and may need more batches to reach its checkpoint.
JOB_WIDE = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU})
TRAINER_EXITS = signal.SIGURG  # in the ordinary way; for a supervisor that is ending. By default it does nothing.
OURS: frozenset[int] = JOB_WIDE
if hasattr(signal, "SIGRTMIN"):  # macOS lacks it
    DUMP_STACK, DUMP_STACK_AND_DIE = signal.SIGRTMIN + 10, signal.SIGRTMIN + 11
    OURS |= {DUMP_STACK, DUMP_STACK_AND_DIE}


def do_nothing(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this isn't passed on to the programs that a dataset runs."""


def outlive_job_wide_signals() -> None:
    for number in JOB_WIDE:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, do_nothing)
            signal.siginterrupt(number, False)


def obey_job_wide_signals() -> None:
    for number in JOB_WIDE:
        if signal.getsignal(number) is do_nothing:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Block `OURS`. A process started in this block keeps them blocked until it calls `let_through`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, OURS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def let_through() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*OURS, signal.SIGCHLD})


def set_for_a_worker() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # this group isn't the terminal's foreground
    outlive_job_wide_signals()
    masks: Any = threading.local()

    # A multiprocessing pool stops its processes with SIGTERM, perhaps before they have run a line. So signals are
    # blocked until the child has its default handlers back.
    def before_fork() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_WIDE)

    def after_fork() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        obey_job_wide_signals()
        after_fork()

    os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=in_child)
    let_through()
