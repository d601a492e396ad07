"""Making batches in the trainer's own process, for `num_workers=0`."""

from __future__ import annotations

from typing import Sequence

from .._fetch.assembly import Packaging
from .._fetch.attempts import Heart
from .._fetch.fetchers import fetch_patiently, make_fetcher
from .._fetch.jobs import Recipe
from .._policy.backoff import Patience
from .._policy.faults import Failure
from .._transport.board import private_row
from .ledger import Ledger
from .reporter import Reporter
from .tasks import Task


class InlineRunner:
    window = 0

    def __init__(self, recipe: Recipe, ledger: Ledger, reporter: Reporter) -> None:
        self._fetcher = make_fetcher(recipe, Heart(private_row(), in_worker=False), Packaging())
        self._limit = recipe.options.recovery_timeout
        self._reporter = reporter
        self._witnesses = ledger.witnesses
        self._ended = False

    def submit(self, task: Task) -> bool:
        return not self._ended

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task:
        task = tasks[0]
        if task.outcome is None:
            job = task.job._replace(witnesses=self._witnesses) if self._witnesses else task.job
            task.outcome = fetch_patiently(self._fetcher, job, task.given, self._limit, self._report_outage)
            self._witnesses = []
            self._ended = task.outcome.ended
        return task

    def _report_outage(self, failure: Failure, patience: Patience) -> None:
        self._reporter.report_outage(failure, patience, None, self._limit)

    def begin_epoch(self) -> None:
        """There is no process to prepare, feed or stop."""

    def await_workers(self, seconds: float) -> None:
        """There are none."""

    dispatch = end_epoch = close = begin_epoch
