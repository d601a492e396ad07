"""A stream's iterator: opening it, saving its state, and knowing whether it can go on after an error."""

from __future__ import annotations

import inspect
import pickle
import traceback
from typing import Any, Iterator

from .. import _torch
from .._policy.faults import Failure, Phase
from .._policy.trail import RAISED
from .._transport.board import PASSED
from . import failures
from .attempts import Heart, Signal
from .attributes import Attributes, Changes
from .counters import Counts, read_counts, write_counts
from .fingerprint import fingerprint

_END = object()


class Slot:
    """One position of the stream."""

    failure: Failure | None = None
    stand_in = False  # `guarded` put a substitute here

    def __init__(self, item: Any) -> None:
        self.item = item

    @classmethod
    def of_failure(cls, failure: Failure) -> Slot:
        slot = cls(None)
        slot.failure = failure
        return slot

    def fingerprint(self) -> int:
        return RAISED if self.failure is not None else fingerprint(self.item)


class Finished(Signal):
    """The iterator raised, and can't go on."""

    def __init__(self, error: BaseException) -> None:
        self.failure = failures.from_error("error", error)


class Cursor:
    def __init__(self, dataset: Any, heart: Heart) -> None:
        self._dataset = dataset
        self._heart = heart
        self._items: Iterator[Any] | None = None
        self._doubt: BaseException | None = None  # an error that may have ended the iterator
        self._loaded: list[Changes] = []
        self.shared_seed: int | None = None
        self.has_yielded = False  # in this process
        self.is_stateful = _has_state(dataset)

    def unload_state(self) -> None:
        """A loaded state can stick, as Hugging Face's does, and the next epoch would start in the middle."""
        while self._loaded:
            self._loaded.pop().undo_those_that_stand()

    def open(self) -> None:
        """Errors are the caller's."""
        self._doubt = None
        self._items = iter(self._dataset)
        self.is_stateful |= _has_state(self._items)

    def reopen(self, state: bytes | None = None, from_the_start: bool = False) -> None:
        # Setting up a stream is a start, with the time that one is allowed.
        self._heart.beat(Phase.STARTING if self._items is None else Phase.WITNESS)
        _, error = self._heart.attempt(self._reopen, state, from_the_start)
        if error is not None:
            raise Finished(error)

    def _reopen(self, state: bytes | None, from_the_start: bool) -> None:
        if from_the_start:
            _torch.seed_datapipe(self._dataset, self.shared_seed)
        dataset_state, iterator_state = (None, None) if state is None else pickle.loads(state)
        if dataset_state is not None:
            before = Attributes(self._dataset)
            self._dataset.load_state_dict(*dataset_state)
            self._loaded.append(before.changes())
        self.open()
        if iterator_state is not None:
            self._items.load_state_dict(*iterator_state)  # type: ignore[union-attr]

    def attributes(self) -> Attributes:
        return Attributes(self._dataset)

    def counts(self) -> Counts:
        return read_counts(self._dataset)

    def set_counts(self, counts: Counts) -> None:
        write_counts(self._dataset, counts)

    def state(self) -> bytes | None:
        """None if it can't be had."""
        holders: tuple[Any, Any] = (self._dataset, self._items)

        def save() -> bytes:
            return pickle.dumps([(each.state_dict(),) if _has_state(each) else None for each in holders])

        state: bytes | None = self._heart.attempt(save)[0]
        return state

    def pull(self, phase: Phase, position: int = 0) -> Slot | None:
        """The next position, or None at the end of the data."""
        heart = self._heart
        heart.beat(phase, position)
        item, error = heart.attempt(next, self._items, _END)
        if error is not None:
            if _killed_a_generator(error) or inspect.isgenerator(self._items):
                raise Finished(error)
            self._doubt = error if _may_have_ended(self._items, error) else None
            return Slot.of_failure(failures.from_error("error", error))
        if item is _END:
            if self._doubt is not None:
                raise Finished(self._doubt)
            return None
        self._doubt = None
        if not self.has_yielded:
            self.has_yielded = True
            heart.row[PASSED] = 1
        return Slot(item)


def _has_state(holder: Any) -> bool:
    return all(callable(getattr(type(holder), name, None)) for name in ("state_dict", "load_state_dict"))


def _codes_of(error: BaseException) -> list[Any]:
    """The code of each frame that the error left, outermost first, after that of `Heart.attempt`."""
    return [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


def _killed_a_generator(error: BaseException) -> bool:
    """Whether the iterator is a thin wrapper, such as `chain`, around a generator that has now lost the rest."""
    for code in _codes_of(error):
        if code.co_flags & inspect.CO_GENERATOR:
            return True
        if code.co_name != "__next__":
            return False
    return False


def _may_have_ended(items: Any, error: BaseException) -> bool:
    """Whether an end straight after this error could be its doing. `islice`, for one, stops at any error."""
    if any(code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>" for code in _codes_of(error)):
        return True
    return type(items) is not map and not inspect.isfunction(getattr(type(items), "__next__", None))
