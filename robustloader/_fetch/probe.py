"""Finding out, with new iterators, whether a stream can yield and whether it is a random sampler.

A random sampler's item depends on the global generators alone. So from the state before an item, a
new iterator gives that item first, and the same iterator gives it again. The second test matters: a
shuffle buffer, which is finite and must not be started over, can pass the first.
"""

from __future__ import annotations

import contextlib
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
_SECONDS_TO_FIND_AN_END = 1.0
_DRAWS_TO_FIND_AN_END = 100_000


class Probe:
    """It moves the generators."""

    def __init__(self, cursor: Cursor, spill: list[Slot]) -> None:
        self._cursor = cursor
        self._spill = spill  # what it reads: the source may be a queue
        self._evidence: dict[int, RngState] = {}
        self.yielded = False
        self.ended = False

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
                    self._cursor.reopen()
                    since_opening = 0
                before = _rng.capture()
                slot = self._pull()
            except Finished:
                since_opening, failed = None, failed + 1
                if not self.yielded and failed >= _MOST_FAILURES_AT_FIRST:
                    break
                continue
            if slot is None and since_opening > 1:  # a short epoch of draws, perhaps
                since_opening = None
                continue
            if slot is None:
                self.ended = True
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


def can_draw(cursor: Cursor, witnesses: Sequence[RngState]) -> bool:
    """Whether a random sampler's storage is up."""
    with _rng.preserved():
        for state in witnesses:
            with contextlib.suppress(Finished):
                cursor.reopen()
                _rng.restore(state)
                slot = cursor.pull(Phase.WITNESS)
                if slot is not None and slot.failure is None:
                    return True
    return False


def count_draws(cursor: Cursor, witness: RngState) -> int | None:
    """The length of a random sampler that soon ends, found by making one good draw over and over.

    Each new iterator counts from zero, so without this a bad sample would lengthen the epoch.
    """
    deadline = time.monotonic() + _SECONDS_TO_FIND_AN_END
    with _rng.preserved(), contextlib.suppress(Finished):
        cursor.reopen()
        for drawn in range(_DRAWS_TO_FIND_AN_END):
            _rng.restore(witness)
            if cursor.pull(Phase.WITNESS) is None:
                return drawn
            if time.monotonic() > deadline:
                break
    return None
