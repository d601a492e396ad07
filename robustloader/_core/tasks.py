"""A batch on its way, and what any means of making it must offer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Collection, Hashable, Mapping, Protocol, Sequence

from .jobs import Job, Outcome

if TYPE_CHECKING:
    from .._platform.generators import RngState
    from .blame import Evidence
    from .budget import Budget
    from .faults import Failure
    from .quarantine import Record
    from .stream_history import StreamHistory


class Task:
    index = -1  # in the order of drawing, if a bookmark is kept
    worker: int | None = None
    outcome: Outcome | None = None
    fatal: BaseException | None = None  # with an outcome, in place of its batch
    known: Mapping[int, Record] = {}  # in quarantine, and not to be loaded
    convicted: Mapping[int, Failure] = {}  # of killing workers that were on this task
    evidence: Evidence | None = None
    over_budget: bool = False  # given up, since too many of its samples kill workers
    encoded: Any = None  # its keys, as they go to a worker
    ruling: Any = None
    redrawn: Mapping[int, Failure] = {}  # the deaths after which a position got new random numbers
    side_jobs: dict[Hashable, Task] | None = None
    # After an outage of part of the storage:
    redone: Outcome | None = None
    redone_at = -1  # a serial from that moment
    cleared: Collection[Hashable] = ()  # keys that were seen to load again

    def __init__(self, job: Job, given: Any, keys: list[Any], budget: Budget) -> None:
        self.job = job
        self.given = given  # as the sampler gave them
        self.keys = keys
        self.budget = budget

    def avoid(self, positions: Collection[int]) -> None:
        self.job = self.job._replace(avoid={*self.job.avoid, *positions})

    def acquit(self, positions: Collection[int]) -> None:
        self.convicted = {at: failure for at, failure in self.convicted.items() if at not in positions}
        self.job = self.job._replace(avoid=set(self.job.avoid).difference(positions))

    def fail(self, error: BaseException) -> None:
        self.fatal = error
        self.outcome = Outcome()


class Fatal(Exception):
    """Carries an error after which the iterator can't go on."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Runner(Protocol):
    window: int  # how many tasks to keep under way

    def begin_epoch(self) -> None: ...

    def submit(self, task: Task) -> bool:
        """Take it on, with no I/O. False if every stream has ended."""

    def dispatch(self) -> None:
        """Set the submitted tasks going."""

    def await_workers(self, seconds: float) -> None: ...

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        """One of these that has its outcome. It may return None before the time is up."""

    def end_epoch(self) -> None: ...

    def settled_states(self) -> list[tuple[RngState | None, Any]]:
        """Each worker's generators and its dataset's counts of epochs, once the last epoch's tasks are done."""

    def resume(self, rngs: list[RngState | None], histories: list[StreamHistory], next_worker: int) -> None:
        """Before any task: go on from a saved state."""

    def trainers_draws(self, saved: dict[int, RngState]) -> dict[int, RngState]:
        """The live record that a stream with no workers needs for a replay, starting from a saved one."""

    def close(self) -> None: ...


def first_finished(tasks: Sequence[Task]) -> Task | None:
    for task in tasks:
        if task.outcome is not None:
            return task
    return None
