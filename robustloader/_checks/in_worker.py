"""The checks for wrong data that only a worker can make."""

from __future__ import annotations

from typing import Callable, Collection, Mapping

from .._cache import context
from .._faults.records import Notice
from .._fetch.jobs import Change
from .._fetch.spec import LoaderSpec
from .._platform import descriptors
from .._transport.status_page import Row, StatusPage
from . import stale_dataset
from .copy_on_read import CopyOnRead
from .shared_connection import SharedConnection


class WorkerChecks:
    def __init__(self, spec: LoaderSpec, post: Callable[[Notice], None]) -> None:
        self._spec = spec
        self._post = post
        self._changes: Mapping[str, Change] = {}
        self._copies: CopyOnRead | None = None
        self.has_work = False  # for `after_batch`

    def watch_inherited(
        self,
        sockets: Collection[int],
        files: Collection[descriptors.Identity],
        memory: int,
        row: Row,
        status_page: StatusPage,
    ) -> None:
        SharedConnection(self._spec.roots, sockets, files, self._report)
        copies = CopyOnRead(self._spec.roots, row, status_page.workers, memory, self._report)
        if copies.is_watching:
            self._copies, self.has_work = copies, True

    def begin_epoch(self, epoch: int) -> None:
        report = self._report if self._spec.options.checks is not None else lambda *_: None
        context.current = context.Epoch(self._spec.base_seed + epoch, report)

    def note_changes(self, changes: Mapping[str, Change]) -> None:
        """Before the job that brings them. They are looked at again after it, when a stream's `__iter__` has run."""
        self._changes = stale_dataset.Snapshot(self._spec.dataset).unchanged_among(changes)
        self.has_work = True

    def after_batch(self) -> None:
        if self._changes:
            stale, self._changes = stale_dataset.Snapshot(self._spec.dataset).unchanged_among(self._changes), {}
            if stale:
                self._report(stale_dataset.NAME, stale_dataset.describe(*next(iter(stale.items()))))
        self.has_work = self._copies is not None and self._copies.is_watching
        if self._copies is not None and self.has_work:
            self._copies.after_batch()

    def _report(self, check: str, text: str) -> None:
        self._post(Notice("check", text, check=check))
