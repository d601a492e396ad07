"""The checks that run in the trainer, where the answers of all workers and epochs meet."""

from __future__ import annotations

from typing import Any

from .._faults.budget import length_of
from .._fetch.spec import LoaderSpec
from .._fetch.tasks import Task
from .._observe.loader_state import EpochRecord
from .._observe.reporter import Reporter
from .._text import count
from .cloned_generator import ClonedGenerator
from .duplicate_stream import DuplicateStream
from .epochs import EpochCheck
from .repeated_order import RepeatedOrder

_EPOCHS_KEPT = 2
NAME = "short_epoch"


class EpochWatcher:
    """Shows an epoch's first answers to each check, for as long as one wants them."""

    def __init__(self, spec: LoaderSpec, sampler: Any, earlier: list[EpochRecord], reporter: Reporter) -> None:
        self._reporter, self._sampler, self._is_on = reporter, sampler, spec.options.checks is not None
        self._latest: Task | None = None
        self._record = record = EpochRecord(earlier[-1].number + 1 if earlier else 1)
        before = earlier[-_EPOCHS_KEPT:]
        earlier[:] = [*before, record]
        self.checks: list[EpochCheck] = []
        if self._is_on:
            self.checks = [
                DuplicateStream(spec.workers, type(spec.dataset).__name__),
                ClonedGenerator(spec, record, before),
                RepeatedOrder(sampler, record, before),
            ]

    def observe(self, task: Task) -> None:
        if task is not self._latest:  # it comes again if `timeout` cut its ruling short
            self._latest = task
            self._conclude([check for check in self.checks if check.observe(task)])

    def finish(self, batches: int | None) -> None:
        """`batches` is how many the sampler gave, if that was for a whole map-style epoch."""
        self._record.is_finished = True
        self._conclude(self.checks)
        if batches is not None and self._is_on and (text := finding(self._sampler, batches)):
            self._reporter.report_finding(NAME, text)

    def _conclude(self, ready: list[EpochCheck]) -> None:
        self.checks = [check for check in self.checks if check not in ready]
        if not self.checks:
            self._latest = None
        for check in ready:
            if (text := check.conclude()) is not None:
                self._reporter.report_finding(check.name, text)


# `short_epoch`: a map-style epoch ended by itself with under half of `len(loader)`.


def finding(sampler: Any, batches: int) -> str | None:
    length = length_of(sampler)
    if length is None or 2 * batches >= length:
        return None
    return (
        f"the epoch ended after {count(batches, 'batch', 'batches')}, though len(loader) is {length}. The sampler may "
        "give an iterator that an earlier epoch has used up: have its __iter__ make a new one. If the epoch is meant "
        "to be this short, correct the sampler's __len__."
    )
