"""The trainer's record of one job, from the drawing of its keys to the delivery of its batch."""

from __future__ import annotations

from typing import Any, Collection, Hashable, Mapping, Sequence

from .._faults.budget import Budget
from .._faults.quarantine import Record
from .._faults.records import Failure
from .answers import Answer, StreamProgress
from .batch_rules import Ruling
from .blame import Evidence
from .costs import Cost
from .jobs import Job, Landmark
from .rng_state import RngState


class Task:
    index = -1  # the order in which its keys were drawn, for a loader that can save its state
    worker: int | None = None
    controls: Sequence[Any] = ()  # for its job; a new list whenever they change
    encoded: Any = None  # the keys, encoded for sending to a worker
    known: Mapping[int, Record] = {}  # the positions that are in quarantine, and are not to be loaded
    # Once it is done:
    answer: Answer | None = None
    rng: RngState | None = None  # the worker's generators afterwards, if the job moved them
    dataset_state: bytes | None = None  # see `SavedWorker`
    landmark: Landmark | None = None
    progress: StreamProgress | None = None
    cost: Cost | None = None
    ruling: Ruling | None = None
    side_jobs: dict[Hashable, Task] | None = None  # the side jobs that were run to reach the ruling, by label
    # After a worker died on it:
    evidence: Evidence | None = None
    convicted: Mapping[int, Failure] = {}  # the positions whose samples kill workers
    redrawn: Mapping[int, Failure] = {}  # the positions that got new random numbers
    over_budget: bool = False  # abandoned, since more of its samples kill workers than `max_bad` allows

    def __init__(self, job: Job, given: Any, keys: list[Any], budget: Budget) -> None:
        self.job = job
        self.given = given  # the keys as the sampler gave them
        self.keys = keys
        self.budget = budget

    def avoid(self, positions: Collection[int]) -> None:
        self.job = self.job._replace(avoid={*self.job.avoid, *positions})

    def acquit(self) -> None:
        """Forget the deaths on this job."""
        self.job = self.job._replace(avoid=set(self.job.avoid).difference(self.convicted))
        self.evidence, self.convicted, self.redrawn = None, {}, {}


class Fatal(Exception):
    """Carries an error after which the iterator can't go on."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def first_finished(tasks: Sequence[Task]) -> Task | None:
    for task in tasks:
        if task.answer is not None:
            return task
    return None
