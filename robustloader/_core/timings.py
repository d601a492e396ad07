"""Where a loader's time has gone, over its life. Its size is fixed."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from typing import Any, Sequence

from .costs import Cost, Placement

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
