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

from .faults import Failure

RAISED = -1  # the fingerprint of a position at which the iterator raised, or that a replay is not to check
MOST_RNGS = 256  # kept for a replay, of 10 KB each
ITEMS_TO_CHECK = 8  # a restored state is believed only once it has given this many items again
_EARLY_PRINTS = 1 << 16
_RECENT_PRINTS = 1024
_CHECKPOINTS = 3


class Checkpoint(NamedTuple):
    position: int
    rng: Any
    state: bytes | None = None  # from `state_dict`; None if a new iterator is all that it takes


class EpochState(NamedTuple):
    """A persistent worker's dataset, between two epochs."""

    state: bytes | None  # from `state_dict`
    counts: Any  # all its numeric attributes


class BadKey(NamedTuple):
    """A key that `guarded` found to be bad."""

    key: Any
    failure: Failure
    due: bool = False  # for one more try
    known: bool = False  # from an earlier epoch
    has_drawn: bool = False  # so passing it over moves the generators, as its failure did
    redraw: int = 0  # not bad yet: it has killed workers, and this new draw is due


class Step(NamedTuple):
    """What one batch adds to the trail."""

    position: int
    prints: list[tuple[int, int]]
    checkpoint: Checkpoint | None
    facts: dict[str, Any]  # attributes of the trail that have changed
    bad_keys: Sequence[tuple[Hashable, BadKey]]
    rng_at: Mapping[int, Any] = {}


@dataclass
class StreamHistory:
    epoch: int = -1
    position: int = 0
    ahead: int = 0  # positions beyond it that had been read, and so had moved the generators
    origin: Any = None  # the generators before the first iterator; None once a restart has left that path
    restarts: int = 0
    is_random: bool = False  # each item is a fresh draw from the global generators
    good_draws: Sequence[Any] = ()  # states of those from which a draw succeeded; a search for more might crash
    length: int | None = None  # of a random sampler that ends
    collating_draws: bool = False  # so a replay must collate too
    first_item_seconds: float = 0.0
    has_crashed: bool = False  # on a draw, which a replay would make again
    epoch_counts: Any = None  # the dataset's own counts of epochs, before this one
    later_counts: Any = None  # and as the next would find them
    start_state: EpochState | None = None  # if this is not the worker's first epoch
    end_state: EpochState | None = None
    lacks_items: bool = False  # it had changed for good at a restart, so an end would be a false one
    ended: bool = False
    rng_at: dict[int, Any] = field(default_factory=dict)  # the generators before the positions that follow bad items
    checkpoints: deque[Checkpoint] = field(default_factory=lambda: deque(maxlen=_CHECKPOINTS))
    bad_keys: dict[Hashable, BadKey] = field(default_factory=dict)
    _early_positions: array[int] = field(default_factory=lambda: array("q"))
    _early_prints: array[int] = field(default_factory=lambda: array("q"))
    _recent: dict[int, int] = field(default_factory=dict)

    def advance(self, step: Step) -> None:
        """Taking the same step twice is harmless."""
        if step.facts.get("restarts", self.restarts) != self.restarts:
            self.forget_path()
        vars(self).update(step.facts)
        for position, fingerprint in step.prints:
            if position < self.position:
                continue
            if len(self._early_positions) < _EARLY_PRINTS:
                self._early_prints.append(fingerprint)
                self._early_positions.append(position)
            else:
                self._recent[position] = fingerprint
        if len(self._recent) > 2 * _RECENT_PRINTS:
            self._recent = dict(list(self._recent.items())[-_RECENT_PRINTS:])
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
        del self._early_positions[:], self._early_prints[:]
        self._recent.clear()

    def print_at(self, position: int) -> int | None:
        index = bisect.bisect_left(self._early_positions, position)
        if index < len(self._early_positions) and self._early_positions[index] == position:
            return self._early_prints[index]
        return self._recent.get(position)

    def first_prints(self) -> set[int]:
        """Those of the first good items."""
        return set(itertools.islice((each for each in self._early_prints if each != RAISED), 64))

    def outer_prints(self) -> list[tuple[int, int]]:
        """The first and the latest, which are enough for a saved state."""
        positions, prints = self._early_positions, self._early_prints
        kept = dict(zip(positions[:64], prints[:64]))
        kept.update(zip(positions[-_RECENT_PRINTS:], prints[-_RECENT_PRINTS:]))
        return sorted({**kept, **self._recent}.items())

    def checkpoint_for(self, position: int) -> Checkpoint | None:
        """The latest that leaves enough items to check it against."""
        return next((each for each in reversed(self.checkpoints) if each.position <= position - ITEMS_TO_CHECK), None)
