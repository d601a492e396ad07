"""The record of what one worker's stream has delivered this epoch, from which its position is found again.

The worker and the trainer each keep one, in step, so that it outlives the worker. Its size is bounded.
"""

from __future__ import annotations

import bisect
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

from .._faults.ladder import Attempt
from .._faults.ladder import Step as Rung
from .._faults.records import Failure

RAISED = -1  # the fingerprint of a position at which the iterator raised, or which a replay must not check
MOST_RNGS = 256  # RNG states kept for a replay, about 10 KB each
ITEMS_TO_CHECK = 8  # a restored state is trusted only once it has reproduced this many items

_EARLY_FINGERPRINTS = 1 << 16
_RECENT_FINGERPRINTS = 1024
_CHECKPOINTS = 3
_MOST_KEYS = 1 << 22  # of `guarded`, at 8 bytes each


class Checkpoint(NamedTuple):
    position: int
    rng: Any
    state: bytes | None = None  # from `state_dict`; None for a stream that never ends, and has none


class EpochState(NamedTuple):
    """The state of a persistent worker's dataset between two epochs."""

    state: bytes | None  # from `state_dict`
    counts: Any  # the dataset's numeric attributes that have changed in the worker


class BadKey(NamedTuple):
    """A key that `guarded` found to be bad."""

    key: Any
    failure: Failure
    due: bool = False  # due one more try
    known: bool = False  # from an earlier epoch
    has_drawn: bool = False  # the failed load drew random numbers, so skipping the key must move the generators too
    deaths: Sequence[Attempt] = ()  # if any: the key has killed workers, but isn't bad yet
    load: str = ""  # the name of the function that failed, if known: another may have a good record under this key


class Setback(NamedTuple):
    """An item that has failed, and is to be tried again after a seek, perhaps in a new worker."""

    failure: Failure
    position: int
    undelivered: Sequence[int]  # the fingerprints of the items before it that no batch has had yet
    attempts: tuple[Attempt, ...] = ()
    step: Rung = Rung.LOAD  # the next try
    redraws: Mapping[int, int] = {}  # as in `StreamHistory`, with those of the undelivered items
    wasted: float = 0.0  # likewise

    @property
    def is_redrawn(self) -> bool:
        return self.step is Rung.REDRAW or any(each.step is Rung.REDRAW for each in self.attempts)


class Step(NamedTuple):
    """What one batch adds to a `StreamHistory`."""

    position: int
    fingerprints: list[tuple[int, int]]
    checkpoint: Checkpoint | None
    facts: dict[str, Any]  # the history's attributes that have changed
    bad_keys: Sequence[tuple[Hashable, BadKey]] = ()
    rng_at: Mapping[int, Any] = {}
    seconds: float = 0.0
    taken: Sequence[int] = ()


