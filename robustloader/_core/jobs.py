"""What a fetcher is asked for. `answers.py` has what it can answer."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, Collection, Mapping, NamedTuple, Sequence, Tuple

from .._faults.records import Failure
from .checks import Change
from .stream_history import BadKey

# For `seeding="sample"`: the epoch's seed, the position of the batch's first sample, and the step to the next one's.
Seeds = Tuple[int, int, int]


class Purpose(IntEnum):
    """What a job's keys are loaded for."""

    BATCH = 0
    SPARES = 1  # a batch to stand in for one that has no good sample
    TRIAL = 2  # no batch: only find out which keys load, and their shapes
    AWAIT = 3  # no batch: the answer is an outage unless one of the keys loads
    PAUSE = 4  # no keys: only let time pass, in a way that `timeout` can interrupt


class Job(NamedTuple):
    """How to make one batch. The keys are sent separately. In a clean run, only the first few fields are set."""

    serial: int
    epoch: int = 0  # counted by this iterator
    shared_seed: int | None = None
    has_loaded: bool = False  # the loader has had a good sample
    seeds: Seeds | None = None
    is_first_batch: bool = False  # give up early if its first keys all fail
    purpose: int = 0  # a `Purpose`; a plain int pickles faster
    side_seed: int | None = None  # for a side job: draw from this seed, then restore the generators
    changes: Mapping[str, Change] | None = None  # to the trainer's dataset, in a persistent worker's later epochs
    # From the quarantine:
    avoid: Collection[int] = ()  # positions that are not to be loaded
    once: Collection[int] = ()  # already quarantined: try once, and skip the check for an outage
    bad_keys: Sequence[BadKey] = ()  # the quarantine of `guarded`, in a stream's first job of each epoch
    # For a process that has loaded nothing yet:
    known_good_keys: Sequence[Any] = ()  # keys that have loaded
    good_batch: Sequence[Any] = ()  # keys that have passed every step together
    # After a failure:
    check_first: bool = False  # load a known good key before anything else
    after_outage: bool = False  # if that key fails, answer that the outage continues
    wait: float = 0  # seconds for which to wait out an outage in this process
    pause: float = 0  # seconds, for `Purpose.PAUSE`
    sift: bool = False  # first take each sample through every step alone
    usual_form: dict[str, str] | None = None  # the dataset's usual sample shapes, to tell which samples are odd
    round_trip: bool = False  # first check that each sample can be unpickled
    redraws: Mapping[int, tuple[int, str]] | None = None  # position -> (number of the new draw, reason for the death)


class Notice(NamedTuple):
    """Something for the trainer to log at once, ahead of any batch."""

    kind: str
    text: str
    failure: Failure | None = None
    quiet: bool = False
    check: str = ""  # the name of the check for wrong data whose finding this is
