"""The shared page on which workers show their heartbeats.

A heartbeat is a write to memory: it costs no system call, and it identifies the sample after a crash. Each cell is
one machine word, so no lock is needed.
"""

from __future__ import annotations

from typing import Any, MutableSequence, NamedTuple, cast

# A worker's row. The worker writes:
PHASE, JOB, POSITION, BEAT, TAKEN, PASSED, BATCHES = range(7)
# ... the length of its note, which is the key that `guarded` is loading, and that key's items so far:
NOTE, ITEMS = range(7, 9)
# ... whether a sample has drawn random numbers, the slowest timed one in microseconds, and whether this
# sample has already hung once:
DRAWS, SLOWEST, HAS_HUNG = range(19, 22)
# ... and how many bytes of what it inherited it has copied:
COPIED = 22
HAS_LIMIT = 24  # a stream's worker sets this if it is to get the automatic time limit
FIRST_ITEM = 25  # what a stream has given before its first batch. It is kept for the worker's next process.
# The trainer writes how many messages it has sent, and the supervisor the rest:
SENT, PID, STOP = range(16, 19)
AWAITED = 26  # under look-ahead, the trainer writes one more than the serial of the job that it last waited for
STACK_WANTED = 23  # where no signal can ask for it
STACK_END = 15  # the size of the worker's file of stacks after it last answered that
# Memory, in bytes. See `Load` for the first four. The supervisor may write these too.
SIZE, CLAIM, GROWTH, FRESH, INHERITED, RECYCLE = range(9, 15)
# The supervisor's own row has STOP too, which the trainer writes, and:
TICKS, RESTARTS, LIMIT, ROOM = range(4)  # the last two are the tightest memory limit, and what is left of it
ENDING = 4  # how far the supervisor is in an orderly exit
KEPT = 5  # the trainer writes how many workers have been wanted all along
TIME_LEFT = 6  # ... and the milliseconds that they get to finish

# Values of STOP and RECYCLE.
CLOSING, FOR_MEMORY = 1, 2
# Values of ENDING.
WORKERS_LEAVING, CHILDREN_LEFT = 1, 2
# Values of STACK_WANTED.
THEN_GO_ON, THEN_EXIT = 1, 2

_CELLS = 27
_ROW_BYTES = 2048  # whole cache lines, so that workers don't slow each other down
LONGEST_NOTE = _ROW_BYTES - 8 * _CELLS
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
        self.notes = [pages[start + 8 * _CELLS : start + _ROW_BYTES] for start in starts[1:]]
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
