"""Fetching from an `IterableDataset`."""

from __future__ import annotations

from typing import Any, Iterator

from .. import _torch
from .._carrier import Carrier
from .._errors import LoaderError
from .._policy.faults import Phase
from .._rng import RngState
from .._transport.board import PASSED
from .assembly import Assembler, Packaging
from .attempts import Heart
from .jobs import Job, Outcome, Recipe

_END = object()


class StreamFetcher:
    def __init__(self, recipe: Recipe, heart: Heart, packaging: Packaging) -> None:
        self._recipe = recipe
        self._heart = heart
        self._assembler = Assembler(recipe, heart, packaging)
        self._epoch = 0
        self._items: Iterator[Any] = iter(recipe.dataset)
        self._ended = self._raised = False

    def fetch(self, job: Job, keys: Any, start: RngState) -> Outcome:
        if job.epoch != self._epoch:
            _torch.seed_datapipe(self._recipe.dataset, job.shared_seed)
            self._epoch, self._items, self._ended = job.epoch, iter(self._recipe.dataset), False
        wanted = len(keys) if self._recipe.batched else 1
        samples: list[Any] = []
        while len(samples) < wanted and not self._ended:
            self._heart.beat(Phase.LOADING, len(samples))
            item, error = self._heart.attempt(next, self._items, _END)
            if item is _END and self._raised:
                error = LoaderError("the stream ended because it raised, not because its data did")
            self._raised = error is not None
            if error is not None:
                return Outcome(error=Carrier(error))
            self._ended = item is _END
            if not self._ended:
                samples.append(item)
                self._heart.row[PASSED] = 1
        if not samples or (self._recipe.drop_last and len(samples) < wanted):
            return Outcome(ended=True)
        batch, error = self._heart.attempt(self._assembler.collate, samples)
        return Outcome(error=Carrier(error)) if error else Outcome(batch=batch, size=len(samples))
