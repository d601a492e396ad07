"""The checks that compare one loader with other ranks'. The watcher's thread talks to the store for them."""

from __future__ import annotations

import weakref
from typing import Any

from .._fetch.fingerprint import fingerprint
from .._fetch.sampling import distributed_sampler_of
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from . import overlap, replicas
from .failure_watcher import failure_watcher

_BATCHES_OF_A_PEEK = 4
_SECONDS_FOR_THE_STORE = 0.5


class Comparison:
    """It lasts as long as its loader, since replicas are found only once."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._replicas = replicas.Replicas(rank)
        self._deal: overlap.Deal | None = None  # this epoch's, while it may be only a peek
        self._deals: list[overlap.Deal] = []
        self._changes = 0  # substitutes and gaps, so far
        self._peeked: list[replicas.Seen] | None = None  # this epoch's batches, while it may be only a peek
        self._found: set[str] = set()
        self._iterator: weakref.ref[object] | None = None
        self.watcher = failure_watcher()

    def begin_epoch(self, iterator: object, sampler: Any, dataset: Any, in_order: bool, in_step: bool) -> None:
        self._deal = overlap.Deal.of(sampler, dataset, self._rank, self._ranks)
        self._in_order, self._in_step, self._batches, self._index = in_order, in_step, 0, -1
        self._iterator = weakref.ref(iterator)
        self._peeked, dealer = [], distributed_sampler_of(sampler)
        self._share = "" if dealer is None else f"{dealer.rank} of {dealer.num_replicas}"

    def note_batch(self, index: int, batch: Any, state: LoaderState, reporter: Reporter) -> None:
        if index == self._index:  # a vote has failed, and the batch was kept
            return
        self._index, self._batches = index, self._batches + 1
        if self._batches == _BATCHES_OF_A_PEEK:
            self._enrol()
        self.watcher.compare_soon(self)
        if self._in_order and self._replicas.is_watching and replicas.NAME not in self._found:
            before, self._changes = self._changes, state.substituted + state.skipped
            cause, reporter.latest_change = reporter.latest_change, None
            cause = cause or ("a sample that a scan had accepted was left out." if self._changes > before else None)
            seen = replicas.Seen(state.epochs, index, fingerprint(batch), self._changes - before, cause)
            (self._replicas.note_batch if self._peeked is None else self._peeked.append)(seen)
            if cause is not None and self._in_step:  # before the vote, since this may be the job's last batch
                self.watcher.hurry(_SECONDS_FOR_THE_STORE)

    def end_epoch(self) -> None:
        """Under lockstep the job may end now, so a finding must not wait for the next look."""
        self._enrol()
        self.watcher.compare_soon(self)
        if self._in_step and self._replicas.is_watching:
            self.watcher.hurry(_SECONDS_FOR_THE_STORE)
        self.leave()

    def leave(self) -> None:
        self._iterator = None

    @property
    def is_in_mid_epoch(self) -> bool:
        return (iterator := self._iterator) is not None and iterator() is not None

    def _enrol(self) -> None:
        deal, self._deal = self._deal, None
        if deal is not None and deal.enrol():
            self._deals.append(deal)
        peeked, self._peeked = self._peeked, None
        if peeked:
            self._replicas.begin_pass(peeked[0].batch, self._share)
            for seen in peeked:
                self._replicas.note_batch(seen)

    def exchange(self, store: Any) -> None:
        for deal in list(self._deals):
            self._note(overlap.NAME, deal.exchange(store))
            if deal.is_settled:
                self._deals.remove(deal)
        if replicas.NAME not in self._found:
            self._note(replicas.NAME, self._replicas.exchange(store))

    def _note(self, check: str, text: str | None) -> None:
        if text is not None and check not in self._found:
            self._found.add(check)
            self.watcher.findings.append((check, text))
