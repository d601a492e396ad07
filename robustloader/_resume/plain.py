"""Values in the forms that `torch.load(weights_only=True)` accepts, and back."""

from __future__ import annotations

import random
from typing import Any, Callable

import numpy as np
import torch

from .._platform import generators
from .._platform.generator_states import HELD, KINDS, HeldStates, RngState, bytes_of

_NUMPY = "robustloader.numpy"
_NUMBERS_AND_TEXT = frozenset({int, float, str})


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


def plain_state(state: Any) -> Any:
    """A user's `state_dict`, with numpy's arrays and numbers as tensors. Other objects are left as they are."""
    if (type(state) is np.ndarray or isinstance(state, (np.number, np.bool_))) and state.dtype.kind in "biufc":
        content = torch.from_numpy(np.array(state, order="C").reshape(-1).view(np.uint8))
        return {_NUMPY: [content, state.dtype.str, list(state.shape) if type(state) is np.ndarray else None]}
    return _with_parts(state, plain_state)


def state_from(plain: Any) -> Any:
    if type(plain) is dict and _NUMPY in plain:
        content, dtype, shape = plain[_NUMPY]
        values = content.cpu().numpy().view(dtype).copy()
        return values[0] if shape is None else values.reshape(shape)
    return _with_parts(plain, state_from)


def _with_parts(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {name: convert(part) for name, part in value.items()}
    if type(value) in (list, tuple) and not _NUMBERS_AND_TEXT.issuperset(map(type, value)):
        return type(value)(map(convert, value))
    return value


def _words(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))


def plain_rng(state: RngState | None) -> dict[str, Any] | None:
    if state is None:
        return None
    (version, words, gaussian), numpy_state, torch_state = generators.spell_out(state)
    plain = {"random": [version, _words(words), gaussian], "numpy": numpy_state, "torch": torch_state}
    if state[HELD]:
        plain["held"] = plain_held(state[HELD])
    return plain


def plain_held(states: HeldStates) -> list[list[Any]]:
    return [[path, kind, KINDS[kind].spell_out(each)] for path, kind, each in states]


def held_from(plain: list[list[Any]]) -> HeldStates:
    return tuple((path, kind, bytes_of(each.cpu()) if kind == "torch" else each) for path, kind, each in plain)


def rng_from(plain: dict[str, Any] | None) -> Any:
    if plain is None:
        return None
    version, words, gaussian = plain["random"]
    with generators.preserved():
        random.setstate((version, tuple(words.tolist()), gaussian))
        np.random.set_state(plain["numpy"])
        torch.default_generator.set_state(plain["torch"].cpu())
        return (*generators.capture()[:HELD], held_from(plain.get("held", [])))
