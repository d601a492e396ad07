"""Finding out, with new iterators, whether a stream can yield and whether it is a random sampler.

A random sampler's item depends on the global generators alone. So from the state before an item, a
new iterator gives that item first, and the same iterator gives it again. The second test matters: a
shuffle buffer, which is finite and must not be started over, can pass the first.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Collection, MutableSequence, Sequence

from ..._core.rng_state import RngState
from ..._faults.records import FAILURES_BEFORE_SEARCH, LONGEST_BAD_START, Failure, Phase
from ..._platform import generators
from ..counters import Counts
from .cursor import Cursor, Finished, Slot

_ITEMS_OF_EVIDENCE = 3
_MOST_DRAWS = 2000  # enough when nine draws in ten fail
_MOST_FAILURES_AT_FIRST = 8 * FAILURES_BEFORE_SEARCH
_SECONDS = 4.0
_SECONDS_TO_COUNT = 30.0  # in an epoch
_OVERTIME_WITH_LEN = 270.0
_LONGEST_SLICE = 0.6  # seconds of counting for one batch
_SHORTEST_SLICE = 0.01  # or changing iterators would take more time than counting


class Probe:
    """One probe of a stream. It moves the global generators, so the caller must preserve them."""

    def __init__(self, cursor: Cursor, spill: list[Slot]) -> None:
        self._cursor = cursor
        self._spill = spill  # collects every item read, since the source may be a queue
        self._evidence: dict[int, RngState] = {}
        self.yielded = False
        self.ended = False  # the stream ended with no failure
        self._failed_in: set[str | None] = set()  # the files that failed before the first item
        self.iterators = 0
        self.began = time.monotonic()

    @property
    def good_draws(self) -> list[RngState]:
        """RNG states from which a draw succeeds."""
        return list(self._evidence.values())

    def failed_elsewhere(self, failure: Failure) -> bool:
        """Whether the probe failed before its first item, other than on this failure's own file."""
        return any(file is None or file != failure.likely_file for file in self._failed_in)

    def finds_random_sampler(self) -> bool:
        return self._gather() and all(self._repeats(*each) for each in self._evidence.items())

    def _gather(self) -> bool:
        deadline = time.monotonic() + _SECONDS
        since_opening = None
        failed, has_later_item = 0, False
        for _ in range(_MOST_DRAWS):
            if failed >= _ITEMS_OF_EVIDENCE and time.monotonic() > deadline:
                break
            before = None
            try:
                if since_opening is None:
                    self.iterators += 1
                    self._cursor.reopen()
                    since_opening = 0
                before = generators.capture()
                slot = self._pull()
            except Finished as finished:
                since_opening, failed = None, failed + 1
                self._note_failure(finished.failure)
                # A tiny buffer may have fewer than three good items. A draw that fails can then serve as one.
                if (
                    failed >= FAILURES_BEFORE_SEARCH
                    and has_later_item
                    and before is not None
                    and self._fails_from(before)
                ):
                    return True
                if not self.yielded and failed >= _MOST_FAILURES_AT_FIRST:
                    break
                continue
            if slot is not None and slot.failure is not None:
                failed += 1
                self._note_failure(slot.failure)
            if slot is None and since_opening > 1 and self.yielded:  # a short epoch of draws, perhaps
                since_opening = None
                continue
            if slot is None:
                self.ended = not self._failed_in
                break
            if slot.failure is None:
                if generators.capture() == before:
                    break
                # An iterator's first item proves less. But where many draws fail, later items are slow to come by.
                if since_opening or (failed and len(self._evidence) < _ITEMS_OF_EVIDENCE - 1):
                    self._evidence[slot.fingerprint()] = before
                has_later_item |= since_opening > 0
                if len(self._evidence) >= _ITEMS_OF_EVIDENCE:
                    return True
            since_opening += 1
        return False

    def _fails_from(self, state: RngState) -> bool:
        try:
            self._cursor.reopen()
            generators.restore(state)
            self._pull()
        except Finished:
            return True
        return False

    def _note_failure(self, failure: Failure) -> None:
        if not self.yielded:
            self._failed_in.add(failure.likely_file)

    def _repeats(self, fingerprint: int, state: RngState) -> bool:
        with contextlib.suppress(Finished):
            self.iterators += 1
            self._cursor.reopen()
            for _ in range(2):
                generators.restore(state)
                slot = self._pull()
                if slot is None or slot.fingerprint() != fingerprint:
                    return False
            return True
        return False

    def _pull(self) -> Slot | None:
        slot = self._cursor.pull(Phase.CONTROL)
        if slot is not None and slot.failure is None:
            self.yielded = True
            self._spill.append(slot)
        return slot


