"""`cloned_generator`: a generator gives the same numbers in two workers, or in two epochs.

It is one that the dataset holds, or a global one that the `worker_init_fn` of a map-style loader seeds.

Each answer has the generators' states. A generator is in use if a worker's first batches take it further along one
sequence of numbers; of a stream's, each must. That rules out one that is never drawn from, one that is seeded for each
sample, and one that shuffles a stream once, alike in every worker, before it is split. Two generators in use are clones
if the stretches of the sequence that they have covered overlap.

A stream may have to draw alike in every worker, as when a shuffle buffer comes before the split. It then seeds the
generator in the worker, so a stream's clones count only if they go on from the trainer's copy.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple, Sequence

import numpy as np

from .._fetch.answers import Batch
from .._fetch.spec import LoaderSpec
from .._fetch.tasks import Task
from .._observe.loader_state import EpochRecord
from .._platform.generator_states import HELD, KINDS, HeldStates, RngState
from .._platform.held_generators import HeldGenerators
from .._text import one_line
from .epochs import repeats

_WORKERS_WATCHED = 2
_BATCHES_WATCHED = 4
_EPOCHS_WATCHED = 4
_FARTHEST = 1 << 24  # numbers in one batch; searching that far takes about 50 ms
_NEAREST = 1 << 12
_TORCH_LAYOUT = struct.Struct("8xi12x624Q")  # how many words are left, plus one; and the words
_IN_EACH_WORKER = (
    "Pass a worker_init_fn that seeds it from torch.initial_seed(), which differs in each worker and epoch; "
    "torch.utils.data.get_worker_info().dataset is that worker's dataset. Or draw from the global generators."
)
_GLOBALS = ("Python's global generator", "numpy's global generator", "torch's global generator")
_KINDS_OF_GLOBALS = ("random", "numpy legacy", "torch")
_SEEDED_ALIKE = (
    "The worker_init_fn seeds it alike each time, so augmentation repeats. Leave that out, since the loader seeds all "
    "three global generators; or seed it from torch.initial_seed(), which differs in each worker and epoch."
)
_UNLESS_MEANT = (
    "If they must draw alike, to mix or shuffle items before each takes its share, make the generator in __iter__, and "
    "this is not reported. Otherwise: "
)


class _Stretch(NamedTuple):
    """Where a generator was after a worker's first batch, and after the last one watched."""

    kind: str
    first: Any
    last: Any
    length: int


def _twister(words: list[int], position: int) -> dict[str, Any]:
    return {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}


def _bit_generator_at(kind: str, state: Any) -> Any:
    """A numpy bit generator that gives the same raw numbers from here on. None for another library's."""
    if kind == "torch":
        left, *words = _TORCH_LAYOUT.unpack_from(state)
        state = _twister(words, len(words) + 1 - left)
    elif kind == "random":
        *words, position = KINDS[kind].spell_out(state)[1]
        state = _twister(words, position)
    else:
        state = KINDS[kind].spell_out(state)
    if not hasattr(np.random, state["bit_generator"]):
        return None
    source = getattr(np.random, state["bit_generator"])(0)
    source.state = state
    return source


def _distance(kind: str, start: Any, end: Any, farthest: int) -> int | None:
    """How many raw numbers take a generator from one state to the other, if it is `farthest` or fewer."""
    source, target = _bit_generator_at(kind, start), _bit_generator_at(kind, end)
    if source is None or type(source) is not type(target):
        return None
    if source.state["state"].get("inc") != target.state["state"].get("inc"):  # each seed gives PCG another
        return None
    wanted = target.random_raw(3)
    passed, numbers = 0, source.random_raw(_NEAREST)
    while passed <= farthest:
        for at in np.flatnonzero(numbers[:-2] == wanted[0]):
            if (numbers[at : at + 3] == wanted).all():
                return passed + int(at)
        passed += len(numbers) - 2
        numbers = np.concatenate([numbers[-2:], source.random_raw(min(passed, 1 << 16))])
    return None


def _overlap(one: _Stretch, other: _Stretch | None) -> bool:
    """Whether each of the two begins before the other ends."""
    if other is None or one.kind != other.kind:
        return False
    farthest = one.length + other.length
    return all(_distance(one.kind, a.first, b.last, farthest) for a, b in ((one, other), (other, one)))


