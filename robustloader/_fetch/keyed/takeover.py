"""Taking over a map-style dataset from an earlier worker: its `state_dict`, or else a check for a hidden position.

A new worker has the dataset as it was at `iter()`, which may ignore its key and read on in a file. So it loads one of
its predecessor's latest samples again, and compares fingerprints.
"""

from __future__ import annotations

import pickle
from time import perf_counter
from typing import Any

from ..._faults.errors import WorkerDied
from ..._faults.records import Phase
from ..._platform import generators
from ..._platform.generator_states import RngState
from ..._text import show_error, show_key
from .. import failures
from ..assembly import Draft
from ..climbing import Climber
from ..dataset_state import are_equal, has_state
from ..fingerprint import fingerprint
from ..heartbeat import Heartbeat, RaiseError
from ..jobs import Landmark
from ..spec import LoaderSpec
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


class DatasetState:
    """The `state_dict` of one worker's copy of a map-style dataset, for a loader that can save its state."""

    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat) -> None:
        self._dataset = spec.dataset
        self._heartbeat = heartbeat
        self.is_kept = spec.resumable and spec.workers > 0 and has_state(spec.dataset)
        self._first, self._has_changed = heartbeat.attempt_aside(self._read)[0] if self.is_kept else None, False
        self.inherited: bytes | None = None  # from a saved state or a predecessor, until it is loaded

    def _read(self) -> bytes:
        return pickle.dumps(self._dataset.state_dict())

    def load_inherited(self) -> None:
        if self.inherited is not None:
            self._heartbeat.beat(Phase.STARTING)
            with generators.preserved():  # the state may include them, as they were at some other time
                error = self._heartbeat.attempt(self._load, pickle.loads(self.inherited))[1]
            if error is not None:
                raise RaiseError(error, is_fatal=True)
            self.inherited, self._has_changed = None, True

    def _load(self, state: Any) -> None:
        self._dataset.load_state_dict(state)

    def read_if_changed(self) -> bytes | None:
        """None for as long as it is what every worker starts with."""
        self._heartbeat.beat(Phase.BATCH)
        state: bytes | None
        try:
            state = self._read()
        except Exception as error:
            self.is_kept = False
            if self._first is not None:  # otherwise it fails in the trainer too, which says so
                self._heartbeat.notify(
                    "notice", f"its dataset's state_dict raised {show_error(error)}, so isn't saved."
                )
            return None
        if not self._has_changed:
            self._has_changed = self._first is None or not (
                state == self._first or are_equal(pickle.loads(state), pickle.loads(self._first))
            )
        return state if self._has_changed else None
