"""Noticing a dataset with a hidden position, such as one that ignores its key and reads on in a file.

A new worker has the dataset as it was at `iter()`. So it loads one of its predecessor's latest samples again, and
compares fingerprints.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any

from ..._core.jobs import Landmark
from ..._core.rng_state import RngState
from ..._faults.errors import WorkerDied
from ..._faults.records import Phase
from ..._platform import generators
from ..._text import show_key
from .. import failures
from ..climbing import Climber
from ..draft import Draft
from ..fingerprint import fingerprint
from ..heartbeat import Heartbeat, RaiseError
from .loading import KeyLoader, are_samples

_ALWAYS_NOTED = 2  # batches; later ones are noted as often as this share of the time allows
_SHARE_OF_TIME = 0.002


class Landmarks:
    def __init__(self, heartbeat: Heartbeat, loader: KeyLoader, climber: Climber) -> None:
        self._heartbeat = heartbeat
        self._loader = loader
        self._climber = climber
        self._first: int | None = None
        self._noted = 0
        self._has_drawn = False  # in the latest `_load`
        self.next_at = 0.0
        self.latest: Landmark | None = None

    def note(self, draft: Draft, start: RngState) -> None:
        """Call this before a `collate_fn` can change the samples. `start` is the generators before the batch."""
        began, loader, good = perf_counter(), self._loader, draft.good() if draft.bad else None
        if not draft.samples or (good is not None and (not good or loader.load_many is not None)):
            return
        first, last = (0, len(draft.samples) - 1) if good is None else (min(good), max(good))
        if self._first is None:
            self._first = fingerprint(draft.samples[first])
        rng = start if loader.load_many is not None else loader.start_of(draft, last)
        if rng is not None and not draft.redrawn:
            positions = range(0 if loader.load_many is not None else last, last + 1)
            self.latest = Landmark(positions, rng, fingerprint(draft.samples[last]), self._first)
        self._noted += 1
        self.next_at = 0.0 if self._noted < _ALWAYS_NOTED else began + (perf_counter() - began) / _SHARE_OF_TIME

    def is_the_same(self, landmark: Landmark) -> bool:
        """Raises RaiseError if the dataset has started over. A sample that no longer loads shows nothing."""
        self._first = landmark.first
        samples, error = self._load(landmark)
        if error is not None:
            self._climber.await_storage(self._loader.controls_for_loading(), failures.from_error("error", error))
            samples, error = self._load(landmark)
        if error is not None or fingerprint(samples[-1]) == landmark.fingerprint:
            return True
        has_started_over = fingerprint(samples[0]) == landmark.first
        if generators.current.held.find() or self._has_drawn:  # the first load may have made or seeded generators
            samples, error = self._load(landmark)
            if error is None and fingerprint(samples[-1]) == landmark.fingerprint:
                return True
        if has_started_over:
            text = (
                f"a worker had to be replaced, and the new one's dataset has started over: for the key "
                f"{show_key(landmark.keys[0])} it gives the worker's first sample. Going on would repeat data. "
                "__getitem__ seems to keep a position of its own: make the sample depend on its key, or use an "
                "IterableDataset."
            )
            raise RaiseError(WorkerDied(text), is_fatal=True)
        return False

    def _load(self, landmark: Landmark) -> tuple[list[Any], BaseException | None]:
        def load() -> list[Any]:
            if self._loader.load_many is None:
                return [self._loader.load_one(landmark.keys[0])]
            draft = Draft([])
            samples = self._loader.call_getitems(list(landmark.keys), draft, Phase.CONTROL)
            draft.take(samples if are_samples(samples, len(landmark.keys)) else [samples])
            return draft.samples

        self._heartbeat.beat(Phase.CONTROL)
        with generators.preserved():
            generators.restore(landmark.rng)
            before = generators.capture()
            result = self._heartbeat.attempt(load)
            self._has_drawn = generators.capture() != before
        return result
