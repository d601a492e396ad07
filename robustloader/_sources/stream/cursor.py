"""A stream's iterator: opening it, saving its state, and knowing whether it can go on after an error."""

from __future__ import annotations

import inspect
import io
import pickle
import traceback
from typing import Any, Iterator, NamedTuple

from ..._core.stream_history import RAISED
from ..._faults.records import Failure, Phase
from ..._platform import generators, torch_internals
from .. import failures
from ..attributes import Attributes, Changes
from ..counters import Counts, read_counts, write_counts
from ..fingerprint import fingerprint
from ..heartbeat import Heartbeat, Signal
from ..state_dicts import has_state

_END = object()


class Slot:
    """One position of the stream."""

    failure: Failure | None = None
    stand_in = False  # `guarded` put a substitute here
    digest: int | None = None  # its fingerprint, from before a `collate_fn` could change it

    def __init__(self, item: Any) -> None:
        self.item = item

    @classmethod
    def of_failure(cls, failure: Failure) -> Slot:
        slot = cls(None)
        slot.failure = failure
        return slot

    def fingerprint(self) -> int:
        if self.digest is None:
            self.digest = RAISED if self.failure is not None else fingerprint(self.item)
        return self.digest

    def is_unchanged(self) -> bool:
        return self.digest == fingerprint(self.item)


class SetAside(NamedTuple):
    """An iterator that has been set aside, with the dataset's attributes as they were at that time."""

    items: Iterator[Any] | None
    doubt: BaseException | None
    attributes: Attributes
    counts: Counts


class Finished(Signal):
    """The iterator raised, and can't go on."""

    def __init__(self, error: BaseException) -> None:
        self.failure = failures.from_error("error", error)


class Cursor:
    def __init__(self, dataset: Any, heartbeat: Heartbeat, none_is_fault: bool) -> None:
        self._dataset = dataset
        self._none_is_fault = none_is_fault
        self._heartbeat = heartbeat
        self._items: Iterator[Any] | None = None
        self._doubt: BaseException | None = None  # an error that may have ended the iterator
        self._loaded: list[Changes] = []
        self.shared_seed: int | None = None
        self.has_yielded = False  # in this process
        self.has_passed = False  # an item has made it into a batch
        self.is_spent = False  # `iter()` returned the same iterator, not reset, so the stream can't start over
        self.is_stateful = has_state(dataset)

    def twin(self) -> Cursor:
        """A cursor for a second iterator over the same dataset."""
        return Cursor(self._dataset, self._heartbeat, self._none_is_fault)

    def set_aside(self) -> SetAside:
        return SetAside(self._items, self._doubt, self.attributes(), self.counts())

    def take_up(self, earlier: SetAside) -> bool:
        """Go on with an earlier iterator. False if later iterators may have moved a file that they share with it."""
        if self.is_spent and self._items is earlier.items:  # no other iterator has been opened
            return True
        if any(isinstance(value, io.IOBase) for value in earlier.attributes.values()):
            return False
        self._items, self._doubt = earlier.items, earlier.doubt
        earlier.attributes.put_back()
        self.set_counts(earlier.counts)
        return True

    def close(self) -> None:
        """Drop the iterator now, since its `finally` may change the dataset."""
        self._items = None

    def unload_state(self) -> None:
        """Undo `load_state_dict`. A loaded state can persist, as in Hugging Face's, and start the next epoch midway."""
        while self._loaded:
            self._loaded.pop().undo_those_that_stand()

    def open(self) -> None:
        """Open a new iterator. Unlike `reopen`, this lets errors propagate."""
        self._doubt = None
        fields = dict(getattr(self._items, "__dict__", {}))
        items = iter(self._dataset)
        was_reset = any(fields.get(name, _END) is not value for name, value in getattr(items, "__dict__", {}).items())
        self.is_spent = items is self._items and not was_reset
        self._items = items
        self.is_stateful |= has_state(self._items)

    def reopen(self, state: bytes | None = None, from_the_start: bool = False) -> None:
        # Opening the first iterator counts as starting, so it gets the longer start-up time limit.
        self._heartbeat.beat(Phase.STARTING if self._items is None else Phase.CONTROL)
        _, error = self._heartbeat.attempt(self._reopen, state, from_the_start)
        if error is not None:
            raise Finished(error)

    def _reopen(self, state: bytes | None, from_the_start: bool) -> None:
        if from_the_start:
            torch_internals.seed_datapipe(self._dataset, self.shared_seed)
        dataset_state, iterator_state = (None, None) if state is None else pickle.loads(state)
        if dataset_state is not None:
            before = Attributes(self._dataset)
            self._dataset.load_state_dict(*dataset_state)
            self._loaded.append(before.changes())
        self.open()
        if iterator_state is not None:
            self._items.load_state_dict(*iterator_state)  # type: ignore[union-attr]

    def load(self, state: bytes) -> bool:
        """Load a state into the dataset that `unload_state` won't undo. False if loading raises."""
        return self._heartbeat.attempt_aside(lambda: self._dataset.load_state_dict(*pickle.loads(state)[0]))[1] is None

    def attributes(self) -> Attributes:
        return Attributes(self._dataset)

    def counts(self) -> Counts:
        return read_counts(self._dataset)

    def set_counts(self, counts: Counts) -> None:
        write_counts(self._dataset, counts)

    def state(self, of_iterator: bool = True) -> bytes | None:
        """The pickled `state_dict`s of the dataset and the iterator, or None if they can't be had."""
        holders: tuple[Any, Any] = (self._dataset, self._items if of_iterator else None)
        if not of_iterator and not has_state(self._dataset):
            return None

        def save() -> bytes:
            return pickle.dumps([(each.state_dict(),) if has_state(each) else None for each in holders])

        state: bytes | None = self._heartbeat.attempt_aside(save)[0]
        return state

    def pull(self, phase: Phase, position: int = 0) -> Slot | None:
        """The next position, or None at the end of the data."""
        heartbeat = self._heartbeat
        heartbeat.beat(phase, position)
        item, error = heartbeat.attempt(next, self._items, _END)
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
        if item is None and self._none_is_fault:
            return Slot.of_failure(failures.of_none())
        if not self.has_yielded:
            self.has_yielded = True
            generators.current.held.find()  # the dataset may have made some on first use
            heartbeat.show_passed(1)
        return Slot(item)


def _codes_of(error: BaseException) -> list[Any]:
    """The code of each frame in the error's traceback, outermost first, without that of `Heartbeat.attempt`."""
    return [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


def _killed_a_generator(error: BaseException) -> bool:
    """Whether the error ended a generator inside a thin wrapper such as `chain`, losing its remaining items."""
    for code in _codes_of(error):
        if code.co_flags & inspect.CO_GENERATOR:
            return True
        if code.co_name != "__next__":
            return False
    return False


def _may_have_ended(items: Any, error: BaseException) -> bool:
    """Whether this error may have ended the iterator early. `islice`, for one, stops at any error."""
    if any(code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>" for code in _codes_of(error)):
        return True
    return type(items) is not map and not inspect.isfunction(getattr(type(items), "__next__", None))
