"""What the trainer and a worker send each other. `_fetch/jobs.py` has what a new worker is sent first."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._faults.pickled_error import PickledError
from .._faults.records import RECYCLED
from .._fetch.answers import Answer, Batch, StreamProgress
from .._fetch.jobs import Job, Landmark
from .._platform.generator_states import RngState
from .._tuning.timings import Cost


class Retire(NamedTuple):
    """The worker is no longer needed, and has no job."""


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
