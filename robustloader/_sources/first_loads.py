"""Delivering a sample as it first loaded, when a recovery has to load it more than once.

Datasets edit stored arrays in place (`self.boxes[i] *= scale`). A second load then gives other values,
and changes the first load's too if that shares the array.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Hashable, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from .._core.shapes import form_of
from .._faults.keys import identify, identify_all
from .._platform import generators
from .draft import duplicate
from .fingerprint import fingerprint

_MOST_BYTES = 128 << 20
_BYTES_OF_A_PART = 100
_DEEPEST = 8
_SCALARS = (type, str, bytes, int, float, type(None))


class _Held(NamedTuple):
    live: Any  # may share memory with the dataset
    intact: Any  # a copy, or `live` itself if only another load could change that
    size: int


class _Reloaded(NamedTuple):
    sample: Any  # a copy
    repeats: bool  # loads are repeatable, so this one differs from the first only by its random numbers
    edits_the_first: bool


class FirstLoads:
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load
        self._held: dict[Hashable, _Held] = {}
        self._bytes = 0
        self.second_loads_fail = False
        self._latest: Any = None  # the sample held last
        self.reference: tuple[Any, _Held] | None = None  # a key that has passed every step, held for the whole epoch

    def clear(self) -> None:
        self._held, self._bytes, self._latest, self.reference = {}, 0, None, None

    def has_any(self, keys: Sequence[Any]) -> bool:
        return bool(self._held) and not self._held.keys().isdisjoint(identify_all(keys))

    def held_form(self, sample: Any, plain_only: bool = False) -> _Held:
        """Snapshot the sample. Call this before a `collate_fn` gets it."""
        size = 0 if plain_only else _BYTES_OF_A_PART + 2 * sum(map(_size_of, _parts_of(sample)))
        return _Held(sample, duplicate(sample, plain_only=plain_only), size)

    def uncopied(self, sample: Any) -> _Held:
        """For a reference sample that no `collate_fn` or trainer will get. Edits by extra loads are undone."""
        return _Held(sample, sample, 0)

    def hold(self, key: Any, sample: Any) -> None:
        """Keep the sample until its key is next loaded for a batch, or until later samples need the room."""
        if sample is None or identify(key) in self._held:
            return
        held = self._held[identify(key)] = self.held_form(sample)
        self._bytes, self._latest = self._bytes + held.size, sample
        while self._bytes > _MOST_BYTES and len(self._held) > 1:
            self._bytes -= self._held.pop(next(iter(self._held))).size

    def note_reference(self, key: Any, held: _Held) -> None:
        """Set the reference sample, once.

        If the key was loaded out of turn, `held` wraps a copy. The entry in `_held` is then used instead, since it
        shares the dataset's memory.
        """
        self.reference = self.reference or (key, self._held.get(identify(key), held))

    def forget(self, key: Any) -> None:
        if (held := self._held.pop(identify(key), None)) is not None:
            self._bytes -= held.size

    def load(self, key: Any) -> Any:
        """Load the key for its own batch."""
        held = self._held.get(identify(key)) if self._held else None
        if held is None:
            return self._load(key)
        again = None if self.second_loads_fail else self._load_again(key, held)
        self.forget(key)
        return again.sample if again is not None and again.repeats else held.intact

    def load_instead_of(self, key: Any, spoiled: Any) -> Any:
        with unchanged(spoiled, arrays_only=True):
            return self._load(key)

    def load_out_of_turn(self, key: Any) -> Any:
        """Load the key outside its own batch. The caller may change the result."""
        held = self._find(key)
        if held is None:
            return self._load_first(key)
        again = self._load_again(key, held)
        return again.sample if again.repeats else duplicate(held.intact)

    def load_as_evidence(self, key: Any) -> Any:
        """Like `load_out_of_turn`, but returns what the storage gives now, unless loading edits the stored sample."""
        held = self._find(key)
        if held is None:
            return self._load_first(key)
        again = self._load_again(key, held)
        return duplicate(held.intact) if again.edits_the_first and not again.repeats else again.sample

    def probe(self, key: Any) -> Any:
        """Load the key only to see whether it raises or is None."""
        held = self._find(key)
        if held is None:
            return self._load_first(key)
        with self._undoing(held):
            return self._load(key)

    def loads_repeat(self) -> bool:
        """Whether the reference sample comes out the same each time, given the same random numbers."""
        assert self.reference is not None
        return self._load_again(*self.reference).repeats

    def _find(self, key: Any) -> _Held | None:
        if self.reference is not None and identify(self.reference[0]) == identify(key):
            return self.reference[1]
        return self._held.get(identify(key))

    def _undoing(self, held: _Held | None = None) -> ContextManager[None]:
        """Undo a load's edits to held samples. That includes the latest, since a dataset may reuse one buffer."""
        samples = (held and held.live, self._latest, self.reference and self.reference[1].live)
        return unchanged(tuple({id(sample): sample for sample in samples}.values()))

    def _load_first(self, key: Any) -> Any:
        with self._undoing():
            sample = self._load(key)
            self.hold(key, sample)
            return duplicate(sample)

    def _load_again(self, key: Any, held: _Held) -> _Reloaded:
        before, live_before = generators.capture(), fingerprint(held.live)
        first_digest, first_nones = fingerprint(held.intact), _nones_in(held.intact)
        with self._undoing(held):
            sample = duplicate(self._load(key))
            digest, edits_the_first = fingerprint(sample), fingerprint(held.live) != live_before
            # A first load with None for a field may be from an outage.
            if digest == first_digest or _nones_in(sample) != first_nones:
                return _Reloaded(sample, True, edits_the_first)
            with generators.preserved():
                generators.restore(before)
                return _Reloaded(sample, fingerprint(self._load(key)) == digest, edits_the_first)


