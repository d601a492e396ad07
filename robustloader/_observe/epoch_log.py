"""One epoch's entries in the event log."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any, Callable

from .._options import Options
from .._platform import torch_internals
from .dataset_identity import DatasetIdentity
from .event_log import EventLog, folder_at
from .loader_state import LoaderState
from .quarantine_store import QuarantineStore
from .reporter import Reporter, logger


def begin_epoch_log(
    iterator: object,
    log_dir: Any,
    dataset: Any,
    options: Options,
    workers: int,
    loader_state: LoaderState,
    reporter: Reporter,
    has_new_workers: bool,
    length: Callable[[], int | None],
) -> EpochLog | None:
    """Start logging an epoch, if there is a log folder.

    The dataset is identified again only for new workers, since persistent ones keep their old copy of it.
    """
    event_log = reporter.event_log = _event_log_for(
        loader_state, log_dir, dataset, torch_internals.rank(), has_new_workers
    )
    if event_log is None:
        return None
    event_log.note_begin(loader_state.epochs, workers)
    epoch_log = EpochLog(iterator, event_log, options.budget_bytes, loader_state, reporter, length())
    if loader_state.recalls_saved_quarantine and not options.rules.raises:
        event_log.store.recall(reporter.say, workers > 0)
    return epoch_log


def _event_log_for(
    loader_state: LoaderState, log_dir: Any, dataset: Any, rank: int, may_have_changed: bool
) -> EventLog | None:
    given = log_dir if log_dir is not None else os.environ.get("ROBUSTLOADER_LOG_DIR")
    if not given:
        loader_state.event_log = None
        return None
    path = os.path.abspath(os.path.join(loader_state.working_folder, os.path.expanduser(os.fsdecode(given))))
    folder, event_log = folder_at(path, rank, os.getpid()), loader_state.event_log
    source = DatasetIdentity(dataset) if event_log is None or may_have_changed else event_log.store.source
    if event_log is None or event_log.folder is not folder or not source.is_like(event_log.store.source):
        loader_state.event_log = EventLog(
            folder, QuarantineStore(path, source, loader_state.quarantine, folder.warn), loader_state, rank
        )
    return loader_state.event_log


class EpochLog:
    def __init__(
        self,
        iterator: object,
        event_log: EventLog,
        budget: int | None,
        loader_state: LoaderState,
        reporter: Reporter,
        length: int | None,
    ) -> None:
        self._event_log = event_log
        self._budget = budget
        self._loader_state = loader_state
        self._reporter = reporter
        self._epoch = loader_state.epochs
        self._how_left = functools.partial(_how_left, loader_state, length and loader_state.batches + length)
        # The finalizer must not hold the reporter, whose `on_event` may refer to the loader and keep it alive.
        self._finalizer = weakref.finalize(
            iterator, _end_unattended, event_log, self._epoch, os.getpid(), self._how_left
        )

    def catch_up(self, waiting: float = 0.0) -> None:
        if self._finalizer.alive:
            self._event_log.catch_up(self._loader_state, self._budget, self._reporter.say, waiting)

    def end(self, how: str) -> None:
        if self._finalizer.detach() is not None:
            self._event_log.before_stopping(self._loader_state, self._budget, failed=how == "failed")
            self._event_log.note_end(self._epoch, self._how_left() if how == "left" else how, self._reporter.say)


def _how_left(loader_state: LoaderState, batches_at_the_end: int | None) -> str:
    """A loop may take every batch and never ask for one more. An epoch with no length may never end."""
    if batches_at_the_end is None:
        return "stopped"
    return "finished" if loader_state.batches >= batches_at_the_end else "left"


def _end_unattended(event_log: EventLog, epoch: int, pid: int, how: Callable[[], str]) -> None:
    if os.getpid() == pid:
        event_log.note_end(epoch, how(), logger.warning)
