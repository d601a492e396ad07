"""Going from a checkpoint to a position again, checking on the way that the stream repeats itself."""

from __future__ import annotations

import math
import time
from collections import deque
from enum import Enum, auto
from typing import Callable, Mapping

from .. import _rng
from .._policy.faults import Failure, Phase
from .._policy.hangs import FIRST_REPORT
from .._policy.trail import RAISED, Checkpoint, Trail
from .._rng import RngState
from .._text import duration
from .attempts import Heart
from .cursor import Cursor, Finished, Slot

_SECONDS_TO_JUDGE_PACE = 2.0
_PACE_MARGIN = 1.5


class Ending(Enum):
    REACHED = auto()
    MISMATCH = auto()  # the iterator can go on
    RAN_OUT = auto()
    FAILED = auto()  # on an item that had loaded
    TOO_SLOW = auto()


class Replay:
    def __init__(
        self,
        cursor: Cursor,
        heart: Heart,
        trail: Trail,
        batch_size: int,
        collate: Callable[[list[Slot]], object],
        limit: float = math.inf,
    ) -> None:
        self._cursor = cursor
        self._heart = heart
        self._trail = trail
        self._batch_size = batch_size
        self._collate = collate
        self._limit = limit
        # Read since the last item that matched. If the source is a queue, they are the only copies.
        self.unmatched: deque[Slot] = deque(maxlen=max(2 * batch_size, 1024))
        self.failure: Failure | None = None

    def run(
        self, start: Checkpoint, target: int, undelivered: Mapping[int, int], rng_at: Mapping[int, RngState]
    ) -> Ending:
        """`undelivered` has the fingerprints of the positions from the trail's end to the target.

        `rng_at` has the generators' state before the positions at which the trainer had moved them.
        """
        try:
            _rng.restore(start.rng)
            self._cursor.reopen(start.state, from_the_start=start.position == 0)
            if start.position:
                _rng.restore(start.rng)
            ending = self._follow(start.position, target, undelivered, rng_at)
            if ending is Ending.REACHED and target in rng_at:
                _rng.restore(rng_at[target])
            return ending
        except Finished as finished:
            self.failure = finished.failure
            return Ending.FAILED

    def _follow(
        self, first: int, target: int, undelivered: Mapping[int, int], rng_at: Mapping[int, RngState]
    ) -> Ending:
        trail = self._trail
        batch: list[Slot] = []
        began = paced_from = time.monotonic()
        next_report = FIRST_REPORT
        for position in range(first, target):
            expected = undelivered.get(position) if position >= trail.position else trail.print_at(position)
            if position in rng_at:
                _rng.restore(rng_at[position])
            slot = self._pull(expected)
            if slot is None:
                return Ending.RAN_OUT
            if slot.failure is None:
                self.unmatched.append(slot)
            if expected is not None and expected != RAISED:
                if slot.failure is not None:
                    self.failure = slot.failure
                    return Ending.FAILED
                if slot.fingerprint() != expected:
                    return Ending.MISMATCH
                self.unmatched.clear()
            if trail.collating_draws and position < trail.position:
                batch.append(slot)
                if len(batch) == self._batch_size:
                    self._collate(batch)
                    batch = []
            now = time.monotonic()
            if position == first:  # which took the time to fill any buffer
                paced_from = now
            elif position + 1 < target and self._will_overrun(
                now - began, now - paced_from, position - first, target - position
            ):
                return Ending.TOO_SLOW
            if now - began > next_report:
                next_report *= 2
                self._heart.notify(
                    "stall", f"replaying its stream for {duration(now - began)}: {position} of {target} items."
                )
        return Ending.REACHED

    def _pull(self, expected: int | None) -> Slot | None:
        try:
            return self._cursor.pull(Phase.WITNESS)
        except Finished as finished:
            if expected != RAISED or not self._trail.is_random:
                raise
            with _rng.preserved():
                self._cursor.reopen()  # as it did the first time
            return Slot.of_failure(finished.failure)

    def _will_overrun(self, spent: float, paced: float, done: int, left: int) -> bool:
        if paced < min(_SECONDS_TO_JUDGE_PACE, self._limit / 4):
            return False
        return spent > self._limit or spent + paced / done * left > _PACE_MARGIN * self._limit
