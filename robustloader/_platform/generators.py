"""Snapshots of the three global generators: `random`, `numpy.random` and torch's.

A snapshot is taken for every batch, and `numpy.random.get_state()` alone costs as much as a small batch. So the two
Mersenne Twisters are read straight from memory, at offsets found by searching scratch generators for known states.
If that search fails, the public getters are used. States are always restored through the public setters.
"""

from __future__ import annotations

import contextlib
import ctypes
import random
import struct
import sys
from typing import Any, Callable, Iterator

import numpy as np
import torch

from .._core.rng_state import RngState

_PYTHON_LAYOUT = struct.Struct("i624I")  # position, then words
_NUMPY_LAYOUT = struct.Struct("624Ii")  # words, then position
_GAUSSIAN_LAYOUT = struct.Struct("id")  # whether one is cached, and its value
_SAMPLES_WITH_ALL_TRACKED = 16  # before it is known which generators the dataset uses


def capture() -> RngState:
    torch_state = torch.default_generator.get_state()
    torch_bytes = ctypes.string_at(torch_state.data_ptr(), torch_state.numel())
    return RngState((_read_python(), _read_numpy(), torch_bytes))


class Tracker:
    """Notes the state before each sample of a batch. To be cheap, it reads only the generators that are in use."""

    def __init__(self) -> None:
        self._start: RngState | None = None
        self._in_use = self._tracked = (False, False, False)
        self._marks = 0  # taken in the first batch
        self.read: Callable[[], Any] | None = None  # gives a mark; None if no generator is in use

    def begin_batch(self, start: RngState) -> None:
        earlier, self._start = self._start, start
        if earlier is None:
            self._tracked, self.read = (True, True, True), self._read_in_first_batch
        elif self._marks or (earlier is not start and earlier != start):
            self._marks = 0
            self._track_those_used(earlier, start)

    def _track_those_used(self, earlier: RngState, later: RngState) -> None:
        self._in_use = _each_of(used or old != new for used, old, new in zip(self._in_use, earlier, later))
        self._tracked = self._in_use
        self.read = self._read if any(self._tracked) else None

    def _read_in_first_batch(self) -> Any:
        self._marks += 1
        if self._marks == _SAMPLES_WITH_ALL_TRACKED and self._start is not None:
            self._track_those_used(self._start, capture())
        return self._read()

    def _read(self) -> Any:
        python, numpy, pytorch = self._tracked
        return python and _read_python(), numpy and _read_numpy(), pytorch and torch.default_generator.get_state()

    def state_at(self, mark: Any) -> RngState | None:
        """The full state at `mark`, or None if an untracked generator has been used since the batch began."""
        assert self._start is not None
        if any(not tracked and old != new for tracked, old, new in zip(self._tracked, self._start, capture())):
            return None
        python, numpy, tensor = mark or (None, None, None)
        pytorch = isinstance(tensor, torch.Tensor) and ctypes.string_at(tensor.data_ptr(), tensor.numel())
        return RngState((python or self._start[0], numpy or self._start[1], pytorch or self._start[2]))


def _each_of(flags: Iterator[bool]) -> tuple[bool, bool, bool]:
    return next(flags), next(flags), next(flags)


def restore(state: RngState) -> None:
    python_state, numpy_state, torch_bytes = state
    random.setstate(_python_state(python_state))
    np.random.set_state(_numpy_state(numpy_state))
    torch.default_generator.set_state(torch.frombuffer(bytearray(torch_bytes), dtype=torch.uint8))


def spell_out(state: RngState) -> tuple[Any, Any, torch.Tensor]:
    """The state in the three libraries' own formats, which are portable between machines."""
    numpy_state = _numpy_state(state[1])
    if isinstance(numpy_state, tuple):
        name, words, position, cached, gaussian = numpy_state
        inner = {"key": words, "pos": position}
        numpy_state = {"bit_generator": name, "state": inner, "has_gauss": cached, "gauss": gaussian}
    return _python_state(state[0]), numpy_state, torch.frombuffer(bytearray(state[2]), dtype=torch.uint8).clone()


