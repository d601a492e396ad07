"""The trainer's part of `seeding="sample"`. A worker's is in `_sources/keyed/loading.py`."""

from __future__ import annotations

import pickle
import zlib
from typing import Any, Iterator

from .._core.jobs import Seeds
from .._platform import generators, torch_internals
from .._sources.sampling import distributed_sampler_of


class SampleSeeding:
    """For one epoch. `skipped` counts the samples, of all ranks, that were loaded before the epoch was shared anew."""

    def __init__(self, epoch_seed: int, index_sampler: Any, skipped: int = 0) -> None:
        sampler = distributed_sampler_of(index_sampler)
        self._follows_keys = sampler is None and torch_internals.world_size() > 1
        if sampler is None:
            self._seed, self._first, self._stride = generators.derive_seed(epoch_seed, 0), 0, 1
        else:
            self._seed, self._first, self._stride = epoch_seed, skipped + sampler.rank, sampler.num_replicas
        self._samplers_seeds: dict[int, int] | None = None  # for each global generator that the sampler draws from

    def seeds_for(self, keys_before: int) -> Seeds:
        """Ranks that were seeded alike get the same numbers only for the same keys, as replicas must."""
        return self._seed, self._first + keys_before * self._stride, self._stride, self._follows_keys

    def next_from(self, sampler: Iterator[Any], end: Any) -> Any:
        """The sampler's next keys.

        The first are drawn at `iter()`. When the later ones are drawn depends on the number of workers, so these get
        random numbers of their own and leave the trainer's alone.
        """
        seeds = self._samplers_seeds
        if seeds is None:
            before, self._samplers_seeds = generators.capture(), {}
            keys = next(sampler, end)
            # From each generator's own state, so that ranks which agree on one still do.
            for number, (old, new) in enumerate(zip(before[: len(generators.GLOBALS)], generators.capture())):
                if old != new:
                    self._samplers_seeds[number] = zlib.crc32(pickle.dumps(new, 4)) << 16
            return keys
        if not seeds:
            return next(sampler, end)
        trainers = generators.capture()
        try:
            for number in seeds:
                seeds[number] += 1
                kind, generator = generators.GLOBALS[number]
                kind.reseed(generator, seeds[number])
            return next(sampler, end)
        finally:
            generators.restore_globals(trainers, seeds)
