"""Reading and setting the state of one random generator: `random.Random`, numpy's two kinds, or `torch.Generator`.

States are read for every batch, and `RandomState.get_state()` alone costs as much as a small batch. So the two
Mersenne Twisters are read straight from memory, at offsets found by searching scratch generators for known states.
If that search fails, the public getters are used. The global ones are written back the same way. No method of a
subclass is ever called.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import random
import struct
import sys
from typing import Any, Callable, NamedTuple, NewType, Tuple

import numpy as np
import torch

_WORDS = 624
_PYTHON_LAYOUT = struct.Struct("i624I")  # position, then words
_NUMPY_LAYOUT = struct.Struct("624Ii")  # words, then position
_GAUSSIAN_LAYOUT = struct.Struct("id")  # whether one is cached, and its value
_LOW_128_BITS = (1 << 128) - 1
_RandomState: Any = np.random.RandomState
_Generator: Any = np.random.Generator

Reader = Callable[[], Any]
# The states of `random`, `numpy.random` and torch's generator, then `HeldStates`.
RngState = NewType("RngState", Tuple[Any, ...])
HELD = 3
# The path, kind and state of each generator that the dataset holds.
HeldStates = Tuple[Tuple[str, str, Any], ...]


class Kind(NamedTuple):
    """A reader gives a state that is cheap and can be compared with `==`.

    `spell_out` turns that into the library's own format, in plain values, which is portable between machines.
    """

    base: type
    make_reader: Callable[[Any], Reader]
    spell_out: Callable[[Any], Any]
    set_state: Callable[[Any, Any], None]  # takes a spelled-out state
    reseed: Callable[[Any, int], Any]


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _listed(part) for name, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _window(address: int, layout: struct.Struct) -> Any:
    return (ctypes.c_char * layout.size).from_address(address)


def _offset_in(owner: object, size: int, planted: bytes) -> int:
    """-1 if it isn't found. Only in CPython is id() an address."""
    return ctypes.string_at(id(owner), size).find(planted) if sys.implementation.name == "cpython" else -1


# random.Random


@functools.lru_cache(maxsize=None)
def _python_offset() -> int:
    scratch = random.Random(1)
    scratch.random()
    *words, position = scratch.getstate()[1]
    size = random.Random.__base__.__basicsize__  # type: ignore[union-attr]
    return _offset_in(scratch, size, _PYTHON_LAYOUT.pack(position, *words))


def _python_reader(generator: Any) -> Reader:
    if _python_offset() < 0:
        return lambda: random.Random.getstate(generator)
    window = _window(id(generator) + _python_offset(), _PYTHON_LAYOUT)
    return lambda: (window.raw, vars(generator).get("gauss_next"))


def _spell_out_python(state: Any) -> Any:
    if not isinstance(state[0], bytes):
        return state
    position, *words = _PYTHON_LAYOUT.unpack(state[0])
    return random.Random.VERSION, (*words, position), state[1]


def restore_python(generator: Any, state: Any) -> None:
    """Takes a reader's state. One that came straight from memory goes back that way."""
    if isinstance(state[0], bytes) and _python_offset() >= 0:
        _window(id(generator) + _python_offset(), _PYTHON_LAYOUT).raw, generator.gauss_next = state
    else:
        _set_python(generator, _spell_out_python(state))


def _set_python(generator: Any, state: Any) -> None:
    random.Random.setstate(generator, (state[0], tuple(state[1]), state[2]))


# numpy.random.RandomState


@functools.lru_cache(maxsize=None)
def _gaussian_offset() -> int:
    scratch = _RandomState(1)
    scratch.normal()
    _, words, position, cached, gaussian = scratch.get_state()
    address = getattr(scratch, "_bit_generator", np.random.MT19937()).ctypes.state_address
    if _window(address, _NUMPY_LAYOUT).raw != _NUMPY_LAYOUT.pack(*words, position):
        return -1
    return _offset_in(scratch, _RandomState.__basicsize__, _GAUSSIAN_LAYOUT.pack(cached, gaussian))


def _legacy_reader(generator: Any) -> Reader:
    def read_publicly() -> Any:
        return _listed(_RandomState.get_state(generator, legacy=False))

    if _gaussian_offset() < 0 or type(twister := generator._bit_generator) is not np.random.MT19937:
        return read_publicly
    state = _window(twister.ctypes.state_address, _NUMPY_LAYOUT)
    cache = _window(id(generator) + _gaussian_offset(), _GAUSSIAN_LAYOUT)
    return lambda: (state.raw, cache.raw) if generator._bit_generator is twister else read_publicly()


def _spell_out_legacy(state: Any) -> Any:
    if isinstance(state, dict):
        return state
    *words, position = _NUMPY_LAYOUT.unpack(state[0])
    cached, gaussian = _GAUSSIAN_LAYOUT.unpack(state[1])
    inner = {"key": words, "pos": position}
    return {"bit_generator": "MT19937", "state": inner, "has_gauss": cached, "gauss": gaussian}


def restore_legacy(generator: Any, state: Any) -> None:
    """As `restore_python`."""
    if isinstance(state, tuple) and _gaussian_offset() >= 0 and type(generator._bit_generator) is np.random.MT19937:
        _window(generator._bit_generator.ctypes.state_address, _NUMPY_LAYOUT).raw = state[0]
        _window(id(generator) + _gaussian_offset(), _GAUSSIAN_LAYOUT).raw = state[1]
    else:
        _RandomState.set_state(generator, _spell_out_legacy(state))


def _reseed_legacy(generator: Any, seed: int) -> None:
    source = type(generator._bit_generator)
    if source is np.random.MT19937:
        _RandomState.seed(generator, seed & 0xFFFFFFFF)
    else:
        _RandomState.set_state(generator, _RandomState(source(seed)).get_state(legacy=False))


def quick_python_seeder(generator: Any) -> Callable[[Any, int], None]:
    """A `reseed` for this one `random.Random`, at half the cost: it gets the words with which numpy seeds a twister."""
    scratch = _RandomState(0)

    def through_setters(_: Any, seed: int) -> None:
        scratch.seed(seed & 0xFFFFFFFF)
        _set_python(generator, (random.Random.VERSION, (*scratch.get_state()[1].tolist(), _WORDS), None))

    if _python_offset() < 0 or _gaussian_offset() < 0:
        return through_setters
    source = (
        memoryview(_window(scratch._bit_generator.ctypes.state_address, _NUMPY_LAYOUT)).cast("B").cast("I")[:_WORDS]
    )
    target = memoryview(_window(id(generator) + _python_offset(), _PYTHON_LAYOUT)).cast("B").cast("I")

    def through_memory(_: Any, seed: int) -> None:
        scratch.seed(seed & 0xFFFFFFFF)
        target[0], target[1:], generator.gauss_next = _WORDS, source, None

    return through_memory


# numpy.random.Generator


def _numpy_reader(generator: Any) -> Reader:
    return lambda: _listed(generator.bit_generator.state)


def _set_numpy(generator: Any, state: Any) -> None:
    generator.bit_generator.state = state


def _reseed_numpy(generator: Any, seed: int) -> None:
    source = type(generator.bit_generator)
    if source is np.random.PCG64:  # the default. Making a new one takes five times as long.
        bits = int.from_bytes(hashlib.blake2s(seed.to_bytes(16, "little")).digest(), "little")
        inner = {"state": bits >> 128, "inc": bits & _LOW_128_BITS | 1}
        generator.bit_generator.state = {"bit_generator": "PCG64", "state": inner, "has_uint32": 0, "uinteger": 0}
    else:
        _set_numpy(generator, source(seed).state)


# torch.Generator


def bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _torch_reader(generator: Any) -> Reader:
    return lambda: bytes_of(torch.Generator.get_state(generator))


def _spell_out_torch(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8).clone()


def restore_torch(generator: Any, state: bytes) -> None:
    _set_torch(generator, _spell_out_torch(state))


def _set_torch(generator: Any, state: torch.Tensor) -> None:
    torch.Generator.set_state(generator, state.cpu())


# These names are saved in loader states.
KINDS = {
    "random": Kind(random.Random, _python_reader, _spell_out_python, _set_python, random.Random.seed),
    "numpy legacy": Kind(_RandomState, _legacy_reader, _spell_out_legacy, _RandomState.set_state, _reseed_legacy),
    "numpy": Kind(_Generator, _numpy_reader, dict, _set_numpy, _reseed_numpy),
    "torch": Kind(torch.Generator, _torch_reader, _spell_out_torch, _set_torch, torch.Generator.manual_seed),
}
GENERATOR_TYPES = tuple(kind.base for kind in KINDS.values())


def kind_of(value: Any) -> str | None:
    """None for anything but a generator that has a state."""
    if not issubclass(type(value), GENERATOR_TYPES) or issubclass(type(value), random.SystemRandom):
        return None
    return next(name for name, kind in KINDS.items() if issubclass(type(value), kind.base))


def get_state(generator: Any) -> Any:
    """The spelled-out state, or None if it has none."""
    name = kind_of(generator)
    return name and KINDS[name].spell_out(KINDS[name].make_reader(generator)())


def generator_for(state: Any) -> Any:
    """A new generator of the kind that has such a spelled-out state, or None."""
    if not isinstance(state, dict):
        return None if state is None else torch.Generator() if isinstance(state, torch.Tensor) else random.Random()
    source = getattr(np.random, state["bit_generator"], None)
    return source and (_RandomState if "has_gauss" in state else _Generator)(source())


def set_state(generator: Any, state: Any) -> None:
    if (name := kind_of(generator)) is not None and state is not None:
        KINDS[name].set_state(generator, state)
