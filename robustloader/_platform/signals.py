"""The signals that the supervisor and the workers ignore, and the signals that they use themselves."""

from __future__ import annotations

import contextlib
import signal
from typing import Iterator

# Terminals and schedulers send these to every process of a job. The trainer decides what they
# mean, and may need more batches to reach its checkpoint.
JOB_WIDE = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU})
DUMP_STACK = signal.SIGRTMIN + 10
DUMP_STACK_AND_DIE = signal.SIGRTMIN + 11
OURS = frozenset({*JOB_WIDE, DUMP_STACK, DUMP_STACK_AND_DIE})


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
