"""Records of what went wrong: a sample's `Failure` and a worker's `Death`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from .pickled_error import PickledError

if TYPE_CHECKING:
    from .pickled_error import PickledError

# A try of a sample that is quarantined for one of these reasons may cost a worker.
DEADLY_REASONS = frozenset({"crash", "hang", "memory"})
# The kinds of failure of a worker that is recycled for its memory: as usual, and just after it has replayed a stream.
RECYCLED, LEAKY_REPLAY = "memory", "leaky replay"
# A stream that begins with bad items is read for at least the first and at most the second of these.
FAILURES_BEFORE_SEARCH, LONGEST_BAD_START = 32, 4096

WHOLE_BATCH = -1  # in place of a position


class Phase(IntEnum):
    """What a worker is doing, as its heartbeat shows it."""

    STARTING = 0
    IDLE = 1
    LOADING = 2  # the sample at the heartbeat's position
    BATCH = 3  # a batch-wide step: __getitems__, collating, pickling
    SIFTING = 4  # running the batch-wide steps on the sample at that position alone
    CONTROL = 5  # loading a sample that has loaded before
    WAITING = 6  # for the trainer, or before a retry
    CHECKING = 7  # validating that sample, or trying it in a batch
    LEFT = 8  # exiting voluntarily


ON_A_SAMPLE = (Phase.LOADING, Phase.SIFTING, Phase.CHECKING)


@dataclass(frozen=True)
class Failure:
    """Why one sample is bad."""

    reason: str
    summary: str
    traceback: str
    kind: str  # the same for failures that have one cause
    error: PickledError
    file: str | None = None  # the file that was being read, if known
    hint: str = ""
    after: int | None = None  # for a key of `guarded`: how many items it gave before failing
    candidates: tuple[str, ...] = ()  # if `file` isn't known: the files in use, likeliest first
    is_unreachable: bool = False  # the error says that storage is out of reach
    waited: tuple[float, float] | None = None  # the start and end of the wait for this sample

    @property
    def likely_file(self) -> str | None:
        return self.file or next(iter(self.candidates), None)

    @property
    def sole_file(self) -> str | None:
        """The file by which failures are grouped."""
        return self.file or (self.candidates[0] if len(self.candidates) == 1 else None)

    def without_files(self) -> Failure:
        """A copy that blames no file."""
        return replace(self, file=None, candidates=())

    @property
    def line(self) -> str:
        if self.candidates:
            return f"{self.summary} (files in use: {', '.join(self.candidates)})"
        return self.summary if not self.file or self.file in self.summary else f"{self.summary} (reading {self.file})"


@dataclass(frozen=True)
class Death:
    """How one worker ended."""

    worker: int
    pid: int
    how: str  # completes "the worker ..."
    reason: str | None  # the quarantine reason if a sample is to blame; None if no sample can have caused it
    phase: Phase
    job: int
    position: int
    passed: int = 0  # if a sample had loaded in this worker, one more than the latest one's position
    note: bytes = b""  # the pickled key that `guarded` was loading
    items: int = 0  # how many items that key had given
    stack: str = ""
    place: str = ""  # the innermost frame, or failing that `how`
    trace: str = ""  # all the frames of the user's code, which tell two callers of one library function apart
    draws: bool = False  # the dataset was seen to draw random numbers
    importing: bool = False  # it was still importing the script, and had run none of the dataset's code
    deadlocked: bool = False  # it hung, and provably would never have run again
    stalled: float = 0.0  # for a hang, the seconds without progress

    def between_jobs(self) -> Death:
        """A copy for a worker that had sent its last result, so that the phase in its heartbeat was stale."""
        return replace(self, phase=Phase.IDLE)


class Stalled(NamedTuple):
    worker: int
    job: int
    position: int | None
    seconds: float
    limit: float  # the value of `seconds` at which it will be killed, if it goes on as it is
    busy: bool
    stopped: bool
    stack: str


class Notice(NamedTuple):
    """Something for the trainer to log at once, ahead of any batch."""

    kind: str
    text: str
    failure: Failure | None = None
    quiet: bool = False
    check: str = ""  # the name of the check for wrong data whose finding this is
    waited: float = 0.0  # seconds, for the end of an outage
