"""The record of what one worker's stream has delivered this epoch, from which its position is found again.

The worker and the trainer each keep one, in step, so that it outlives the worker. Its size is bounded.
"""

from __future__ import annotations

import bisect
import itertools
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

from .._faults.ladder import Attempt
from .._faults.records import Failure

RAISED = -1  # the fingerprint of a position at which the iterator raised, or which a replay must not check
MOST_RNGS = 256  # RNG states kept for a replay, about 10 KB each
ITEMS_TO_CHECK = 8  # a restored state is trusted only once it has reproduced this many items
_EARLY_FINGERPRINTS = 1 << 16
_RECENT_FINGERPRINTS = 1024
_CHECKPOINTS = 3


class Checkpoint(NamedTuple):
    position: int
    rng: Any
    state: bytes | None = None  # from `state_dict`; None if opening a new iterator is enough


class EpochState(NamedTuple):
    """The state of a persistent worker's dataset between two epochs."""

    state: bytes | None  # from `state_dict`
    counts: Any  # all the dataset's numeric attributes


class BadKey(NamedTuple):
    """A key that `guarded` found to be bad."""

    key: Any
    failure: Failure
    due: bool = False  # due one more try
    known: bool = False  # from an earlier epoch
    has_drawn: bool = False  # the failed load drew random numbers, so skipping the key must move the generators too
    deaths: Sequence[Attempt] = ()  # if any: the key has killed workers, but isn't bad yet


class Step(NamedTuple):
    """What one batch adds to a `StreamHistory`."""

    position: int
    fingerprints: list[tuple[int, int]]
    checkpoint: Checkpoint | None
    facts: dict[str, Any]  # the history's attributes that have changed
    bad_keys: Sequence[tuple[Hashable, BadKey]]
    rng_at: Mapping[int, Any] = {}


@dataclass
class StreamHistory:
    epoch: int = -1
    position: int = 0
    ahead: int = 0  # items read beyond `position`, which have already moved the generators
    origin: Any = None  # the RNG state before the first iterator; None after a restart
    restarts: int = 0
    is_random: bool = False  # each item is a fresh draw from the global generators
    good_draws: Sequence[Any] = ()  # RNG states from which a draw succeeded; searching for more might crash
    length: int | None = None  # the length of a finite random sampler
    collating_draws: bool = False  # collating draws random numbers, so a replay must collate too
    first_item_seconds: float = 0.0
    has_crashed: bool = False  # a draw killed the worker, and a replay would repeat that draw
    epoch_counts: Any = None  # the dataset's own epoch counters, before this epoch
    later_counts: Any = None  # the same counters, as the next epoch would find them
    start_state: EpochState | None = None  # if this is not the worker's first epoch
    end_state: EpochState | None = None
    lacks_items: bool = False  # the stream had changed by the time of a restart, so its end may come too early
    ended: bool = False
    rng_at: dict[int, Any] = field(default_factory=dict)  # RNG states by position, for the items that follow bad ones
    checkpoints: deque[Checkpoint] = field(default_factory=lambda: deque(maxlen=_CHECKPOINTS))
    bad_keys: dict[Hashable, BadKey] = field(default_factory=dict)
    _early_positions: array[int] = field(default_factory=lambda: array("q"))
    _early_fingerprints: array[int] = field(default_factory=lambda: array("q"))
    _recent: dict[int, int] = field(default_factory=dict)

    def advance(self, step: Step) -> None:
        """Taking the same step twice is harmless."""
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
        self.bad_keys.update(step.bad_keys)
        self.rng_at.update(step.rng_at)
        # A random sampler is never replayed from further back than its checkpoints.
        oldest = self.checkpoints[0].position if self.is_random and len(self.checkpoints) == _CHECKPOINTS else 0
        while self.rng_at and (len(self.rng_at) > MOST_RNGS or next(iter(self.rng_at)) < oldest):
            del self.rng_at[next(iter(self.rng_at))]
        self.position = step.position

    def forget_path(self) -> None:
        self.origin = None
        self.checkpoints.clear()
        self.rng_at.clear()
        del self._early_positions[:], self._early_fingerprints[:]
        self._recent.clear()

    def fingerprint_at(self, position: int) -> int | None:
        index = bisect.bisect_left(self._early_positions, position)
        if index < len(self._early_positions) and self._early_positions[index] == position:
            return self._early_fingerprints[index]
        return self._recent.get(position)

    def first_fingerprints(self) -> set[int]:
        """The fingerprints of the first good items."""
        return set(itertools.islice((each for each in self._early_fingerprints if each != RAISED), 64))

    def outer_fingerprints(self) -> list[tuple[int, int]]:
        """The first and the latest fingerprints, which are enough for a saved state."""
        positions, fingerprints = self._early_positions, self._early_fingerprints
        kept = dict(zip(positions[:64], fingerprints[:64]))
        kept.update(zip(positions[-_RECENT_FINGERPRINTS:], fingerprints[-_RECENT_FINGERPRINTS:]))
        return sorted({**kept, **self._recent}.items())

    def checkpoint_for(self, position: int) -> Checkpoint | None:
        """The latest checkpoint that leaves enough items before `position` to verify it."""
        return next((each for each in reversed(self.checkpoints) if each.position <= position - ITEMS_TO_CHECK), None)
