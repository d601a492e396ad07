"""What a fetcher is asked for. `answers.py` has what it can answer."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence, Tuple

from .._faults.ladder import Attempt, Patience
from .._faults.records import Failure
from .._platform.generator_states import RngState
from .stream_history import BadKey, Setback, StreamHistory

# For `seeding="sample"`: the epoch's seed, the position of the batch's first sample, and the step to the next one's.
# Last, whether a sample's key counts as well as its position.
Seeds = Tuple[int, int, int, bool]


class Landmark(NamedTuple):
    """One of a worker's latest samples, by which its successor can tell whether it has the same dataset."""

    keys: Sequence[Any]  # to load in one call; the sample is the last. A worker gives their positions in its batch.
    rng: RngState  # before that call
    fingerprint: int
    first: int  # the fingerprint of the worker's first sample


class Job(NamedTuple):
    """How to make one batch. The keys are sent separately. In a clean run, only the first few fields are set."""

    serial: int
    epoch: int = 0  # counted by this iterator
    shared_seed: int | None = None
    has_loaded: bool = False  # the loader has had a good sample
    seeds: Seeds | None = None
    patience: Patience | None = None
    changes: Mapping[str, Change] | None = None  # to the trainer's dataset, in a persistent worker's later epochs
    start: Any = None  # see `Source.epoch_start`
    shares_keys: bool = False  # another worker or rank gives `guarded` the same keys
    is_early: bool = False  # sent before its epoch began, under `overlap_epochs`

    # From the quarantine:
    avoid: Collection[int] = ()  # positions that are not to be loaded
    once: Collection[int] = ()  # already quarantined, and due one try
    bad_keys: Sequence[BadKey] = ()  # the quarantine of `guarded`, in a stream's first job of each epoch

    # Only when the process lacks them:
    controls: Sequence[Any] = ()  # keys from delivered batches
    good_batch: Sequence[Any] = ()  # keys that have passed every step together, perhaps in an earlier epoch
    landmark: Landmark | None = None
    met: int = -1  # the latest epoch for which an earlier process has met the other workers, as Mosaic's do

    # After a failure:
    attempts: Mapping[Any, Sequence[Attempt]] | None = None  # that ended in deaths, by position
    is_split: bool = False  # take each sample through the batch-wide steps alone first
    wait: float = 0  # seconds for which to wait out an outage in this process
    side_seed: int | None = None  # for a job out of turn: draw from this seed, then restore the generators
    storage_is_up: bool = False  # a later batch has loaded, which answers for the controls
    copies_first: bool = False  # keep copies of the samples, in case the `collate_fn` edits them and fails
    round_trip: bool = False  # first check that each sample can be unpickled


# Trainer to worker


class Resume(NamedTuple):
    """A replacement worker's first message: its predecessor's RNG state and dataset's state, where there are any."""

    rng: RngState | None
    dataset_state: bytes | None


class FindPosition(NamedTuple):
    """Like `Resume`, for a stream. The worker finds its position and answers before it is sent any job."""

    job: Job  # the next job, which gives the epoch and batch size
    keys: Any  # encoded
    rng: RngState | None
    history: StreamHistory
    cause: Failure
    deadly: tuple[Failure, ...]  # of the items of the next batch that have each killed two workers
    resuming: bool
    setback: Setback | None
    may_have_begun: bool = False  # the job's epoch, in a process whose heartbeat is gone


class Change(NamedTuple):
    """An attribute of the dataset that has changed in the trainer. The values are as a message shows them."""

    old: str
    old_checksum: int
    new: str