def seed(*entropy: int) -> None:
    """Seed all three. Unlike `torch.manual_seed`, this leaves a trainer's GPU generators alone."""
    words = np.random.SeedSequence([part % 2**64 for part in entropy]).generate_state(3).tolist()
    random.seed(words[0])
    np.random.seed(words[1])
    torch.default_generator.manual_seed(words[2])


def derive_seed(*entropy: int) -> int:
    """In the range of torch's seeds for workers."""
    return int(np.random.SeedSequence([part % 2**64 for part in entropy]).generate_state(1, np.uint64)[0]) >> 1


def branch(number: int) -> None:
    """Reseed all three generators from their current state and `number`."""
    from_torch = torch.empty((), dtype=torch.int64, device="cpu").random_()
    seed(number, random.getrandbits(64), int(np.random.randint(2**31)), int(from_torch))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)


def _python_state(saved: Any) -> Any:
    if not isinstance(saved[0], bytes):
        return saved
    position, *words = _PYTHON_LAYOUT.unpack(saved[0])
    return random.Random.VERSION, (*words, position), saved[1]


def _numpy_state(saved: Any) -> Any:
    if not isinstance(saved[0], bytes):
        return saved[0].state
    *words, position = _NUMPY_LAYOUT.unpack(saved[0])
    return ("MT19937", np.array(words, np.uint32), position, *_GAUSSIAN_LAYOUT.unpack(saved[1]))


class _PublicNumpyState:
    """Makes numpy's public state comparable with `==`, which the arrays in it otherwise prevent."""

    def __init__(self) -> None:
        self.state = np.random.get_state(legacy=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PublicNumpyState) and _listed(self.state) == _listed(other.state)


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _listed(part) for name, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _window(address: int, layout: struct.Struct) -> Any:
    return (ctypes.c_char * layout.size).from_address(address)


def _offset_in(owner: object, size: int, planted: bytes) -> int:
    return ctypes.string_at(id(owner), size).index(planted)


def _python_reader() -> Callable[[], Any]:
    scratch = random.Random(1)
    scratch.random()
    *words, position = scratch.getstate()[1]
    size = random.Random.__base__.__basicsize__  # type: ignore[union-attr]
    offset = _offset_in(scratch, size, _PYTHON_LAYOUT.pack(position, *words))
    generator = vars(random)["_inst"]
    window = _window(id(generator) + offset, _PYTHON_LAYOUT)
    return lambda: (window.raw, generator.gauss_next)


def _numpy_reader() -> Callable[[], Any]:
    scratch: Any = np.random.RandomState(1)
    scratch.normal()
    _, words, position, cached, gaussian = scratch.get_state()
    planted = _NUMPY_LAYOUT.pack(*words, position)
    if _window(scratch._bit_generator.ctypes.state_address, _NUMPY_LAYOUT).raw != planted:
        raise ValueError("numpy lays its state out in another way")
    offset = _offset_in(scratch, type(scratch).__basicsize__, _GAUSSIAN_LAYOUT.pack(cached, gaussian))
    generator = vars(np.random.mtrand)["_rand"]
    twister = generator._bit_generator
    if type(twister) is not np.random.MT19937:
        raise ValueError("the global bit generator was replaced")
    state = _window(twister.ctypes.state_address, _NUMPY_LAYOUT)
    cache = _window(id(generator) + offset, _GAUSSIAN_LAYOUT)
    return lambda: (state.raw, cache.raw) if generator._bit_generator is twister else (_PublicNumpyState(),)


def _reader(fast: Callable[[], Callable[[], Any]], public: Callable[[], Any]) -> Callable[[], Any]:
    if sys.implementation.name == "cpython":  # where id() is an address
        with contextlib.suppress(ValueError, AttributeError, KeyError):
            return fast()
    return public


_read_python = _reader(_python_reader, random.getstate)
_read_numpy = _reader(_numpy_reader, lambda: (_PublicNumpyState(),))
