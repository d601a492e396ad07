"""Where a loader's time has gone, over its life. Its size is fixed."""

from __future__ import annotations

import contextlib
import heapq
import time
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple, Sequence

from .cpus import Placement

_SLOWEST_KEPT = 10
_STRAGGLING_BATCH, _STRAGGLING_SAMPLE = 4, 10  # times the usual
_LEAST_STRAGGLE = 0.005  # seconds


@dataclass
class Timings:
    # The trainer's seconds. The last three are parts of `waited`, and the rest of it was for the workers.
    stepping: float = 0.0
    waited: float = 0.0
    starting: float = 0.0  # until an epoch's first batch has come, and stopping its workers
    sampling: float = 0.0
    receiving: float = 0.0
    # The workers' seconds, as in `Cost`.
    working: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0
    collating: float = 0.0
    packing: float = 0.0
    straggling: float = 0.0  # in the few samples that took far longer than the rest
    batches: int = 0
    samples: int = 0
    epochs: int = 0
    has_later_batches: bool = False
    usual_batch: float | None = None
    slowest: list[tuple[float, int, Any]] = field(default_factory=list)  # a heap of seconds, a serial and the key
    placements: dict[int, Placement] = field(default_factory=dict)  # by worker
    # The loader, in its latest epoch:
    workers: int = 0
    most_workers: int = 0
    epoch_length: int | None = None
    is_stream: bool = False
    replay_seconds: float = 0.0  # that recovering the stream would take, once that is over `recovery_timeout`
    is_tuned: bool = False
    tuned_workers: int = 0  # where autotune has got to
    tuned_from: int = 0  # the `num_workers` that it started from
    may_look_ahead: bool = False  # `prefetch_factor="auto"` would have an effect
    looks_ahead: bool = False
    has_persistent_workers: bool = False
    may_overlap: bool = False  # `overlap_epochs=True` would have an effect
    to_cache: str | None = None  # the name of the dataset's `loader`, or "". None if no cache is to be advised.

    def add(self, cost: Cost, keys: Sequence[Any], worker: int | None) -> None:
        """A process's first batch opens files and fills caches, so it counts only until there is another kind."""
        if not cost.is_first and not self.has_later_batches:
            self.has_later_batches = True
            self.batches = self.samples = 0
            self.working = self.cpu = self.queued = self.collating = self.packing = 0.0
        if cost.placement is not None and worker is not None:
            self.placements[worker] = Placement(*cost.placement)
        if cost.is_first and self.has_later_batches:
            return
        self.batches += cost.batches
        self.samples += cost.batches * len(keys)
        self.working += cost.seconds
        self.cpu += cost.computing
        self.queued += cost.queued
        self.collating += cost.collating
        self.packing += cost.packing
        if not cost.is_first:
            self._look_for_stragglers(cost, keys)

    def _look_for_stragglers(self, cost: Cost, keys: Sequence[Any]) -> None:
        each, latest, usual = cost.seconds / cost.batches, cost.latest - cost.queued, self.usual_batch
        self.usual_batch = each if usual is None else min(1.05 * usual, (usual + each) / 2)
        excess = latest - usual if usual is not None and latest > _STRAGGLING_BATCH * usual else 0.0
        if cost.slowest_sample is not None and cost.slowest_sample[0] < len(keys):
            position, seconds = cost.slowest_sample
            self._note_sample(keys[position], seconds)
            others = (cost.latest - seconds) / (len(keys) - 1) if len(keys) > 1 else seconds
            if seconds - cost.queued > _STRAGGLING_SAMPLE * others:
                excess = max(excess, seconds - cost.queued)
        if excess > _LEAST_STRAGGLE:
            self.straggling += excess

    def _note_sample(self, key: Any, seconds: float) -> None:
        if len(self.slowest) < _SLOWEST_KEPT:
            heapq.heappush(self.slowest, (seconds, self.batches, key))
        elif seconds > self.slowest[0][0]:
            heapq.heapreplace(self.slowest, (seconds, self.batches, key))


class Cost(NamedTuple):
    """The times are in seconds, and are sums over the batches."""

    batches: int
    seconds: float
    cpu: float  # of all the process's threads, and of children that have ended
    queued: float  # ready to run, with no core free
    collating: float
    packing: float  # pickling, and copying into shared memory
    largest_bytes: int  # of one batch, as it left the process
    latest: float  # the last batch alone
    slowest_sample: tuple[int, float] | None  # its position and time, if the last batch was slow
    is_first: bool = False  # of its process
    placement: tuple[tuple[int, ...], int] | None = None  # a `Placement`, now and then

    @property
    def computing(self) -> float:
        """Collating and packing count in full: what they wait for is memory, which more workers would make scarcer."""
        return max(self.cpu, self.collating + self.packing - self.queued)


class TrainerClock:
    """Dividing the trainer's time between its own steps, an epoch's start and end, and waiting for batches."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._returned_at: float | None = None  # None until the epoch's first batch
        self._counted = 0.0

    @contextlib.contextmanager
    def starting_an_epoch(self) -> Iterator[None]:
        timings, began = self._timings, time.monotonic()
        self._returned_at, self._counted = None, timings.sampling + timings.receiving
        yield
        timings.epochs += 1
        timings.waited += time.monotonic() - began
        self._note_start(time.monotonic() - began)

    def note_wait(self, began: float, ended: float) -> None:
        timings = self._timings
        timings.waited += ended - began
        if self._returned_at is None:
            self._note_start(ended - began)
        else:
            timings.stepping += began - self._returned_at
        self._returned_at = ended

    def _note_start(self, seconds: float) -> None:
        timings = self._timings
        before, self._counted = self._counted, timings.sampling + timings.receiving
        timings.starting += max(0.0, seconds - (self._counted - before))
