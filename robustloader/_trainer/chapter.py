"""One epoch in the logbook."""

from __future__ import annotations

import os
import weakref
from typing import Any

from .. import _torch
from .._fetch.jobs import Recipe
from .ledger import Ledger
from .logbook import Logbook, logbook_for
from .reporter import Reporter, logger


def begin_chapter(
    iterator: object, log_dir: Any, recipe: Recipe, ledger: Ledger, reporter: Reporter, has_new_workers: bool
) -> Chapter | None:
    """Persistent workers go on with the dataset as it was."""
    logbook = reporter.logbook = logbook_for(ledger, log_dir, recipe.dataset, _torch.rank(), has_new_workers)
    if logbook is None:
        return None
    logbook.note_begin(ledger.epochs, recipe.workers)
    chapter = Chapter(iterator, logbook, recipe.options.budget_bytes, ledger, reporter)
    if ledger.recalls_saved_quarantine and recipe.options.on_error != "raise":
        logbook.archive.recall(reporter.say)
    return chapter


class Chapter:
    def __init__(
        self, iterator: object, logbook: Logbook, budget: int | None, ledger: Ledger, reporter: Reporter
    ) -> None:
        self._logbook = logbook
        self._budget = budget
        self._ledger = ledger
        self._reporter = reporter
        self._epoch = ledger.epochs
        # It gets no reporter, whose `on_event` may refer to the loader and would keep it alive.
        self._finalizer = weakref.finalize(iterator, _end_unattended, logbook, self._epoch, os.getpid())

    def catch_up(self, waiting: float = 0.0) -> None:
        if self._finalizer.alive:
            self._logbook.catch_up(self._ledger, self._budget, self._reporter.say, waiting)

    def end(self, how: str) -> None:
        if self._finalizer.detach() is not None:
            self._logbook.before_stopping(self._ledger, self._budget, failed=how == "failed")
            self._logbook.note_end(self._epoch, how, self._reporter.say)


def _end_unattended(logbook: Logbook, epoch: int, pid: int) -> None:
    if os.getpid() == pid:
        logbook.note_end(epoch, "left", logger.warning)
