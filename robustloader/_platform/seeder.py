"""Seeding every generator from a number, fast enough to do before each sample."""

from __future__ import annotations

import zlib
from typing import Any, Callable

from . import generators
from .generator_states import KINDS, quick_python_seeder

# The twisters keep 32 bits of a seed. An odd step gives each number of an epoch different ones, where a hash would
# give some samples the same.
_STEP = 0x9E3779B97F4A7C15
_MASK = (1 << 64) - 1


class Seeder:
    """Each generator has its own series of seeds, since numpy's and torch's give the same numbers from the same one."""

    def __init__(self) -> None:
        self._twins: dict[str, str] = {}
        (_, python), *others = generators.GLOBALS
        self._reseeds = [quick_python_seeder(python), *(kind.reseed for kind, _ in others)]
        self._seed: int | None = None
        self._found: object = None
        self._globals: list[tuple[Callable[[Any, int], Any], Any, int]] = []
        self._held: list[tuple[Any, int]] = []

    def look_for_twins(self) -> bool:
        """Generators that have the same state now get the same seeds from now on. Returns whether any has changed."""
        twins = {path: first for path, first in generators.current.held.twins().items() if path != first}
        is_news = not twins.items() <= self._twins.items()
        self._twins, self._seed = {**self._twins, **twins}, None
        return is_news

    def begin(self, seed: int) -> None:
        """Call before each batch: the epoch, or the generators that the dataset holds, may have changed."""
        found = generators.current.held.found
        if seed == self._seed and found is self._found:
            return
        self._seed, self._found = seed, found
        self._globals = [
            (self._reseeds[number], generator, generators.derive_seed(seed, number))
            for number, (_, generator) in enumerate(generators.GLOBALS)
        ]
        names = [self._twins.get(held.path, held.path).encode(errors="backslashreplace") for held in found]
        self._held = [(held, generators.derive_seed(seed, 3, zlib.crc32(name))) for held, name in zip(found, names)]

    def seed(self, number: int) -> None:
        step = number * _STEP
        for reseed, generator, first in self._globals:
            reseed(generator, (first + step) & _MASK)
        for held, first in self._held:
            held.follow()
            KINDS[held.kind].reseed(held.generator, (first + step) & _MASK)
