"""What the trainer, the supervisor and the workers send each other."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from .._core.jobs import Job, Outcome
from .arena import Changes

if TYPE_CHECKING:
    from .._core.faults import Failure
    from .._core.options import Options
    from .._core.pickled_error import PickledError
    from .._core.stream_history import StreamHistory
    from .._platform.generators import RngState
    from .encoding import Sealed


class SupervisorConfig(NamedTuple):
    """All that the supervisor knows of the loader."""

    trainer_pid: int
    start_method: str
    workers: int
    is_stream: bool
    options: Options


# Trainer to supervisor


class EnsureWorker(NamedTuple):
    """Start this worker, unless it is running."""

    worker: int
    is_retry: bool = False  # its last process never got going, so this is no further restart


class KnownHang(NamedTuple):
    """Samples have been found to hang at this stack, so another that stalls there gets less time."""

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
    limit: float
    stopped: bool
    stack: str


# Trainer to worker


class Resume(NamedTuple):
    """A replacement's first message: where its predecessor had got to."""

    rng: RngState


class FindPosition(NamedTuple):
    """The same for a stream, which answers before it is sent any job."""

    job: Job  # the next, for its epoch and batch size
    keys: Sealed
    rng: RngState | None
    history: StreamHistory
    cause: Failure
    deadly: int
    resuming: bool


class JobMessage(NamedTuple):
    """A job, if there is one, and news of the worker's blocks."""

    job: Job | None
    keys: Sealed | None
    known_good_keys: Sealed | None
    freed: list[int]
    kept: list[int]

    def flatten(self) -> tuple[Any, ...]:
        """One goes with every batch, and plain tuples pickle several times faster than classes."""
        return (self.job and tuple(self.job), *self[1:])

    @staticmethod
    def rebuild(flat: tuple[Any, ...]) -> JobMessage:
        return JobMessage(flat[0] and Job(*flat[0]), *flat[1:])


# Worker to trainer. It and the supervisor may also send a `Notice`.


class Result(NamedTuple):
    """Comes with the descriptors of new blocks."""

    job: int
    outcome: Outcome
    changes: Changes

    def flatten(self) -> tuple[Any, ...]:
        return (self.job, vars(self.outcome), *self.changes)

    @staticmethod
    def rebuild(flat: tuple[Any, ...]) -> Result:
        return Result(flat[0], Outcome(**flat[1]), Changes(*flat[2:]))


class Unstartable(NamedTuple):
    error: PickledError


class Recycled(NamedTuple):
    why: str
    cause: str = "memory"
    advice: str = ""