def _nones_in(sample: Any) -> list[str]:
    return [name for name, form in form_of(sample).items() if form == "None"]


@contextlib.contextmanager
def unchanged(sample: Any, arrays_only: bool = False) -> Iterator[None]:
    """Undo whatever the block does to the sample's arrays and containers."""
    parts = (part for part in _parts_of(sample) if not (arrays_only and isinstance(part, (list, dict))))
    saved = [(part, part.detach().clone() if isinstance(part, torch.Tensor) else part.copy()) for part in parts]
    try:
        yield
    finally:
        for part, content in saved:
            with contextlib.suppress(Exception):  # it is read-only, so it hasn't changed
                _put_back(part, content)


def _put_back(part: Any, content: Any) -> None:
    """Write only if the content differs: the array may be a mapped file, or be in use by the trainer's autograd."""
    if isinstance(part, torch.Tensor):
        if not torch.equal(part, content):
            part.detach().copy_(content)
    elif isinstance(part, np.ndarray):
        if part.tobytes() != content.tobytes():
            part[...] = content
    elif isinstance(part, list):
        part[:] = content
    elif list(map(id, part.values())) != list(map(id, content.values())):
        part.clear()
        part.update(content)


def _parts_of(value: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays, lists and dicts in a sample, its objects' attributes included."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        yield value
    elif depth < _DEEPEST and not isinstance(value, _SCALARS):
        holder = value if isinstance(value, (dict, list, tuple)) else _attributes_of(value, depth)
        if isinstance(holder, (dict, list)):
            yield holder
        for part in holder.values() if isinstance(holder, dict) else holder:
            yield from _parts_of(part, depth + 1)


def _attributes_of(value: Any, depth: int) -> Any:
    """An object's attributes, but only near the top of the sample: deeper objects may refer to the whole dataset."""
    is_record = depth < 3 and type(value).__dictoffset__ and not callable(value)
    return vars(value) if is_record and type(vars(value)) is dict else ()


def _size_of(part: Any) -> int:
    if isinstance(part, torch.Tensor):
        return part.numel() * part.element_size()
    return int(part.nbytes) if isinstance(part, np.ndarray) else _BYTES_OF_A_PART * (1 + len(part))
