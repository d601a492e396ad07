"""What the engine and the workers know of a dataset. `keyed/` and `stream/` each implement all of it.

| Part             | Lives in                                     | Job                                              |
|------------------|----------------------------------------------|--------------------------------------------------|
| `Source`         | Any process                                  | Makes the other three, and measures the epoch    |
| `Fetcher`        | Each worker, or the trainer if there is none | Turns a job into an answer                       |
| `Judge`          | The trainer, one for each epoch              | Turns an answer into what `next()` does          |
| `WorkerPosition` | The trainer, one for each worker             | Takes a new process to where the last one ended  |
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from enum import Enum, auto
from typing import Any, Callable, NamedTuple, Sequence

from .._faults.blame import Blame, Evidence, Verdict
from .._faults.budget import Budget
from .._faults.records import Death, Failure, Notice
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform.generator_states import RngState
from .answers import Answer, StreamProgress
from .assembly import Packaging
from .heartbeat import Heartbeat
from .jobs import FindPosition, Job, Landmark, Resume
from .judge import Judge
from .sampling import EpochSize
from .spec import LoaderSpec
from .stream_history import BadKey, Setback
from .tasks import SavedWorker, Task


class Fetcher(ABC):
    could_skip_replay = False  # it has replayed a stream after a recycling, and has a way that is not exact too

    @abstractmethod
    def fetch(self, job: Job, keys: Any, start: RngState) -> Answer:
        """`keys` is what the sampler gave, and `start` the generators' present state."""

    @abstractmethod
    def find_position(self, request: FindPosition, keys: Any, rng: RngState) -> Answer:
        """In a new process, before any job. `Ready`, unless something went wrong."""

    def take_progress(self) -> StreamProgress | None:
        """How far the last job moved the dataset, if it has a position."""
        return None

    def take_state(self) -> bytes | None:
        """The dataset's state after the last job, if it has one that its progress doesn't cover."""
        return None

    def take_landmark(self) -> Landmark | None:
        """A sample of the last job, for a successor to compare its dataset by."""
        return None

    def inherit_state(self, state: bytes | None) -> None:  # noqa: B027
        """In a new process, before any job: what `take_state` last gave."""

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:  # noqa: B027
        """With no workers: keep in `states`, by position, where the trainer left the generators that both use."""

    def close(self) -> None:  # noqa: B027
        """No more jobs will come. The dataset may outlive this fetcher."""


class Restoration(Enum):
    DONE = auto()
    ASKED = auto()  # the process will answer
    LATER = auto()  # there is no job yet to find the position for


class Circumstances(NamedTuple):
    """A death, with what the trainer knows of its circumstances."""

    death: Death
    task: Task | None  # that the worker was on
    key: Any  # of the sample that it was on, or NO_KEY
    had_work: bool
    is_forked: bool

    @property
    def evidence(self) -> Evidence | None:
        return None if self.task is None else self.task.evidence


class WorkerPosition(ABC):
    """One worker's place in the dataset, as of its last answer."""

    strands_others = False  # the other workers wait for a process that has ended, so all must be replaced

    def __init__(self, spec: LoaderSpec, worker: int, loader_state: LoaderState, reporter: Reporter) -> None:
        self._spec = spec
        self._worker = worker
        self._loader_state = loader_state
        self._reporter = reporter
        self.saved = SavedWorker()

    def begin_epoch(self) -> None:  # noqa: B027
        """With persistent workers, this comes once for each epoch."""

    def advance(self, task: Task) -> None:
        """Move past a finished task. Safe to repeat."""
        self.saved.advance(task)

    def load(self, saved: SavedWorker) -> None:
        self.saved = saved

    def interrupt(self, cause: Failure) -> None:  # noqa: B027
        """The process has ended, and has taken with it whatever it had not sent."""

    def set_back(self, setback: Setback) -> None:  # noqa: B027
        """The process is ending, so that a new one can try a stream's failed item again."""

    @property
    def may_give_up_turns(self) -> bool:
        """Whether the others go on without a new process that is slow to produce."""
        return False

    def note_job(self, job: Job) -> None:  # noqa: B027
        """The worker has been given this job."""

    def takes(self, notice: Notice) -> bool:
        """Whether the worker's notice was for this position, and not for the log."""
        return False

    def note_all_ended(self) -> BaseException | None:
        """No worker has a process. Returns an error if new ones can't go on."""
        return None

    def restore(self, send: Callable[[object], None], next_job: tuple[Job, Any] | None) -> Restoration:
        """Take a new process to this position. `next_job` has the job's encoded keys too."""
        if self.saved.rng is not None or self.saved.dataset_state is not None:
            send(Resume(self.saved.rng, self.saved.dataset_state))
        return Restoration.DONE

    def known(self) -> dict[str, Any]:
        """Fields for the first job that a process gets, which may hold the user's keys."""
        return {}

    def bad_keys(self) -> Sequence[BadKey]:
        """For the first job of an epoch that a process gets."""
        return ()

    @abstractmethod
    def key_at(self, task: Task, position: int) -> Any:
        """The key of the sample at that position of the task, or NO_KEY."""

    @abstractmethod
    def weigh(self, circumstances: Circumstances, blame: Blame) -> Verdict:
        """Whose fault a death is."""

    @abstractmethod
    def act_on(self, verdict: Verdict, circumstances: Circumstances, pending: deque[Task]) -> str:
        """For a verdict after which the worker goes on. Returns what was done, for the log. May raise Fatal."""

    def note_answer(self, task: Task, is_forked: bool) -> None:  # noqa: B027
        """An answer has come, which may be long before the judge sees it."""


class Source(ABC):
    may_wait_for_data: bool  # so `sample_timeout="auto"` never takes a wait for a hang
    workers_hold_data: bool  # a worker may have the only copy of its items, so it isn't recycled unless asked
    has_keys: bool  # the sampler's keys mean something. torch gives a stream one that yields None for ever.

    def __init__(self, spec: LoaderSpec) -> None:
        self.spec = spec

    @abstractmethod
    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> Fetcher: ...

    @abstractmethod
    def make_judge(self, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any) -> Judge: ...

    @abstractmethod
    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> WorkerPosition: ...

    @abstractmethod
    def make_blame(self, loader_state: LoaderState, forked: bool) -> Blame: ...

    def epoch_start(self, last: Any, last_had_batches: bool) -> Any:
        """Plain values that each job of the epoch carries, and a saved state keeps. `last` is the same workers'."""
        return None

    @abstractmethod
    def epoch_size(self, sampler: Any) -> EpochSize:
        """`sampler` gives what one job gets, so it is the batch sampler if there is one."""

    @abstractmethod
    def batches_in_epoch(self, sampler: Any) -> int | None: ...
