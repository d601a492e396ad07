"""Wrapper datasets that number another dataset's samples and inject the scheduled faults."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import io
import itertools
import mmap
import os
import pickle
import random
import signal
import time
import zlib
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from ..._fetch.stream.guard import guarded
from ..._platform import generators
from .schedule import BATCH_SIZE, MOST_TUNED_WORKERS, REASONS, WORKERS, Fault, Kind
from .workload import Workload, augmented

STORAGE_DOWN = "the harness took the storage down"
_DOWN_UNTIL, _PART_DOWN_UNTIL, _LEAK_UNCHECKED = range(3)
_LONGEST_OUTAGE = 0.3
_CRASHING_DRAWS = 0.3  # of the unlucky ones; the rest raise


def shared_array(*shape: int) -> np.ndarray:
    """An array of floats that forked processes share."""
    size = int(np.prod(shape))
    return np.frombuffer(mmap.mmap(-1, 8 * size + 8), np.float64, size).reshape(shape)


class FaultInjector:
    """One rank's faults. A transient fault happens once, in whichever process reaches its sample first."""

    def __init__(
        self, faults: Sequence[Fault], at_sample: dict[int, int], workload: Workload, scratch: str, samples: int
    ) -> None:
        self._faults = faults
        self._at_sample = at_sample  # places in `faults`
        self._budget = workload.memory_budget
        self._gate = None if workload.is_builtin else os.path.join(scratch, f"gate-{os.getpid()}")
        self._missing_file = os.path.join(scratch, "unmounted", "sample")
        self._flags = shared_array(3)
        self._unlucky_draws = shared_array(len(faults))
        self._leaked: list[np.ndarray] | None = None
        self._has_loaded = shared_array(samples)
        self.first_loads = shared_array(MOST_TUNED_WORKERS)  # by worker: the samples that it was the first to load
        self.victims = shared_array(len(faults), 2)  # the pid and its parent's, once a fault has happened

    @property
    def leak_went_unchecked(self) -> bool:
        return bool(self._flags[_LEAK_UNCHECKED])

    @contextlib.contextmanager
    def gate(self, exclusive: bool = False) -> Iterator[None]:
        """A lock that keeps injected kills out of the user's code, which may be writing a file."""
        if self._gate is None:
            yield
            return
        with open(self._gate, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    def after_loading(self, number: int, drawn: float) -> bool:
        """Inject this sample's fault, if any. Returns False if the sample should become None.

        It runs after the load, so that the generators have advanced as they would in a real failure.
        """
        place = self._at_sample.get(number)
        kind = None
        if place is not None and self._faults[place].kind is Kind.UNLUCKY:
            self._fail_on_first_draw(place, drawn)
        if place is not None and (not self.victims[place, 0] or self._faults[place].kind in REASONS):
            self.victims[place] = os.getpid(), os.getppid()
            kind = self._faults[place].kind
            self._strike(kind, self._faults[place].draw)
        if time.monotonic() < self._flags[_DOWN_UNTIL]:
            raise OSError(errno.EIO, STORAGE_DOWN)
        if time.monotonic() < self._flags[_PART_DOWN_UNTIL] and number % 3 == 0:
            raise FileNotFoundError(errno.ENOENT, STORAGE_DOWN, self._missing_file)
        if self._leaked is not None:
            self._leak(self._leaked)
        if not self._has_loaded[number] and (info := get_worker_info()):
            self._has_loaded[number] = 1
            self.first_loads[info.id] += 1
        return kind is not Kind.NONE

    def _fail_on_first_draw(self, place: int, drawn: float) -> None:
        if not self.victims[place, 0]:
            self._unlucky_draws[place], self.victims[place] = drawn, (os.getpid(), os.getppid())
        if drawn == self._unlucky_draws[place]:
            if self._faults[place].draw < _CRASHING_DRAWS:
                ctypes.string_at(0)
            raise ValueError("the harness made this draw fail")

    def _strike(self, kind: Kind, draw: float) -> None:
        """Transient faults raise on lines of their own, since a hang at a line known for them is ended sooner."""
        if kind is Kind.SEGFAULT:
            ctypes.string_at(0)
        elif kind is Kind.CRASHES:
            ctypes.string_at(1)
        elif kind is Kind.FREEZE:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif kind is Kind.HANG:
            _hang(holding_the_gil=draw < 0.5)
        elif kind is Kind.HANGS:
            _hang(holding_the_gil=draw >= 0.5)
        elif kind is Kind.ERROR:
            raise ValueError("the harness made this try fail")
        elif REASONS.get(kind) == "error":
            raise ValueError("the harness made this sample fail")
        elif kind is Kind.PARTIAL:
            self._flags[_PART_DOWN_UNTIL] = time.monotonic() + _LONGEST_OUTAGE * (1 + draw)
        elif kind in (Kind.OUTAGE, Kind.EARLY):
            self._flags[_DOWN_UNTIL] = time.monotonic() + _LONGEST_OUTAGE * (0.1 + 0.9 * draw)
        elif kind is Kind.LOST_STORAGE:
            self._flags[_DOWN_UNTIL] = np.inf
        elif kind is Kind.LEAK:
            self._leaked = []

    def _leak(self, leaked: list[np.ndarray]) -> None:
        step = self._budget // (8 * BATCH_SIZE)
        if len(leaked) * step < 1.5 * self._budget:
            leaked.append(np.ones(step, np.uint8))
        else:
            self._flags[_LEAK_UNCHECKED] = 1


def _hang(holding_the_gil: bool) -> None:
    while True:
        (ctypes.PyDLL if holding_the_gil else ctypes.CDLL)(None).sleep(1000)


class Numbered:
    """Sample n is `(n, the wrapped dataset's sample, 2, a checksum)`.

    With a `seed`, a sample's augmentation follows from its number, and so isn't moved by a bad one before it.
    If it `edits_in_place`, the 2 is a stored array that each load doubles, so a second load would show.
    The checksum is 0 unless it `has_checksums`; with it, one sample can be compared whatever else is in its batch.
    """

    def __init__(
        self, workload: Workload, length: int, seed: int | None, injector: FaultInjector | None = None
    ) -> None:
        self.workload = workload
        self.length = length
        self.injector = injector
        self.edits_in_place = self.has_checksums = False
        self.latency = 0.0
        self.decode: Callable[[int], Any] | None = None
        self._seed = seed
        self._stored = np.ones((length, 1))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, number: int) -> Any:
        keys = self.workload.keys
        if (decode := self.decode) is not None:
            return self.numbered(number, lambda: augmented(decode(number), number))
        return self.numbered(number, lambda: self.workload.data.load(keys[number % len(keys)]))

    def numbered(self, number: int, load: Any) -> Any:
        is_reseeded = self._seed is not None and not self.workload.data.is_stream
        drawn = random.random() if is_reseeded or self.has_checksums else 0.0
        if self._seed is not None and is_reseeded:
            generators.seed(self._seed, number)
        with self.injector.gate() if self.injector else contextlib.nullcontext():
            sample = load()
        if self.latency:
            time.sleep(self.latency)
        if self.injector is not None and not self.injector.after_loading(number, drawn):
            return None
        doubled = self._doubled(number)
        return number, sample, doubled, zlib.crc32(digest([sample, doubled])) if self.has_checksums else 0

    def _doubled(self, number: int) -> np.ndarray:
        stored: np.ndarray = self._stored[number] if self.edits_in_place else np.ones(1)
        stored *= 2
        return stored

    def collate(self, samples: list[Any]) -> Any:
        numbers, contents, doubled, checksums = map(list, zip(*samples))
        rest = default_collate(doubled), torch.tensor(checksums)
        if self.workload.data.collate_fn is None:
            return torch.tensor(numbers), contents if self.workload.as_lists else default_collate(contents), *rest
        with generators.preserved(), self.injector.gate() if self.injector else contextlib.nullcontext():
            generators.seed(*numbers)
            return torch.tensor(numbers), self.workload.data.collate(contents), *rest

    def set_up_worker(self, worker: int) -> None:
        data = self.workload.data
        object.__setattr__(get_worker_info(), "dataset", data.dataset)  # which the user's code expects to find
        if data.worker_init_fn is not None:
            data.worker_init_fn(worker)


class NumberedStream(IterableDataset[Any]):
    def __init__(self, samples: Numbered, is_guarded: bool) -> None:
        self._samples = samples
        self._is_guarded = is_guarded

    def __iter__(self) -> Iterator[Any]:
        info, samples = get_worker_info(), self._samples
        numbers = (n for n in range(samples.length) if info is None or n // BATCH_SIZE % WORKERS == info.id)
        if samples.workload.data.is_stream:
            items = _again_and_again(samples.workload.data.dataset)
            with contextlib.suppress(StopIteration):  # this worker's share of the stream is empty
                for number in numbers:
                    yield samples.numbered(number, items.__next__)
        elif self._is_guarded:
            yield from guarded(samples.__getitem__, numbers)
        else:
            for number in numbers:
                yield samples[number]


def _again_and_again(stream: Any) -> Iterator[Any]:
    while first := list(itertools.islice(items := iter(stream), 1)):
        yield from itertools.chain(first, items)


# A digest of every byte of a batch.


class _ByContent(pickle.Pickler):
    """Pickles values only. A plain pickle would also record storage addresses and object identity."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu()
            dense = dense.dequantize() if dense.is_quantized else dense.to_dense() if dense.is_sparse else dense
            content = dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            return tuple, (["tensor", str(value.dtype), tuple(value.shape), content.tobytes()],)
        if isinstance(value, np.ndarray):
            data = value.tolist() if value.dtype.hasobject else value.tobytes()
            return tuple, (["array", value.dtype.str, value.shape, data],)
        return NotImplemented


def digest(batch: Any) -> bytes:
    file = io.BytesIO()
    pickler = _ByContent(file, 4)
    pickler.fast = True
    pickler.dump(batch)
    return hashlib.sha1(file.getbuffer()).digest()
