"""How many bad samples an epoch may have."""

from __future__ import annotations

import functools
import math
from collections import Counter, OrderedDict
from typing import Any, Callable, Hashable

from .records import Failure

_LEAST_FOR_A_SHARE = 10
_EXPECTED_IN_WINDOW = 100  # with no epoch length, count within a sliding window in which `max_bad` allows this many
_MARGIN = 5  # standard deviations, so that chance alone doesn't end a run of many days
_KINDS_KEPT = 100
_DRAWS_PER_SHARE = 10  # a sampler may draw a few bad samples again and again
_LEAST_LOST_DRAWS = 100


class Budget:
    """Counts one epoch's distinct bad samples against `max_bad`."""

    def __init__(self, max_bad: float | None, measure_epoch: Callable[[], int | None]) -> None:
        self._max_bad = max_bad
        self._measure_epoch = measure_epoch
        self._met_at: OrderedDict[Hashable, int] = OrderedDict()
        self._kinds: dict[Hashable, str] = {}
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, Failure] = {}
        self.seen = 0
        self.lost_draws = 0  # draws of bad samples, which were substituted or skipped
        self.redraws = 0  # samples that loaded only with new random numbers, which count as lost draws too

    def charge(self, identity: Hashable, failure: Failure) -> None:
        if self._max_bad is None or identity in self._met_at:
            return
        self._met_at[identity] = self.seen
        if failure.kind in self._examples or len(self._examples) < _KINDS_KEPT:
            self._examples.setdefault(failure.kind, failure)
            self._kinds[identity] = failure.kind
            self._counts[failure.kind] += 1

    @functools.cached_property
    def epoch_size(self) -> int | None:
        """Measured only once a sample is bad, since `__len__` can be slow."""
        return self._measure_epoch()

    @property
    def allowed(self) -> float:
        share = self._max_bad
        if share is None:
            return math.inf
        if isinstance(share, int) or share == 0:
            return int(share)
        if self.epoch_size is not None:
            return allowed_among(self.epoch_size, share)
        expected = min(share * self.seen, _EXPECTED_IN_WINDOW)
        return max(_LEAST_FOR_A_SHARE, math.floor(expected + _MARGIN * math.sqrt(expected)))

    @property
    def allowed_draws(self) -> float:
        if not isinstance(self._max_bad, float):
            return math.inf
        share = _DRAWS_PER_SHARE * self._max_bad
        least = min(_LEAST_LOST_DRAWS - 1, math.inf if self.epoch_size is None else self.epoch_size // 2)
        return max(least, math.floor(round(share * max(self.epoch_size or 0, self.seen), 6)))

    @property
    def spent(self) -> int:
        if isinstance(self._max_bad, float) and self._max_bad > 0 and self.epoch_size is None:
            oldest = self.seen - _EXPECTED_IN_WINDOW / self._max_bad
            while self._met_at and next(iter(self._met_at.values())) < oldest:
                self._kinds.pop(self._met_at.popitem(last=False)[0], None)
        return len(self._met_at)

    def charges(self) -> list[tuple[Hashable, int]]:
        return list(self._met_at.items())

    def resume(self, seen: int, charges: dict[Hashable, int]) -> None:
        self.seen = seen
        self._met_at.update(charges)

    def causes(self) -> list[tuple[Failure, int]]:
        """An example of each kind of failure with its count, commonest first."""
        return [(self._examples[kind], count) for kind, count in self._counts.most_common()]


def allowed_among(samples: int, share: float) -> int:
    return max(min(_LEAST_FOR_A_SHARE, samples // 2), math.floor(round(share * samples, 6)))


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except Exception:  # a __len__ can raise anything, which means only that there is no length
        return None
