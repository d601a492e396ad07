"""The trainer's record of one job, from the drawing of its keys to the delivery of its batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Collection, Hashable, Mapping, Sequence

from .._faults.batch_rules import Ruling
from .._faults.blame import Evidence
from .._faults.budget import Budget
from .._faults.quarantine import Record
from .._faults.records import Failure
from .._platform.generator_states import RngState
from .._tuning.timings import Cost
from .answers import Answer, StreamProgress
from .jobs import Job, Landmark
from .stream_history import Step, StreamHistory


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


@dataclass
class SavedWorker:
    """What a saved state keeps of one worker."""

    rng: RngState | None = None
    history: StreamHistory = field(default_factory=StreamHistory)  # of an earlier epoch, until this one has a batch
    dataset_state: bytes | None = None  # a map-style dataset's pickled `state_dict`, once loading has changed it
    landmark: Landmark | None = None

    def advance(self, task: Task) -> None:
        """Move past a finished task. Safe to repeat."""
        self.rng = task.rng or self.rng
        self.dataset_state = task.dataset_state or self.dataset_state
        if task.landmark is not None:
            first = (self.landmark or task.landmark).first
            self.landmark = task.landmark._replace(keys=[task.keys[at] for at in task.landmark.keys], first=first)
        if task.progress is not None:
            step = Step(*task.progress.step)
            if step.facts.get("epoch", self.history.epoch) != self.history.epoch:
                self.history = StreamHistory()
            self.history.advance(step)
