"""What the trainer, the supervisor and the workers send each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.answers import Answer, Batch, StreamProgress
from .._core.costs import Cost
from .._core.jobs import Job, Landmark
from .._core.options import Options
from .._core.rng_state import RngState
from .._core.stream_history import Setback, StreamHistory
from .._faults.pickled_error import PickledError
from .._faults.records import RECYCLED, Failure

LARGEST_PACKET = 64 << 10  # a longer message takes a slower way


class SupervisorConfig(NamedTuple):
    """All that the supervisor knows of the loader."""

    trainer_pid: int
    start_method: str
    workers: int  # to start at once
    may_wait_for_data: bool
    workers_hold_data: bool
    options: Options
    script: dict[str, Any] = {}  # for workers that are not forked from the trainer to import


# Trainer to supervisor


class EnsureWorker(NamedTuple):
    """Start this worker, unless it is running."""

    worker: int
    is_retry: bool = False  # the previous process never got going, so this doesn't count as another restart


class KnownHang(NamedTuple):
    """Samples have hung at this stack, so a worker that stalls there again is killed sooner."""

    trace: str


# Supervisor to trainer. A death is sent as a `Death`.


class Started(NamedTuple):
    """Comes with the trainer's end of a channel to the new worker."""

    worker: int
    pid: int


class Refused(NamedTuple):
    worker: int
    error: OSError


class Left(NamedTuple):
    """The worker ended of its own accord, and has told the trainer why."""

    worker: int


class Stalled(NamedTuple):
    worker: int
    job: int
    position: int | None
    seconds: float
    limit: float  # the value of `seconds` at which it will be killed, if it goes on as it is
    busy: bool
    stopped: bool
    stack: str


# Trainer to worker


class Resume(NamedTuple):
    """A replacement worker's first message: its predecessor's RNG state and dataset's state, where there are any."""

    rng: RngState | None
    dataset_state: bytes | None


class Retire(NamedTuple):
    """The worker is no longer needed, and has no job."""


class FindPosition(NamedTuple):
    """Like `Resume`, for a stream. The worker finds its position and answers before it is sent any job."""

    job: Job  # the next job, which gives the epoch and batch size
    keys: Any  # encoded
    rng: RngState | None
    history: StreamHistory
    cause: Failure
    deadly: int
    resuming: bool
    setback: Setback | None
    may_have_begun: bool = False  # the job's epoch, in a process whose heartbeat is gone


class JobMessage(NamedTuple):
    """A job, if there is one, and the blocks that the trainer has returned or kept."""

    job: Job | None
    keys: Any  # encoded
    known: Any  # encoded fields of the job that hold keys, if the worker may lack them
    freed: list[int]
    kept: list[int]

    def flatten(self) -> tuple[Any, ...]:
        """As a plain tuple, which pickles several times faster than a class. This message is sent for every batch."""
        return (self.job and tuple(self.job), *self[1:])

    @staticmethod
    def rebuild(flat: tuple[Any, ...]) -> JobMessage:
        return JobMessage(flat[0] and Job(*flat[0]), *flat[1:])


# Worker to trainer. It and the supervisor may also send a `Notice`.


class Result(NamedTuple):
    """The answer to a job."""

    serial: int
    answer: Answer
    rng: RngState | None = None  # the worker's generators afterwards, if the job moved them
    progress: StreamProgress | None = None
    dataset_state: bytes | None = None
    cost: Cost | None = None
    landmark: Landmark | None = None

    def flatten(self, changes: tuple[Any, ...]) -> tuple[Any, ...]:
        """As a tuple, with the changes to the worker's arena.

        A clean batch goes as plain values, which pickle faster.
        """
        answer, progress = self.answer, self.progress and tuple(self.progress)
        cost = self.cost and tuple(self.cost)
        content, other = (answer.content, None) if type(answer) is Batch else (None, answer)
        return (
            self.serial,
            content,
            other,
            self.rng,
            progress,
            self.dataset_state,
            cost,
            self.landmark,
            tuple(changes),
        )

    @staticmethod
    def rebuild(flat: tuple[Any, ...]) -> tuple[Result, tuple[Any, ...]]:
        serial, content, other, rng, progress, dataset_state, cost, landmark, changes = flat
        progress = progress and StreamProgress(*progress)
        answer, cost = other or Batch(content), cost and Cost(*cost)
        return Result(serial, answer, rng, progress, dataset_state, cost, landmark), changes


class Unstartable(NamedTuple):
    error: PickledError


class Recycled(NamedTuple):
    why: str
    cause: str = RECYCLED
    advice: str = ""
