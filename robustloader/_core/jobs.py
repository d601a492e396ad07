"""What a fetcher is built from, what it is asked for, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Callable, Collection, Mapping, NamedTuple, Sequence

from .._platform import torch_internals

if TYPE_CHECKING:
    from .._platform.generators import RngState
    from .faults import Failure
    from .options import Options
    from .pickled_error import PickledError
    from .stream_history import BadKey


@dataclass
class LoaderSpec:
    """The loader as it was at `iter()`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    validate: Callable[[Any], Any] | None
    options: Options
    is_stream: bool
    batched: bool
    drop_last: bool
    workers: int
    base_seed: int
    shared_seed: int | None
    resumable: bool = False  # a bookmark is kept
    raise_on: tuple[type[BaseException], ...] = ()
    worker: int = 0

    def set_up_worker(self, worker: int) -> None:
        self.worker = worker
        torch_internals.become_worker(self.dataset, worker, self.workers, self.base_seed, self.shared_seed)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


class Purpose(IntEnum):
    """What a job's keys are loaded for."""

    BATCH = 0
    SPARES = 1  # a batch to stand in for one that has no good sample
    TRIAL = 2  # no batch: only to learn which of them load, and their forms
    AWAIT = 3  # no batch: an outage, unless one of them loads


class Job(NamedTuple):
    """How to make one batch. Its keys travel beside it."""

    serial: int
    epoch: int = 0  # of this iterator
    shared_seed: int | None = None
    avoid: Collection[int] = ()  # positions that are not to be loaded
    once: Collection[int] = ()  # known to be bad: one try, and no inquiry
    known_good_keys: Sequence[Any] = ()  # keys that have loaded, if the fetcher may know of none
    check_first: bool = False  # load a witness before anything else
    after_outage: bool = False  # and wait if it raises
    sift: bool = False  # first take each sample through every step alone
    round_trip: bool = False  # first check that each sample can be unpickled
    unproven: bool = False  # nothing came before: give up if the first keys all fail
    aside: int | None = None  # out of turn: draw from this seed, and leave the generators as they were
    proven: bool = False  # the loader has had a good sample
    bad_keys: Sequence[BadKey] = ()  # the quarantine of `guarded`, in a stream's first jobs
    purpose: int = 0  # a `Purpose`; a plain int pickles faster
    good_batch: Sequence[Any] = ()  # keys that have passed every step together, sent with `witnesses`
    redraws: Mapping[int, tuple[int, str]] | None = None  # by position: which new draw to use, and after what death
    usual_form: dict[str, str] | None = None  # of the dataset's samples, by which to judge shapes that differ
    wait: float = 0  # seconds for which to wait out an outage in this process


class Notice(NamedTuple):
    """Something to log at once, ahead of any batch."""

    kind: str
    text: str
    failure: Failure | None = None
    quiet: bool = False


class Incident(NamedTuple):
    """What became of a key in `guarded`."""

    key: Any
    kind: str  # "bad", "known", "cured", "redrawn" or "healed"
    failure: Failure
    replaced: bool = False


class Outcome:
    """Only what differs from these defaults is set, and so sent."""

    batch: Any = None
    loaded: bool = True  # if not, no sample was good and there is no batch
    failures: Mapping[int, Failure] = {}  # by position
    cured: Sequence[tuple[int, Failure]] = ()  # by a retry; the position is -1 for a step of the whole batch
    redrawn: Sequence[tuple[int, Failure]] = ()  # likewise, cured by new random draws
    substitutes: Mapping[int, int] = {}  # for each position, the one that stands in
    spare_keys: Sequence[Any] = ()  # of the samples in a batch of spares, if they aren't those asked for
    forms: Mapping[int, dict[str, str]] = {}  # each sample's outline, after a trial or if their shapes differ
    unchecked: bool = False  # there was no witness to show that the storage was up
    error: PickledError | None = None  # to raise in place of the batch
    error_at: int | None = None
    garbled: bool = False  # the error came from unpickling the batch
    outage: Failure | None = None  # good samples fail too, so the job is still to do
    rng: RngState | None = None  # the generators afterwards, if the job moved them
    # For streams:
    ended: bool = False  # it has no more
    size: int = 0  # the positions that the batch took up
    step: tuple[Any, ...] | None = None  # a `Step` of the trail
    stand_ins: Sequence[int] = ()  # positions filled from outside the batch
    incidents: Sequence[Incident] = ()
    known_good_keys: Sequence[tuple[str, Any]] = ()  # keys that `guarded` has loaded, each with the name of its `load`
    restarts: Sequence[Failure] = ()  # the causes of those that lost state
    failed_draws: Sequence[tuple[int, Failure]] = ()  # a random sampler's, by position in the stream
    broken: PickledError | None = None  # to raise, ending the epoch
    never_yielded: Failure | None = None  # it has never yielded
    exhausted: bool = False  # `guarded` met too many bad keys in a row
    not_ready: Failure | None = None  # a replacement can't produce yet
    awake: bool = False  # a replacement is ready for jobs

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields
