"""Values in the forms that `torch.load(weights_only=True)` accepts, and back."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from ..._core.rng_state import RngState
from ..._platform import generators


class NotPlain(ValueError):
    pass


def plain_key(key: Any) -> Any:
    """A plain value that names the same sample. Raises NotPlain if there is none."""
    if key is None or type(key) in (bool, int, float, str):
        return key
    if isinstance(key, (np.generic, np.ndarray, torch.Tensor)):
        return plain_key(key.tolist())
    if isinstance(key, (list, tuple)):
        parts = [plain_key(part) for part in key]
        return parts if isinstance(key, list) else tuple(parts)
    if type(key) is dict:
        return {plain_key(name): plain_key(part) for name, part in key.items()}
    raise NotPlain


def _words(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))


def _plain_numpy(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain_numpy(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def plain_rng(state: RngState | None) -> dict[str, Any] | None:
    if state is None:
        return None
    (version, words, gaussian), numpy_state, torch_state = generators.spell_out(state)
    return {"random": [version, _words(words), gaussian], "numpy": _plain_numpy(numpy_state), "torch": torch_state}


def rng_from(plain: dict[str, Any] | None) -> Any:
    if plain is None:
        return None
    version, words, gaussian = plain["random"]
    with generators.preserved():
        random.setstate((version, tuple(words.tolist()), gaussian))
        np.random.set_state(plain["numpy"])
        torch.default_generator.set_state(plain["torch"].cpu())
        return generators.capture()


GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _plain_numpy(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        generator.setstate((state[0], tuple(state[1]), state[2]))
