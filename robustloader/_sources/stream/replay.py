"""Replaying a stream from a checkpoint to a position, and checking on the way that it repeats itself."""

from __future__ import annotations

import math
import time
from collections import deque
from enum import Enum, auto
from typing import Any, Callable, Mapping

from ..._core.hangs import FIRST_REPORT
from ..._core.rng_state import RngState
from ..._core.stream_history import RAISED, Checkpoint, StreamHistory
from ..._faults.records import Failure, Phase
from ..._platform import generators
from ..._text import duration
from ..heartbeat import Heartbeat
from .cursor import Cursor, Finished, Slot
from .probe import first_good_item

_SECONDS_TO_JUDGE_PACE = 2.0
_PACE_MARGIN = 1.5


class Ending(Enum):
    REACHED = auto()
    MISMATCH = auto()  # an item differs; the iterator can go on
    RAN_OUT = auto()
    FAILED = auto()  # an item that had loaded now raises
    SPOILED = auto()  # an item that was good is None, invalid or can't be collated; the iterator can go on
    TOO_SLOW = auto()
    NO_PATH = auto()  # the history is not enough to reach the position


class Replay:
    def __init__(
        self,
        cursor: Cursor,
        heartbeat: Heartbeat,
        history: StreamHistory,
        batch_size: int,
        collate: Callable[[list[Slot]], object],
        problem_with: Callable[[Any], Failure | None],
        limit: float = math.inf,
    ) -> None:
        self._cursor = cursor
        self._heartbeat = heartbeat
        self._history = history
        self._batch_size = batch_size
        self._collate = collate
        self.problem_with = problem_with
        self._limit = limit
        # Items read since the last one that matched. If the source is a queue, these are the only copies.
        self.unmatched: deque[Slot] = deque(maxlen=max(2 * batch_size, 1024))
        self.failure: Failure | None = None
        self.reached = 0
        self.matched: Slot | None = None  # the latest item that was good the first time, and is the same now
        # The mismatch's position and fingerprint; None if no item is good.
        self.difference: tuple[int, int] | None = None

    def run(
        self, start: Checkpoint, target: int, undelivered: Mapping[int, int], rng_at: Mapping[int, RngState]
    ) -> Ending:
        """`undelivered` has the fingerprints of the positions from the history's end to the target.

        `rng_at` has the generators' state before the positions at which the trainer had moved them, and
        before those that follow a bad item.
        """
        if start.position == 0 and rng_at.get(0) == start.rng:  # from before `__iter__`, whose draws must stand
            rng_at = {position: state for position, state in rng_at.items() if position}
        try:
            generators.restore(start.rng)
            self._cursor.reopen(start.state, from_the_start=start.position == 0)
            if start.position:
                generators.restore(start.rng)
            ending = self._follow(start.position, target, undelivered, rng_at)
            if ending is Ending.REACHED and target in rng_at:
                generators.restore(rng_at[target])
            return ending
        except Finished as finished:
            self.failure = finished.failure
            # `rng_at` is what skips a random sampler's failed draws, and it is bounded, so it may have lost this one.
            return Ending.NO_PATH if self._history.is_random else Ending.FAILED

    def _follow(
        self, first: int, target: int, undelivered: Mapping[int, int], rng_at: Mapping[int, RngState]
    ) -> Ending:
        history = self._history
        batch: list[Slot] = []
        began = paced_from = time.monotonic()
        next_report = FIRST_REPORT
        for position in range(first, target):
            expected = undelivered.get(position) if position >= history.position else history.fingerprint_at(position)
            if position in rng_at:
                generators.restore(rng_at[position])
            self.reached = position
            slot = self._cursor.pull(Phase.CONTROL)
            if slot is None:
                return Ending.NO_PATH if history.is_random else Ending.RAN_OUT
            if slot.failure is None:
                self.unmatched.append(slot)
            if expected is not None and expected != RAISED:
                if slot.fingerprint() != expected:
                    return self._ending_at(slot)
                self.unmatched.clear()
                if position < history.position:
                    self.matched = slot
            if history.collating_draws and position < history.position:
                batch.append(slot)
                if len(batch) == self._batch_size:
                    self._collate(batch)
                    batch = []
            now = time.monotonic()
            if position == first:  # the first item's time includes filling any buffer
                paced_from = now
            elif position + 1 < target and self._will_overrun(
                now - began, now - paced_from, position - first, target - position
            ):
                return Ending.TOO_SLOW
            if now - began > next_report:
                next_report *= 2
                self._heartbeat.notify(
                    "stall", f"replaying its stream for {duration(now - began)}: {position} of {target} items."
                )
        return Ending.REACHED

    def _ending_at(self, slot: Slot) -> Ending:
        """Classify an item that differs from its fingerprint."""
        if slot.failure is None:
            self.difference, self.failure = (self.reached, slot.fingerprint()), self.problem_with(slot.item)
            return Ending.MISMATCH if self.failure is None else Ending.SPOILED
        self.failure = slot.failure
        if slot.failure.reason != "none":
            return Ending.FAILED
        # One None is like another, so it takes the next good item to show whether the stream repeats itself.
        self.difference = first_good_item(self._cursor, self.unmatched, self.problem_with)
        return Ending.SPOILED

    def _will_overrun(self, spent: float, paced: float, done: int, left: int) -> bool:
        if paced < min(_SECONDS_TO_JUDGE_PACE, self._limit / 4):
            return False
        return spent > self._limit or spent + paced / done * left > _PACE_MARGIN * self._limit
