"""The shared page on which workers show their heartbeats.

A heartbeat is a store into memory: it costs no system call, and it names the sample after a crash.
Each cell has one writer at a time, so nothing is locked.
"""

from __future__ import annotations

from typing import MutableSequence, cast

# A worker's row. The worker writes:
PHASE, JOB, POSITION, BEAT, TAKEN, PASSED = range(6)
# The trainer writes how many messages it has sent, and the supervisor the rest:
SENT, PID, STOP = range(8, 11)
# The supervisor's own row has STOP too, which the trainer writes, and:
PULSE, RESTARTS = range(2)

_CELLS = 16  # whole cache lines, so that workers don't slow each other down
_COUNT_BITS = 40
Row = MutableSequence[int]


def size_for(workers: int) -> int:
    return (workers + 1) * _CELLS * 8


def sent_stamp(pid: int, messages: int) -> int:
    """The value for SENT. It names the process, which may have been replaced unknown to the trainer."""
    return pid << _COUNT_BITS | messages


def has_mail(row: Row) -> bool:
    pid, messages = divmod(row[SENT], 1 << _COUNT_BITS)
    return pid == row[PID] and messages > row[TAKEN]


def private_row() -> Row:
    """For loading that nobody watches."""
    return [0] * _CELLS


class Board:
    def __init__(self, pages: memoryview) -> None:
        cells = pages.cast("q")
        rows = [cast(Row, cells[start : start + _CELLS]) for start in range(0, len(cells), _CELLS)]
        self.supervisor = rows[0]
        self.workers = rows[1:]

    def order_stop(self) -> None:
        for row in (self.supervisor, *self.workers):
            row[STOP] = 1
