"""A stream's dataset and its iterator: opening one, saving and loading their states, and pulling an item."""

from __future__ import annotations

import dis
import functools
import inspect
import pickle
import traceback
from types import CodeType, GeneratorType
from typing import Any, Iterator

from ..._faults.records import Failure, Phase
from ..._platform import generators, torch_internals
from .. import failures, files, libraries
from ..counters import read_counts, read_lists, write_counts
from ..dataset_state import Assignment, Attributes, are_equal, has_state
from ..fingerprint import fingerprint
from ..heartbeat import Heartbeat, Signal
from ..stream_history import RAISED, EpochState

_END = object()
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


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


class Finished(Signal):
    """The iterator raised, and can't go on."""

    def __init__(self, error: BaseException, was_earlier: bool = False) -> None:
        self.failure = failures.from_error("error", error)
        self.was_earlier = was_earlier  # it seemed to go on after this error, and then ended


class Cursor:
    def __init__(self, dataset: Any, adapter: Any, heartbeat: Heartbeat, none_is_fault: bool) -> None:
        """An `adapter` is iterated in place of the dataset, and has a state that needs no check."""
        self._dataset = dataset
        self.adapter = adapter
        self._source = dataset if adapter is None else adapter
        self._none_is_fault = none_is_fault
        self._heartbeat = heartbeat
        self._items: Iterator[Any] | None = None
        self._doubt: BaseException | None = None  # an error that may have ended the iterator
        self._is_finished = False  # it is certain to have
        self._loaded: list[Assignment] = []  # what `load_state_dict` has set
        self._first_counts = {**read_counts(dataset), **read_lists(dataset)}
        self.shared_seed: int | None = None
        self.has_yielded = False  # in this process
        self.is_spent = False  # `iter()` returned the same iterator, not reset, so the stream can't start over
        self.is_stateful = has_state(self._source)

    # Iterators

    @property
    def never_ends(self) -> bool:
        return never_ends(self._items)

    def local_integers(self) -> dict[str, int]:
        return local_integers(self._items)

    def open(self) -> None:
        """Open a new iterator. Unlike `reopen`, this lets errors propagate."""
        self._doubt, self._is_finished = None, False
        if self.is_stateful:
            self._heartbeat.show_hang_limit()
        fields = dict(getattr(self._items, "__dict__", {}))
        items = iter(self._source)
        was_reset = any(fields.get(name, _END) is not value for name, value in getattr(items, "__dict__", {}).items())
        self.is_spent = items is self._items and not was_reset and not has_state(items)
        self._items = items
        if has_state(items):
            self.is_stateful = True
            self._heartbeat.show_hang_limit()

    def reopen(self, state: bytes | None = None, from_the_start: bool = False, past_buffers: bool = False) -> None:
        # Opening the first iterator counts as starting, so it gets the longer start-up time limit.
        self._heartbeat.beat(Phase.STARTING if self._items is None else Phase.CONTROL)
        _, error = self._heartbeat.attempt(self._reopen, state, from_the_start, past_buffers)
        if error is not None:
            self._doubt, self._is_finished = error, True
            raise Finished(error)

    def _reopen(self, state: bytes | None, from_the_start: bool, past_buffers: bool) -> None:
        if from_the_start:
            torch_internals.seed_datapipe(self._dataset, self.shared_seed)
        own_state, iterator_state = (None, None) if state is None else pickle.loads(state)
        if own_state is not None:
            self._load(self._source, own_state[0], past_buffers)
        self.open()
        if iterator_state is not None:
            self._items.load_state_dict(*iterator_state)  # type: ignore[union-attr]

    def close(self) -> None:
        """Drop the iterator now, since its `finally` may change the dataset."""
        if inspect.isgenerator(self._items):
            self._heartbeat.attempt_aside(self._items.close)

    def drop(self) -> None:
        """Let go of the iterator, as torch does. Its `finally` runs unless the dataset has kept it."""
        self._items = self._doubt = None

    def pull(self, phase: Phase, position: int = 0) -> Slot | None:
        """The next position, or None at the end of the data. Raises Finished."""
        heartbeat = self._heartbeat
        heartbeat.beat(phase, position)
        if self._is_finished and self._doubt is not None:
            raise Finished(self._doubt)
        item, error = heartbeat.attempt(next, self._items, _END)
        if error is not None:
            if _killed_a_generator(error) or inspect.isgenerator(self._items):
                self._doubt, self._is_finished = error, True
                raise Finished(error)
            self._doubt = error if _may_have_ended(self._items, error) else None
            return Slot.of_failure(failures.from_error("error", error))
        if item is _END:
            if self._doubt is not None:
                raise Finished(self._doubt, was_earlier=True)
            return None
        self._doubt = None
        if item is None and self._none_is_fault:
            return Slot.of_failure(failures.of_none())
        if not self.has_yielded:
            self.has_yielded = True
            generators.current.held.find()  # the dataset may have made some on first use
            heartbeat.show_passed(1)
        return Slot(item)

    # States

    def state(self) -> bytes | None:
        """The pickled `state_dict`s of the dataset and the iterator, or None if they can't be had."""
        return self._states_of(self._source, self._items)

    def _states_of(self, *holders: Any) -> bytes | None:
        def save() -> bytes:
            return pickle.dumps([(each.state_dict(),) if has_state(each) else None for each in holders])

        state: bytes | None = self._heartbeat.attempt_aside(save)[0]
        return state

    def _own_state(self) -> bytes | None:
        with generators.preserved():
            return self._states_of(self._dataset, None) if has_state(self._dataset) else None

    def _shows(self, state: bytes | None) -> bool:
        own = self._own_state()
        return own == state or (own is not None and state is not None and are_equal(*map(pickle.loads, (own, state))))

    def _load(self, holder: Any, state: Any, past_buffers: bool = False) -> None:
        before = Attributes(holder) if holder is self._dataset else None
        holder.load_state_dict(state)
        if before is not None:
            libraries.adjust_loaded_states([holder, *before.values()], past_buffers, self._heartbeat.in_worker)
            self._loaded += before.changes()

    def unload_state(self) -> None:
        """End the force of a loaded state, which in Hugging Face's and other datasets would start each epoch midway.

        That is in the attributes which `load_state_dict` set and `state_dict` doesn't show.
        """
        state = self._own_state() if self._loaded else None
        while self._loaded:
            change = self._loaded.pop()
            if change.undo() and not self._shows(state):
                change.redo()

    def epoch_state(self, with_state: bool = True) -> EpochState:
        self._heartbeat.beat(Phase.BATCH)
        present = {**read_counts(self._dataset), **read_lists(self._dataset)}
        counts = {path: now for path, now in present.items() if self._first_counts.get(path) != now}
        return EpochState(self._own_state() if with_state else None, counts)

    def _changed_lists(self, saved: EpochState) -> list[int]:
        """For each list that is not as it was then, how much longer it is."""
        then = {**self._first_counts, **saved.counts}
        lists = read_lists(self._dataset).items()
        return [(now >> 32) - (then[path] >> 32) for path, now in lists if then.get(path, now) != now]

    def has_used_up(self, saved: EpochState) -> bool:
        return any(growth < 0 for growth in self._changed_lists(saved))

    def has_another_order(self, saved: EpochState) -> bool:
        return 0 in self._changed_lists(saved)

    def go_back_to(self, saved: EpochState, with_counts: bool) -> None:
        """Make the dataset as it was between two epochs. Only a worker's own copy may be given the numbers."""
        self.close()
        self.unload_state()
        if with_counts:
            write_counts(self._dataset, {**self._first_counts, **saved.counts})
        if saved.state is not None and not self._shows(saved.state):
            with generators.preserved():
                self._heartbeat.attempt_aside(lambda: self._load(self._dataset, *pickle.loads(saved.state or b"")[0]))
            self.unload_state()


