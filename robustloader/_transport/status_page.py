"""The shared page on which workers show their heartbeats.

A heartbeat is a write to memory: it costs no system call, and it identifies the sample after a crash. Each cell is
one machine word, so no lock is needed.
"""

from __future__ import annotations

import itertools
from typing import Any, MutableSequence, NamedTuple, cast

_cell = itertools.count().__next__

# A worker's row. The worker writes:
PHASE, JOB, POSITION, BEAT = _cell(), _cell(), _cell(), _cell()
TAKEN, PASSED, BATCHES = _cell(), _cell(), _cell()  # messages read, samples of this batch loaded, and jobs done
NOTE, ITEMS = _cell(), _cell()  # the length of the pickled key that `guarded` is loading, and its items so far
GOOD_KEY = _cell()  # the length of the first pickled key that `guarded` has loaded, or NONE_LOADS. It is never cleared.
DRAWS = _cell()  # a sample has drawn random numbers
SLOWEST = _cell()  # timed sample, in microseconds
HAS_HUNG = _cell()  # this sample has, once already
HAS_LIMIT = _cell()  # this stream is to get the automatic time limit
FIRST_ITEM = _cell()  # what a stream has given before its first batch. It is kept for the worker's next process.
COPIED = _cell()  # bytes of what it inherited
STACK_END = _cell()  # the size of its file of stacks after it last answered STACK_WANTED
# The trainer writes:
SENT = _cell()  # see `sent_stamp`
AWAITED = _cell()  # under look-ahead, two more than the serial of the job that it last waited for, or than NO_JOB
# The supervisor writes:
PID, STOP = _cell(), _cell()
STACK_WANTED = _cell()  # where no signal can ask for it
# Memory, which the worker writes too. See `Load` for the first four.
SIZE, CLAIM, GROWTH, FRESH, INHERITED, RECYCLE = _cell(), _cell(), _cell(), _cell(), _cell(), _cell()
SET_UP = _cell()  # under a budget, its size as its first batch began
_CELLS = _cell()

# The supervisor's own row has STOP too, which the trainer writes, and:
TICKS, RESTARTS, LIMIT, ROOM = range(4)  # the last two are the tightest memory limit, and what is left of it
ENDING = 4  # how far the supervisor is in an orderly exit
KEPT = 5  # the trainer writes how many workers have been wanted all along
TIME_LEFT = 6  # ... and the milliseconds that they get to finish

# Values of STOP and RECYCLE.
CLOSING, FOR_MEMORY = 1, 2
# A value of GOOD_KEY.
NONE_LOADS = -1
# Values of ENDING.
WORKERS_LEAVING, CHILDREN_LEFT = 1, 2
# Values of STACK_WANTED.
THEN_GO_ON, THEN_EXIT = 1, 2

_ROW_BYTES = 4096  # whole cache lines, so that workers don't slow each other down
_GOOD_KEY_AT = _ROW_BYTES // 2
LONGEST_NOTE = _GOOD_KEY_AT - 8 * _CELLS
_COUNT_BITS = 40
Row = MutableSequence[int]


def size_for(workers: int) -> int:
    return (workers + 1) * _ROW_BYTES


def sent_stamp(pid: int, messages: int) -> int:
    """The value for SENT. It includes the pid, since the worker may have been replaced without the trainer knowing."""
    return pid << _COUNT_BITS | messages


def has_unread_message(row: Row) -> bool:
    pid, messages = divmod(row[SENT], 1 << _COUNT_BITS)
    return pid == row[PID] and messages > row[TAKEN]


def private_row() -> Row:
    """A row that isn't shared, for loading without a supervisor."""
    return [0] * _CELLS


class StatusPage:
    def __init__(self, buffer: Any) -> None:
        pages = memoryview(buffer).cast("B")
        starts = range(0, len(pages), _ROW_BYTES)
        rows = [cast(Row, pages[start : start + 8 * _CELLS].cast("q")) for start in starts]
        self.notes = [pages[start + 8 * _CELLS : start + _GOOD_KEY_AT] for start in starts[1:]]
        self.good_keys = [pages[start + _GOOD_KEY_AT : start + _ROW_BYTES] for start in starts[1:]]
        self.supervisor = rows[0]
        self.workers = rows[1:]

    def loads(self) -> list[Load]:
        return [
            Load(row[SIZE], row[CLAIM], row[GROWTH], row[FRESH], row[BATCHES], bool(row[RECYCLE]))
            for row in self.workers
        ]

    def order_stop(self) -> None:
        for row in (self.supervisor, *self.workers):
            row[STOP] = CLOSING


class Load(NamedTuple):
    """One worker's private memory."""

    size: int
    claim: int  # the expected size once the current batch is done
    growth: int  # expected per further batch
    fresh: int  # the size after the first batch, which recycling can't reclaim
    batches: int  # done by this process
    leaving: bool = False
