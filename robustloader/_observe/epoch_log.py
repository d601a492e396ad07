"""One epoch in the logbook."""

from __future__ import annotations

import os
import weakref
from typing import Any

from .._core.jobs import LoaderSpec
from .._platform import torch_internals
from .event_log import EventLog, event_log_for
from .loader_state import LoaderState
from .reporter import Reporter, logger


def begin_epoch_log(
    iterator: object,
    log_dir: Any,
    spec: LoaderSpec,
    loader_state: LoaderState,
    reporter: Reporter,
    has_new_workers: bool,
) -> EpochLog | None:
    """Persistent workers go on with the dataset as it was."""
    event_log = reporter.event_log = event_log_for(
        loader_state, log_dir, spec.dataset, torch_internals.rank(), has_new_workers
    )
    if event_log is None:
        return None
    event_log.note_begin(loader_state.epochs, spec.workers)
    epoch_log = EpochLog(iterator, event_log, spec.options.budget_bytes, loader_state, reporter)
    if loader_state.recalls_saved_quarantine and spec.options.on_error != "raise":
        event_log.store.recall(reporter.say)
    return epoch_log


class EpochLog:
    def __init__(
        self, iterator: object, event_log: EventLog, budget: int | None, loader_state: LoaderState, reporter: Reporter
    ) -> None:
        self._event_log = event_log
        self._budget = budget
        self._loader_state = loader_state
        self._reporter = reporter
        self._epoch = loader_state.epochs
        # It gets no reporter, whose `on_event` may refer to the loader and would keep it alive.
        self._finalizer = weakref.finalize(iterator, _end_unattended, event_log, self._epoch, os.getpid())

    def catch_up(self, waiting: float = 0.0) -> None:
        if self._finalizer.alive:
            self._event_log.catch_up(self._loader_state, self._budget, self._reporter.say, waiting)

    def end(self, how: str) -> None:
        if self._finalizer.detach() is not None:
            self._event_log.before_stopping(self._loader_state, self._budget, failed=how == "failed")
            self._event_log.note_end(self._epoch, how, self._reporter.say)


def _end_unattended(event_log: EventLog, epoch: int, pid: int) -> None:
    if os.getpid() == pid:
        event_log.note_end(epoch, "left", logger.warning)