def _codes_of(error: BaseException) -> list[Any]:
    """The code of each frame in the error's traceback, outermost first, without those of `Heartbeat.attempt`."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    return [code for code in codes if code is not files.recorded.__code__]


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


# Looking into a generator: proving that it never ends, and reading what it may be counting.


def never_ends(items: Any) -> bool:
    """Whether it is a generator that can't return, or is now yielding from one. False proves nothing."""
    while type(items) is GeneratorType:
        if _cannot_return(items.gi_code):
            return True
        items = items.gi_yieldfrom
    return False


def local_integers(items: Any) -> dict[str, int]:
    """Those of a generator, and of any that it is now yielding from."""
    found = {}
    while type(items) is GeneratorType and items.gi_frame is not None:
        found.update({name: value for name, value in items.gi_frame.f_locals.items() if type(value) is int})
        items = items.gi_yieldfrom
    return found


@functools.lru_cache(maxsize=256)
def _cannot_return(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    # Before Python 3.10 the code ends in `return None` even if nothing leads there.
    is_dead_end = instructions[-3].opname in ("JUMP_ABSOLUTE", "RAISE_VARARGS")
    if is_dead_end and not any(each.is_jump_target for each in instructions[-2:]):
        del instructions[-2:]
    return not any(each.opname in _RETURNS for each in instructions)
