"""Finding out, with new iterators, whether a stream can yield and whether it is a random sampler.

A random sampler's item depends on the global generators alone. So from the state before an item, a
new iterator gives that item first, and the same iterator gives it again. The second test matters: a
shuffle buffer, which is finite and must not be started over, can pass the first.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Sequence

from .. import _rng
from .._policy.faults import HOPELESS_KEYS, Phase
from .._rng import RngState
from .cursor import Cursor, Finished, Slot

_ITEMS_OF_EVIDENCE = 3
_MOST_DRAWS = 2000  # enough when nine draws in ten fail
_MOST_FAILURES_AT_FIRST = 8 * HOPELESS_KEYS
_SECONDS = 4.0


class Probe:
    """It moves the generators."""

    def __init__(self, cursor: Cursor, spill: list[Slot]) -> None:
        self._cursor = cursor
        self._spill = spill  # what it reads: the source may be a queue
        self._evidence: dict[int, RngState] = {}
        self.yielded = False
        self.ended = False  # with no failure
        self.stumbled = False  # it failed before it yielded
        self.iterators = 0

    @property
    def witnesses(self) -> list[RngState]:
        """States from which a draw succeeds."""
        return list(self._evidence.values())

    def finds_random_sampler(self) -> bool:
        return self._gather() and all(self._repeats(*each) for each in self._evidence.items())

    def _gather(self) -> bool:
        deadline = time.monotonic() + _SECONDS
        since_opening = None
        failed = 0
        for _ in range(_MOST_DRAWS):
            if failed >= _ITEMS_OF_EVIDENCE and time.monotonic() > deadline:
                break
            try:
                if since_opening is None:
                    self.iterators += 1
                    self._cursor.reopen()
                    since_opening = 0
                before = _rng.capture()
                slot = self._pull()
            except Finished:
                since_opening, failed = None, failed + 1
                self.stumbled |= not self.yielded
                if not self.yielded and failed >= _MOST_FAILURES_AT_FIRST:
                    break
                continue
            if slot is not None and slot.failure is not None:
                failed += 1
                self.stumbled |= not self.yielded
                if not self.yielded and failed >= HOPELESS_KEYS:
                    break
            if slot is None and since_opening > 1 and self.yielded:  # a short epoch of draws, perhaps
                since_opening = None
                continue
            if slot is None:
                self.ended = not self.stumbled
                break
            if slot.failure is None:
                if _rng.capture() == before:
                    break
                if since_opening:
                    self._evidence[slot.fingerprint()] = before
                if len(self._evidence) >= _ITEMS_OF_EVIDENCE:
                    return True
            since_opening += 1
        return False

    def _repeats(self, fingerprint: int, state: RngState) -> bool:
        with contextlib.suppress(Finished):
            self.iterators += 1
            self._cursor.reopen()
            for _ in range(2):
                _rng.restore(state)
                slot = self._pull()
                if slot is None or slot.fingerprint() != fingerprint:
                    return False
            return True
        return False

    def _pull(self) -> Slot | None:
        slot = self._cursor.pull(Phase.WITNESS)
        if slot is not None and slot.failure is None:
            self.yielded = True
            self._spill.append(slot)
        return slot


def count_failing(cursor: Cursor, witnesses: Sequence[RngState]) -> int:
    """How many of a random sampler's good draws fail before one succeeds. If all do, its storage is down."""
    with _rng.preserved():
        for failing, state in enumerate(witnesses):
            with contextlib.suppress(Finished):
                cursor.reopen()
                _rng.restore(state)
                slot = cursor.pull(Phase.WITNESS)
                if slot is not None and slot.failure is None:
                    return failing
    return len(witnesses)


class LengthSearch:
    """Finding where a random sampler ends, if it does, by making one good draw over and over.

    Each new iterator counts from zero, so without this every bad sample would lengthen the epoch.
    Most samplers are endless, so the search only keeps ahead of the stream, and has a time limit.
    """

    def __init__(self) -> None:
        self._counted = 0
        self._seconds_left = 30.0

    def look_ahead(self, cursor: Cursor, witness: RngState, position: int) -> int | None:
        if self._counted > 2 * position or self._seconds_left <= 0:
            return None
        began = time.monotonic()
        try:
            with _rng.preserved(), contextlib.suppress(Finished):
                cursor.reopen()
                for drawn in itertools.count():
                    _rng.restore(witness)
                    if cursor.pull(Phase.WITNESS) is None:
                        return drawn
                    self._counted = max(self._counted, drawn)
                    spent = time.monotonic() - began
                    if spent > self._seconds_left or (drawn > 4 * position and spent > 0.5):
                        break
            return None
        finally:
            self._seconds_left -= time.monotonic() - began
