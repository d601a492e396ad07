"""An `IterableDataset` as a source."""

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
from .fetcher import StreamFetcher
from .judge import StreamJudge
from .position import StreamPosition


class StreamSource(Source):
    may_wait_for_data = True
    workers_hold_data = True
    has_keys = False

    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> StreamFetcher:
        heartbeat.follow(self.spec, has_state_to_lose=True)
        return StreamFetcher(self.spec, heartbeat, packaging)

    def make_judge(self, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any) -> StreamJudge:
        return StreamJudge(self.spec, loader_state, reporter, budget, sampler)

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> StreamPosition:
        return StreamPosition(self.spec, worker, loader_state, reporter)

    def make_blame(self, loader_state: LoaderState, forked: bool) -> Blame:
        return Blame(loader_state.convictions, loader_state.has_loaded, forked, has_keys=False)

    def epoch_size(self, sampler: Any) -> EpochSize:
        return EpochSize(self.spec.dataset, batched=False)

    def batches_in_epoch(self, sampler: Any) -> int | None:
        length = length_of(self.spec.dataset)
        return -(-length // int(sampler.batch_size)) if length is not None and self.spec.batched else length
