"""The state of the trainer's own copy of the dataset, from which each new worker's is made."""

from __future__ import annotations

from typing import Any

from ..._core.rng_state import HeldStates
from ..._observe.reporter import logger
from ..._platform.held_generators import HeldGenerators
from ..._sources.choice import go_on_from, has_library, next_start
from ..._sources.counters import read_counts, write_counts
from ..._sources.state_dicts import has_state
from ..._text import show_error
from . import own_states
from .plain import held_from, plain_held


class TrainersDataset:
    def __init__(self, dataset: Any, collate_fn: Any, is_stream: bool) -> None:
        self._dataset = dataset
        self._is_stream = is_stream
        self._roots = {"dataset": dataset, "collate_fn": collate_fn}
        self._first_counts = self._counts()
        self._has_warned = False
        self.has_position = not is_stream and has_state(dataset)  # which only the dataset itself knows

    def _counts(self) -> dict[Any, Any]:
        """A stream may count its own epochs. If its library does, that is in `next_start`."""
        return read_counts(self._dataset) if self._is_stream and not has_library(self._dataset) else {}

    def save(self) -> dict[str, Any]:
        saved = {
            "held": plain_held(HeldGenerators(self._roots).read()),
            "counts": {path: count for path, count in self._counts().items() if self._first_counts.get(path) != count},
        }
        if has_state(self._dataset):
            try:
                saved["own"] = own_states.state_of(self._dataset)
                saved["attributes"] = own_states.plain_attributes(self._dataset)
            except Exception as error:
                if not self._is_stream and not self._has_warned:  # a stream may have none until it is iterated
                    logger.warning("The dataset's state_dict raised %s, so its state isn't saved.", show_error(error))
                self._has_warned = True
        return saved

    def next_start(self) -> Any:
        return next_start(self._dataset)

    def go_on_from(self, start: Any) -> None:
        go_on_from(self._dataset, start)

    def put_back(self, saved: dict[str, Any] | None, is_own: bool = True) -> HeldStates:
        """Returns the states of the generators that the dataset has yet to make.

        Of another rank's state, only what all ranks have in common is used.
        """
        if saved is None:
            return ()
        write_counts(self._dataset, saved["counts"])
        held = HeldGenerators(self._roots)
        states = held_from(saved["held"]) if is_own else held.read()
        if "own" in saved and has_state(self._dataset) and (is_own or not self._is_stream):
            own_states.put_back(self._dataset, saved["own"], saved["attributes"])
            held.find()
        held.write(states)
        return tuple(each for each in states if each[0] not in {found.path for found in held.found})
