"""What a fetcher is asked for. `answers.py` has what it can answer."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence, Tuple

from .._faults.ladder import Attempt, Patience
from .._faults.records import Failure
from .checks import Change
from .rng_state import RngState
from .stream_history import BadKey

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


class Notice(NamedTuple):
    """Something for the trainer to log at once, ahead of any batch."""

    kind: str
    text: str
    failure: Failure | None = None
    quiet: bool = False
    check: str = ""  # the name of the check for wrong data whose finding this is
    waited: float = 0.0  # seconds, for the end of an outage