class ClonedGenerator:
    name = "cloned_generator"

    def __init__(self, spec: LoaderSpec, record: EpochRecord, earlier: Sequence[EpochRecord]) -> None:
        self._spec, self._record, self._earlier = spec, record, earlier
        self._is_a_stream = False
        self._states: list[list[HeldStates]] = [[] for _ in range(min(max(spec.workers, 1), _WORKERS_WATCHED))]
        self._have_enough: set[int] = set()
        self._farthest = _FARTHEST
        self._reseeded: set[str] = set()

    def observe(self, task: Task) -> bool:
        worker = task.worker or 0
        self._is_a_stream |= task.progress is not None
        if self._record.number > _EPOCHS_WATCHED:
            return True
        if worker < len(self._states) and worker not in self._have_enough:
            is_batch = isinstance(task.answer, Batch)
            if is_batch:
                self._states[worker].append((*task.rng[HELD], *self._globals_in(task.rng)) if task.rng else ())
            if not is_batch or not self._states[worker][-1] or len(self._states[worker]) == _BATCHES_WATCHED:
                self._have_enough.add(worker)
        return len(self._have_enough) == len(self._states)

    def _globals_in(self, state: RngState) -> HeldStates:
        """If the script has given two epochs the same seed, it is not for the `worker_init_fn` to answer for."""
        seed = self._record.facts["seed"] = self._spec.base_seed
        is_own_seed = not self._earlier or self._earlier[-1].facts.get("seed") != seed
        is_watched = self._spec.worker_init_fn is not None and self._spec.workers and not self._is_a_stream
        return tuple(zip(_GLOBALS, _KINDS_OF_GLOBALS, state)) if is_watched and is_own_seed else ()

    def conclude(self) -> str | None:
        stretches = self._record.facts[self.name] = list(map(self._stretches_in, self._states))
        for path, stretch in stretches[0].items():
            if len(stretches) > 1 and _overlap(stretch, stretches[1].get(path)) and self._is_unmeant(path, stretch):
                if path in _GLOBALS:
                    return f"{path} gives the same numbers in workers 0 and 1. {_SEEDED_ALIKE}"
                return (
                    f"the generator {one_line(path)} gives the same numbers in workers 0 and 1, since each has a copy "
                    f"of it, so they repeat each other's augmentation. {_UNLESS_MEANT * self._is_a_stream}"
                    f"{_IN_EACH_WORKER}"
                )
        for path, stretch in stretches[0].items():
            if self._repeats_an_epoch(path, stretch):
                if path in _GLOBALS:
                    return f"{path} gives the same numbers as in the epoch before. {_SEEDED_ALIKE}"
                return f"the generator {one_line(path)} gives the same numbers as in the epoch before. " + (
                    f"Each epoch's workers start from a new copy of it, or seed it alike. {_IN_EACH_WORKER}"
                    if self._spec.workers
                    else "Seed it only once, or with a seed that includes the epoch."
                )
        return None

    def _is_unmeant(self, path: str, stretch: _Stretch) -> bool:
        return not self._is_a_stream or any(
            place == [path, stretch.kind] and _distance(stretch.kind, state, stretch.first, self._farthest) is not None
            for *place, state in HeldGenerators(self._spec.roots).read()
        )

    def _repeats_an_epoch(self, path: str, stretch: _Stretch) -> bool:
        return repeats(self.name, self._earlier, lambda facts: _overlap(stretch, facts[0].get(path)))

    def _stretches_in(self, batches: list[HeldStates]) -> dict[str, _Stretch]:
        """For the generators that are in use."""
        stretches = {}
        for path, kind, _ in batches[0] if len(batches) > 1 else ():
            states = [state for held in batches for *place, state in held if place == [path, kind]]
            if len(states) == len(batches) and (length := self._length_of(path, kind, states)):
                stretches[path] = _Stretch(kind, states[0], states[-1], length)
        return stretches

    def _length_of(self, path: str, kind: str, states: list[Any]) -> int | None:
        steps = [(before, after) for before, after in zip(states, states[1:]) if before != after]
        if path in self._reseeded or (self._is_a_stream and len(steps) < len(states) - 1):
            return None
        length = 0
        for before, after in steps:
            if (distance := _distance(kind, before, after, self._farthest)) is None:
                self._reseeded.add(path)
                self._farthest = max(self._farthest // 2, _NEAREST)  # bounds the time of all the vain searches
                return None
            length += distance
        return length
