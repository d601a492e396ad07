"""Dividing the trainer's time between its own steps, an epoch's start and end, and waiting for batches."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator

from .._core.timings import Timings


class TrainerClock:
    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._returned_at: float | None = None  # None until the epoch's first batch
        self._counted = 0.0

    @contextlib.contextmanager
    def starting_an_epoch(self) -> Iterator[None]:
        timings, began = self._timings, time.monotonic()
        self._returned_at, self._counted = None, timings.sampling + timings.receiving
        yield
        timings.epochs += 1
        timings.waited += time.monotonic() - began
        self._note_start(time.monotonic() - began)

    def note_wait(self, began: float, ended: float) -> None:
        timings = self._timings
        timings.waited += ended - began
        if self._returned_at is None:
            self._note_start(ended - began)
        else:
            timings.stepping += began - self._returned_at
        self._returned_at = ended

    def _note_start(self, seconds: float) -> None:
        timings = self._timings
        before, self._counted = self._counted, timings.sampling + timings.receiving
        timings.starting += max(0.0, seconds - (self._counted - before))