def first_good_item(
    cursor: Cursor, spill: MutableSequence[Slot], problem_with: Callable[[Any], Failure | None], effort: int = 1
) -> tuple[int, int] | None:
    """Pull to the next good item. Returns the count of bad items before it and its fingerprint, if it is near."""
    deadline = time.monotonic() + effort * _SECONDS
    with contextlib.suppress(Finished):
        for passed in range(LONGEST_BAD_START):
            slot = cursor.pull(Phase.CONTROL)
            if slot is not None and slot.failure is None and problem_with(slot.item) is None:
                spill.append(slot)
                return passed, slot.fingerprint()
            if slot is None or (passed >= FAILURES_BEFORE_SEARCH and time.monotonic() > deadline):
                break
    return None


def count_failing(cursor: Cursor, good_draws: Sequence[RngState]) -> int:
    """How many of a random sampler's good draws fail before one succeeds. If all do, its storage is down."""
    with generators.preserved():
        for failing, state in enumerate(good_draws):
            with contextlib.suppress(Finished):
                cursor.reopen()
                generators.restore(state)
                slot = cursor.pull(Phase.CONTROL)
                if slot is not None and slot.failure is None:
                    return failing
    return len(good_draws)


class LengthSearch:
    """Finding where a random sampler ends, if it does, by making one good draw over and over.

    Each new iterator counts from zero, so without this every bad sample would lengthen the epoch. Most
    samplers are endless, so a second iterator only keeps ahead of the stream, using a slice of time in each batch.
    """

    def __init__(self, cursor: Cursor, counts: Counts, likely_lengths: Collection[int]) -> None:
        self._stream = cursor
        self._counter: Cursor | None = None
        self._first_counts = self._counts = counts  # the dataset's counters, as the second iterator has them
        self._likely_lengths = likely_lengths
        self._seconds_left = _SECONDS_TO_COUNT
        self._slice_left = 0.0
        self.counted = 0
        self.is_stuck = False  # the good draw failed, so another is needed

    @property
    def has_given_up(self) -> bool:
        """A dataset with a `__len__` gets more time, until the count has passed that length."""
        may_end = self.counted <= max(self._likely_lengths, default=-1)
        return self._seconds_left <= (-_OVERTIME_WITH_LEN if may_end else 0)

    def allow_slice(self, spent: float = 0.0) -> None:
        self._slice_left = max(_LONGEST_SLICE - spent, _LONGEST_SLICE / 4)

    def look_ahead(self, known_good_key: RngState, position: int) -> int | None:
        """Count on past `position`. Returns the length if the end is reached."""
        # To go past the likely end unchecked would lengthen the epoch, which is worse than one slow batch.
        seconds = max(self._slice_left, self._seconds_left if position in self._likely_lengths else 0.0)
        if self.counted > position or self.is_stuck or seconds <= 0:
            return None
        began, own_counts = time.monotonic(), self._stream.counts()
        try:
            with generators.preserved():
                return self._count(known_good_key, position, began, seconds)
        except Finished:
            self._counter, self.is_stuck = None, True
            return None
        finally:
            self._counts = self._stream.counts()
            self._stream.set_counts(own_counts)
            self._slice_left -= time.monotonic() - began
            self._seconds_left -= time.monotonic() - began

    def _count(self, known_good_key: RngState, position: int, began: float, seconds: float) -> int | None:
        self._stream.set_counts(self._first_counts if self._counter is None else self._counts)
        if self._counter is None:
            self._counter, self.counted = self._stream.twin(), 0
            self._counter.reopen()
        while (spent := time.monotonic() - began) < seconds and (self.counted <= position or spent < _SHORTEST_SLICE):
            generators.restore(known_good_key)
            if self._counter.pull(Phase.CONTROL) is None:
                if self.counted:
                    return self.counted
                self._counter, self.is_stuck = None, True  # the sampler's files are unavailable
                break
            self.counted += 1
        return None
