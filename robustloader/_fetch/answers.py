"""The answers that a job can get. Each kind is a type of its own.

A fetcher gives one answer for each job. A few are made by the trainer instead, and say so.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, Sequence, Union

from .._faults.pickled_error import PickledError
from .._faults.records import Failure
from .stream_history import Setback


@dataclass
class Faults:
    """What went wrong with one batch's samples, by position. A batch-wide step has the position `WHOLE_BATCH`."""

    bad: dict[int, Failure] = field(default_factory=dict)
    cured: list[tuple[int, Failure]] = field(default_factory=list)  # failed, then loaded on a retry
    redrawn: list[tuple[int, Failure]] = field(default_factory=list)  # failed, then loaded on a new random draw
    inexact: str = ""  # why this batch or later ones may differ from a clean run's, though no sample is bad


@dataclass
class Batch:
    """A batch with no fault. Its subclasses are the other answers that have something to deliver."""

    content: Any


@dataclass
class FlawedBatch(Batch):
    """A batch in which a sample was bad, or failed before it loaded."""

    faults: Faults
    substitutes: Mapping[int, int] = field(default_factory=dict)  # bad position -> position of its substitute


@dataclass
class NoGoodSample:
    faults: Faults


@dataclass
class Undecided:
    """No sample loaded, and the worker had no control with which to rule out an outage."""

    faults: Faults


@dataclass
class BatchError:
    """An error to raise in place of this batch. The epoch can go on after it."""

    error: PickledError
    position: int | None = None  # of the sample that raised it


class Unreadable(BatchError):
    """The trainer could not unpickle the batch."""


@dataclass
class Outage:
    """The controls fail too, so the job is not done. The worker exits, in case the process itself is at fault."""

    failure: Failure


@dataclass
class OutageTimedOut:
    """The fetcher waited out an outage itself, until `recovery_timeout` had passed."""

    failure: Failure


@dataclass
class FatalError:
    """An error after which the epoch can't go on."""

    error: PickledError


@dataclass
class WorkerFailed:
    """The trainer has given up on the worker that had this job."""

    error: BaseException


class EndOfStream:
    """This worker's stream has no more items."""


class NoBatchYet:
    """This worker's stream has no batch for this turn, and may have one for the next."""


@dataclass
class NeverYielded:
    """The stream fails before its first item."""

    failure: Failure


@dataclass
class TooManyBadKeys:
    """`guarded` met so many bad keys in a row that it stopped."""

    keys: Sequence[KeyReport]
    has_loaded: bool  # some key has, in any worker


class Ready:
    """A new worker has found its position, and can take jobs."""


@dataclass
class SetBack:
    """A stream's item has failed. The worker exits, and a new one seeks to that item to try it again."""

    setback: Setback


@dataclass
class NotReady:
    """The new worker of a stream that never ends can't produce yet, and is asked again later."""

    failure: Failure


Answer = Union[
    Batch,
    NoGoodSample,
    BatchError,
    Undecided,
    Outage,
    OutageTimedOut,
    FatalError,
    WorkerFailed,
    EndOfStream,
    NoBatchYet,
    NeverYielded,
    TooManyBadKeys,
    Ready,
    SetBack,
    NotReady,
]


class KeyReport(NamedTuple):
    """What happened to one key in `guarded`."""

    key: Any
    kind: str  # "bad", "known", "cured", "redrawn", "healed", or "inexact" beside "cured"
    failure: Failure
    replaced: bool = False


class StreamProgress(NamedTuple):
    """How far one job advanced a stream. Sent along with the job's answer, whatever its kind."""

    step: tuple[Any, ...]  # the fields of a `Step` for the stream's history
    size: int  # how many positions the job took up
    stand_ins: Sequence[int] = ()  # positions in the batch that were filled from outside it
    key_reports: Sequence[KeyReport] = ()
    controls: Sequence[tuple[str, Any]] = ()  # keys that `guarded` has loaded, each with its `load`'s name
    inexact: Sequence[tuple[Failure, str]] = ()  # the cause of each recovery that was not exact, and what it did
    failed_draws: Sequence[tuple[int, Failure]] = ()  # a random sampler's failed draws, by stream position
    keys_met: int = 0  # by `guarded`
    replay_seconds: float = 0.0  # that a recovery would take by now, if it has no quicker way than a replay


def faults_of(answer: Answer) -> Faults:
    return answer.faults if isinstance(answer, (FlawedBatch, NoGoodSample, Undecided)) else Faults()


def as_flawed(batch: Batch) -> FlawedBatch:
    """The batch as a `FlawedBatch`, so that a fault can be recorded on it."""
    return batch if isinstance(batch, FlawedBatch) else FlawedBatch(batch.content, Faults())


def shows_that_samples_load(answer: Answer) -> bool:
    """Whether the worker got through the job with something other than bad samples."""
    return not isinstance(answer, (NoGoodSample, Undecided, NoBatchYet, TooManyBadKeys))
