"""A map-style dataset as a source."""

from __future__ import annotations

from typing import Any

from ..._core.blame import Blame
from ..._faults.budget import Budget, length_of
from ..._observe.loader_state import LoaderState
from ..._observe.reporter import Reporter
from ..assembly import Packaging
from ..heartbeat import Heartbeat
from ..interface import Source
from ..sampling import EpochSize
from .fetcher import KeyFetcher
from .judge import KeyedJudge
from .position import KeyedPosition


class KeyedSource(Source):
    may_wait_for_data = False
    workers_hold_data = False
    has_keys = True

    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> KeyFetcher:
        heartbeat.follow(self.spec, has_state_to_lose=False)
        return KeyFetcher(self.spec, heartbeat, packaging)

    def make_judge(self, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any) -> KeyedJudge:
        return KeyedJudge(self.spec, loader_state, reporter, budget, sampler)

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> KeyedPosition:
        return KeyedPosition(self.spec, worker, loader_state, reporter)

    def make_blame(self, loader_state: LoaderState, forked: bool) -> Blame:
        return Blame(loader_state.convictions, loader_state.has_loaded, forked, has_keys=True)

    def epoch_size(self, sampler: Any) -> EpochSize:
        return EpochSize(sampler, self.spec.batched)

    def batches_in_epoch(self, sampler: Any) -> int | None:
        return length_of(sampler)
