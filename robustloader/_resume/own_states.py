"""Saving a sampler's or a dataset's own `state_dict` while none of its iterators is running, and putting it back.

`load_state_dict` is usually written for mid-epoch: it also leaves word for the next `__iter__` to go on from that
position. Given the state at the end of an epoch, that would make the next epoch empty. So the plain attributes that it
sets are then put back to what they were in the object that was saved.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any

from .._fetch.counters import read_counts, write_counts
from .._fetch.dataset_state import are_equal, has_state
from .._fetch.libraries import epoch_counter
from .._observe.reporter import logger
from .._platform import generators
from .._platform.generator_states import HeldStates
from .._platform.held_generators import HeldGenerators
from .._platform.members import Member, members
from .._text import show_error
from .plain import held_from, plain_held, plain_state, state_from

_PLAIN = (bool, int, float, type(None))


def _attributes(holder: Any) -> dict[str, Member]:
    found = members({"": holder}, with_scalars=True)
    return {each.path: each for each in found if each.step == "attribute" and each.holder is not None}


def plain_attributes(holder: Any) -> dict[str, Any]:
    return {path: each.value for path, each in _attributes(holder).items() if type(each.value) in _PLAIN}


def state_of(holder: Any) -> Any:
    with generators.preserved():
        return plain_state(copy.deepcopy(holder.state_dict()))


def load(holder: Any, saved: Any) -> None:
    holder.load_state_dict(copy.deepcopy(state_from(saved)))


def put_back(holder: Any, saved: Any, attributes: dict[str, Any] | None) -> bool:
    """Returns whether its `state_dict` then shows that state. The global generators are left alone."""
    state = state_from(saved)
    with generators.preserved():
        if _shows(holder, state):
            return True
        before = _attributes(holder)
        load(holder, saved)
        if attributes is None:  # a version 1 state
            return _shows(holder, state)
        for path, member in _attributes(holder).items():
            if path in before and before[path].value is member.value:
                continue
            if path in attributes:
                member.holder[member.key] = attributes[path]
            elif path not in before and _has_plain_default(member):
                del member.holder[member.key]
        if isinstance(state, dict) and not _shows(holder, state):  # it had put off setting its counters, too
            names = {str(name).strip("_") for name in state}
            own = {path[1:]: value for path, value in attributes.items() if path[1:].strip("_") in names}
            getattr(holder, "__dict__", {}).update(own)
        return _shows(holder, state)


def _has_plain_default(member: Member) -> bool:
    """Whether a plain value hides one of the class's, which the saved object was still using."""
    assert member.parent is not None
    default = inspect.getattr_static(type(member.parent.value), member.key, ())
    return type(member.value) in _PLAIN and type(default) in _PLAIN


def _shows(holder: Any, state: Any) -> bool:
    try:
        return are_equal(holder.state_dict(), state)
    except Exception:  # it may have none until it has been iterated
        return False


class TrainersDataset:
    """The state of the trainer's own copy of the dataset, from which each new worker's is made."""

    def __init__(self, dataset: Any, collate_fn: Any, is_stream: bool) -> None:
        self._dataset = dataset
        self._is_stream = is_stream
        self._roots = {"dataset": dataset, "collate_fn": collate_fn}
        self._first_counts = self._counts()
        self._has_warned = False
        self.has_position = not is_stream and has_state(dataset)  # which only the dataset itself knows

    def _counts(self) -> dict[Any, Any]:
        """A stream may count its own epochs. If its library does, that is in `next_start`."""
        return read_counts(self._dataset) if self._is_stream and not epoch_counter(self._dataset) else {}

    def save(self) -> dict[str, Any]:
        saved = {
            "held": plain_held(HeldGenerators(self._roots).read()),
            "counts": {path: count for path, count in self._counts().items() if self._first_counts.get(path) != count},
        }
        if has_state(self._dataset):
            try:
                saved["own"] = state_of(self._dataset)
                saved["attributes"] = plain_attributes(self._dataset)
            except Exception as error:
                if not self._is_stream and not self._has_warned:  # a stream may have none until it is iterated
                    logger.warning("The dataset's state_dict raised %s, so its state isn't saved.", show_error(error))
                self._has_warned = True
        return saved

    def next_start(self) -> Any:
        library = epoch_counter(self._dataset)
        return library and library.next_start(self._dataset)

    def go_on_from(self, start: Any) -> None:
        if start is not None and (library := epoch_counter(self._dataset)):
            library.go_on_from(self._dataset, start)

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
            put_back(self._dataset, saved["own"], saved["attributes"])
            held.find()
        held.write(states)
        return tuple(each for each in states if each[0] not in {found.path for found in held.found})