@dataclass
class StreamHistory:
    epoch: int = -1
    position: int = 0
    ahead: int = 0  # items read beyond `position`, which have already moved the generators
    seconds: float = 0.0  # that it took to get there, and so about what a replay would take
    first_item_seconds: float = 0.0
    origin: Any = None  # the RNG state before the first iterator
    restarts: int = 0  # recoveries that were not exact, after which no replay leads here
    ended: bool = False
    never_ends: bool = False
    is_random: bool = False  # it has been seen that the RNG state alone decides each item
    seeds_itself: bool = False  # except for an iterator's first, before which it seeds the generators
    counter: str = ""  # a local variable that counts its items
    length: int | None = None  # only in states of version 2, for a random sampler that ends
    old_fingerprints: int = 0  # likewise: those before this position were made by running the items' own code
    collating_draws: bool = False  # collating draws random numbers, so a replay must collate too
    redraws: Mapping[int, int] = field(default_factory=dict)  # the positions that have new random numbers
    wasted: float = 0.0  # seconds of seeking in order to try failed items again
    start_state: EpochState | None = None  # if this is not the worker's first epoch
    end_state: EpochState | None = None  # until it has ended, the numbers as of its first batch
    rng_at: dict[int, Any] = field(default_factory=dict)  # RNG states by position, for the items that follow bad ones
    checkpoints: deque[Checkpoint] = field(default_factory=lambda: deque(maxlen=_CHECKPOINTS))

    # `guarded`, whose keys are known by their digests:
    bad_keys: dict[Hashable, BadKey] = field(default_factory=dict)
    taken: array[int] | None = field(default_factory=lambda: array("q"))  # finished; None once they are too many
    open_keys: Mapping[int, int] = field(default_factory=dict)  # the place in each unfinished one

    _early_positions: array[int] = field(default_factory=lambda: array("q"))
    _early_fingerprints: array[int] = field(default_factory=lambda: array("q"))
    _recent: dict[int, int] = field(default_factory=dict)

    def advance(self, step: Step) -> None:
        """Taking the same step twice is harmless."""
        if step.facts:
            if step.facts.get("restarts", self.restarts) != self.restarts:
                self.forget_path()
            vars(self).update(step.facts)
        for position, fingerprint in step.fingerprints:
            if position < self.position:
                continue
            if len(self._early_positions) < _EARLY_FINGERPRINTS:
                self._early_fingerprints.append(fingerprint)
                self._early_positions.append(position)
            else:
                self._recent[position] = fingerprint
        if len(self._recent) > 2 * _RECENT_FINGERPRINTS:
            self._recent = dict(list(self._recent.items())[-_RECENT_FINGERPRINTS:])
        if step.checkpoint is not None and step.position > self.position:
            self.checkpoints.append(step.checkpoint)
        if step.taken and step.position > self.position and self.taken is not None:
            self.taken.extend(step.taken)
            self.taken = self.taken if len(self.taken) <= _MOST_KEYS else None
        if step.bad_keys or step.rng_at:
            self.bad_keys.update(step.bad_keys)
            self.rng_at.update(step.rng_at)
            while len(self.rng_at) > MOST_RNGS:
                del self.rng_at[next(iter(self.rng_at))]
        self.position, self.seconds = step.position, step.seconds

    def forget_path(self) -> None:
        self.checkpoints.clear()
        self.rng_at.clear()
        del self._early_positions[:], self._early_fingerprints[:]
        self._recent.clear()

    def fingerprint_at(self, position: int) -> int | None:
        index = bisect.bisect_left(self._early_positions, position)
        if index < len(self._early_positions) and self._early_positions[index] == position:
            return self._early_fingerprints[index]
        return self._recent.get(position)

    def outer_fingerprints(self) -> list[tuple[int, int]]:
        """The first and the latest fingerprints, which are enough for a saved state."""
        positions, fingerprints = self._early_positions, self._early_fingerprints
        kept = dict(zip(positions[:64], fingerprints[:64]))
        kept.update(zip(positions[-_RECENT_FINGERPRINTS:], fingerprints[-_RECENT_FINGERPRINTS:]))
        return sorted({**kept, **self._recent}.items())

    def unique_fingerprints(self) -> dict[int, int]:
        """The position of each item that is like no other. Empty if the stream often has an item twice anyway."""
        known = {**dict(zip(self._early_positions, self._early_fingerprints)), **self._recent}
        times = Counter(digest for digest in known.values() if digest != RAISED)
        if len(times) < 0.99 * sum(times.values()):
            return {}
        return {digest: position for position, digest in known.items() if times[digest] == 1}

    def checkpoint_for(self, position: int) -> Checkpoint | None:
        """The latest checkpoint that leaves enough items before `position` to verify it."""
        return next((each for each in reversed(self.checkpoints) if each.position <= position - ITEMS_TO_CHECK), None)

    @property
    def latest_state(self) -> Checkpoint | None:
        return self.checkpoints[-1] if self.checkpoints and self.checkpoints[-1].state is not None else None

    @property
    def has_taken_keys(self) -> bool:
        return self.taken is not None and bool(self.taken or self.open_keys)
