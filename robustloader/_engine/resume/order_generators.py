"""The generators that decide later epochs' order and seeds: the global ones, the loader's and the sampler's.

A script that seeds itself at launch has them where they were before its first epoch, and would go through the same
epochs again. Another rank's state has the right values for this rank only if the two were seeded alike.
"""

from __future__ import annotations

import pickle
import zlib
from typing import Any, Collection

import torch

from ..._core.rng_state import RngState
from ..._platform import generators
from ..._platform.generator_states import KINDS, kind_of
from .plain import rng_from
from .samplers import Sampling

GLOBAL_NAMES = ("random", "numpy", "torch")  # in the order of `generators.GLOBALS`


def _by_name(sampling: Sampling) -> dict[str, Any]:
    found = {**dict(zip(GLOBAL_NAMES, (each for _, each in generators.GLOBALS))), **sampling.generators()}
    return {name: each for name, each in found.items() if kind_of(each)}


def _checksum(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(KINDS[str(kind_of(generator))].make_reader(generator)(), 4))


def seed_marks(sampling: Sampling) -> dict[str, str]:
    """What tells how each was seeded, if taken before the loader has drawn. Only torch's remember their seed."""
    return {
        name: str(each.initial_seed() if isinstance(each, torch.Generator) else _checksum(each))
        for name, each in _by_name(sampling).items()
    }


def moved_since(before: RngState) -> set[str]:
    return {name for name, old, new in zip(GLOBAL_NAMES, before, generators.capture()) if old != new}


def restore_globals(plain: dict[str, Any], names: Collection[str]) -> None:
    generators.restore_globals(rng_from(plain), [at for at, name in enumerate(GLOBAL_NAMES) if name in names])


def move_on(sampling: Sampling, names: Collection[str], *progress: int) -> None:
    """For those whose saved state is not this rank's: take them away from the numbers that they have given before."""
    chosen = {id(each): each for name, each in _by_name(sampling).items() if name in names}
    for each in chosen.values():
        KINDS[str(kind_of(each))].reseed(each, generators.derive_seed(_checksum(each), *progress))
