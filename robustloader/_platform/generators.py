"""Snapshots of the generators that loading uses: `random`, `numpy.random`, torch's, and the dataset's own."""

from __future__ import annotations

import contextlib
import random
import threading
import zlib
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import torch

from .generator_states import (
    HELD,
    KINDS,
    RngState,
    bytes_of,
    quick_python_seeder,
    restore_legacy,
    restore_python,
    restore_torch,
)
from .held_generators import GLOBAL_GENERATORS, HeldGenerators

_SAMPLES_WITH_ALL_TRACKED = 16  # before it is known which generators the dataset uses
GLOBALS = tuple(zip((KINDS["random"], KINDS["numpy legacy"], KINDS["torch"]), GLOBAL_GENERATORS))
_read_python, _read_numpy = (kind.make_reader(each) for kind, each in GLOBALS[:2])
_RESTORERS = (restore_python, restore_legacy, restore_torch)
_torch_state = torch.default_generator.get_state
_NONE_TRACKED, _ALL_TRACKED = (False,) * 4, (True,) * 4
# The twisters keep 32 bits of a seed. An odd step gives each number of an epoch different ones, where a hash would
# give some samples the same.
_STEP = 0x9E3779B97F4A7C15
_MASK = (1 << 64) - 1


class _Current(threading.local):
    held = HeldGenerators({})


# `current.held` has the generators of the dataset that this thread is loading from. A worker sets it once, and a loader
# with no workers sets it for each batch.
current = _Current()


def capture() -> RngState:
    held = current.held
    return RngState((_read_python(), _read_numpy(), bytes_of(_torch_state()), held.read() if held.found else ()))


def restore(state: RngState) -> None:
    restore_globals(state, range(len(GLOBALS)))
    current.held.write(state[HELD])


def restore_globals(state: RngState, numbers: Iterable[int]) -> None:
    """Restore the generators that have these places in `GLOBALS`."""
    for number in numbers:
        _RESTORERS[number](GLOBAL_GENERATORS[number], state[number])


def spell_out(state: RngState) -> list[Any]:
    """The three global states in their libraries' own formats, which are portable between machines."""
    return [kind.spell_out(part) for (kind, _), part in zip(GLOBALS, state)]


def seed(*entropy: int, held_too: bool = True) -> None:
    """Seed them all. Unlike `torch.manual_seed`, this leaves a trainer's GPU generators alone."""
    words = np.random.SeedSequence([part % 2**64 for part in entropy]).generate_state(4).tolist()
    random.seed(words[0])
    np.random.seed(words[1])
    torch.default_generator.manual_seed(words[2])
    if held_too:
        current.held.reseed(words[3])


def derive_seed(*entropy: int) -> int:
    """In the range of torch's seeds for workers."""
    return int(np.random.SeedSequence([part % 2**64 for part in entropy]).generate_state(1, np.uint64)[0]) >> 1


def branch(number: int, held_too: bool = True) -> None:
    """Reseed the generators from the current state of the global ones and `number`."""
    from_torch = torch.empty((), dtype=torch.int64, device="cpu").random_()
    seed(number, random.getrandbits(64), int(np.random.randint(2**31)), int(from_torch), held_too=held_too)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)


class Tracker:
    """Notes the state before each sample of a batch. To be cheap, it reads only the generators that are in use."""

    def __init__(self) -> None:
        self.start: RngState | None = None  # of the batch
        self._in_use: tuple[bool, ...] = _NONE_TRACKED
        self._tracked: tuple[bool, ...] = _NONE_TRACKED
        self._marks = 0  # taken in the first batch
        self.read: Callable[[], Any] | None = None  # gives a mark; None if no generator is in use

    @property
    def is_reading(self) -> bool:
        return self.read is not None

    def begin_batch(self, start: RngState) -> None:
        earlier, self.start = self.start, start
        if earlier is None:
            self._tracked, self.read = _ALL_TRACKED, self._read_in_first_batch
        elif self._marks or (earlier is not start and earlier != start):
            self._marks = 0
            self._track_those_used(earlier, start)

    def _track_those_used(self, earlier: RngState, later: RngState) -> None:
        self._tracked = self._in_use = tuple(used or old != new for used, old, new in zip(self._in_use, earlier, later))
        self.read = self._read if any(self._tracked) else None

    def _read_in_first_batch(self) -> Any:
        self._marks += 1
        if self._marks == _SAMPLES_WITH_ALL_TRACKED and self.start is not None:
            self._track_those_used(self.start, capture())
        return self._read()

    def _read(self) -> Any:
        python, numpy, pytorch, held = self._tracked
        return (
            python and _read_python(),
            numpy and _read_numpy(),
            pytorch and _torch_state(),
            held and current.held.read(),
        )

    def state_at(self, mark: Any) -> RngState | None:
        """The full state at `mark`, or None if an untracked generator has been used since the batch began."""
        assert self.start is not None
        if any(not tracked and old != new for tracked, old, new in zip(self._tracked, self.start, capture())):
            return None
        python, numpy, tensor, held = mark or _NONE_TRACKED
        parts = (python, numpy, isinstance(tensor, torch.Tensor) and bytes_of(tensor), held)
        return RngState(tuple(part or first for part, first in zip(parts, self.start)))


# Seeding every generator from a number, fast enough to do before each sample.


class Seeder:
    """Each generator has its own series of seeds, since numpy's and torch's give the same numbers from the same one."""

    def __init__(self) -> None:
        self._twins: dict[str, str] = {}
        (_, python), *others = GLOBALS
        self._reseeds = [quick_python_seeder(python), *(kind.reseed for kind, _ in others)]
        self._seed: int | None = None
        self._found: object = None
        self._globals: list[tuple[Callable[[Any, int], Any], Any, int]] = []
        self._held: list[tuple[Any, int]] = []

    def look_for_twins(self) -> bool:
        """Generators that have the same state now get the same seeds from now on. Returns whether any has changed."""
        twins = {path: first for path, first in current.held.twins().items() if path != first}
        is_news = not twins.items() <= self._twins.items()
        self._twins, self._seed = {**self._twins, **twins}, None
        return is_news

    def begin(self, seed: int) -> None:
        """Call before each batch: the epoch, or the generators that the dataset holds, may have changed."""
        found = current.held.found
        if seed == self._seed and found is self._found:
            return
        self._seed, self._found = seed, found
        self._globals = [
            (self._reseeds[number], generator, derive_seed(seed, number))
            for number, (_, generator) in enumerate(GLOBALS)
        ]
        names = [self._twins.get(held.path, held.path).encode(errors="backslashreplace") for held in found]
        self._held = [(held, derive_seed(seed, 3, zlib.crc32(name))) for held, name in zip(found, names)]

    def seed(self, number: int) -> None:
        step = number * _STEP
        for reseed, generator, first in self._globals:
            reseed(generator, (first + step) & _MASK)
        for held, first in self._held:
            held.follow()
            KINDS[held.kind].reseed(held.generator, (first + step) & _MASK)
