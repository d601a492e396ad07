"""The `state_dict` of one worker's copy of a map-style dataset, for a loader that can save its state."""

from __future__ import annotations

import pickle
from typing import Any

from ..._faults.records import Phase
from ..._platform import generators
from ..._text import show_error
from ..heartbeat import Heartbeat, RaiseError
from ..spec import LoaderSpec
from ..state_dicts import are_equal, has_state


class DatasetState:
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
