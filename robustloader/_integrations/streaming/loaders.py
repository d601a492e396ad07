"""The `StreamingDataLoader`s of Mosaic Streaming and litdata.

Each finds its position by counting what it delivers, so it has to be told of what was read and left out.
"""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any, Callable

from ..._engine.iterator import LoaderIterator
from ..._engine.runner import Runner
from ..._fetch.tasks import Task
from .counted import loaded_class

# These bring iterators or workers of their own.
_OTHER_MODES = ("_use_iceoryx2", "_profile_batches", "_profile_cprofile")


def litdatas_class() -> type | None:
    return loaded_class("litdata.streaming.dataloader", "StreamingDataLoader")


def is_plain_litdata(loader: Any) -> bool:
    """Whether it is litdata's, and would iterate as `_LitdataIterator` does."""
    kind: Any = litdatas_class()
    if kind is None or not isinstance(loader, kind):
        return False
    own = vars(type(loader)).get("_wraps", type(loader))
    has_processes = getattr(loader, "_resolved_backend", "process") == "process" or not loader.num_workers
    is_plain = not any(getattr(loader, name, False) for name in _OTHER_MODES)
    return own._get_iterator is kind._get_iterator and has_processes and is_plain


def iterator_class(kind: type) -> type[LoaderIterator]:
    if litdatas_class() in kind.__mro__:
        return _LitdataIterator
    is_mosaics = loaded_class("streaming.base.dataloader", "StreamingDataLoader") in kind.__mro__
    return _MosaicIterator if is_mosaics else LoaderIterator


class _MosaicIterator(LoaderIterator):
    def _set_up_base(self, loader: Any) -> None:
        super()._set_up_base(loader)
        self._loader, self._skipped = weakref.ref(loader), self._loader_state.skipped

    def _note_handled(self, task: Task, delivered: bool) -> None:
        before, self._skipped = self._skipped, self._loader_state.skipped
        if (loader := self._loader()) is not None:
            loader.num_samples_yielded += self._skipped - before

    def _shutdown_workers(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """The loader's `__del__` calls this, perhaps once the workers have gone and the modules have been emptied."""
        if not is_exiting():
            super()._shutdown_workers()


class _LitdataIterator(LoaderIterator):
    def _set_up_base(self, loader: Any) -> None:
        super()._set_up_base(loader)
        self._loader = weakref.ref(loader)
        if getattr(self._collate_fn, "shm_coalesce", False):  # its named files would outlast a killed worker
            self._collate_fn = copy.copy(self._collate_fn)
            vars(self._collate_fn)["shm_coalesce"] = False
        # A restored loader goes on with the worker whose turn it was.
        is_in_a_round = loader.restore and loader._latest_worker_idx < loader.num_workers
        self._first_worker: int = loader._latest_worker_idx if is_in_a_round else 0
        if loader.num_workers:  # or each worker would work out the order, and the weights would not be shared
            if hasattr(loader.dataset, "prepare_shared_plan"):
                loader.dataset.prepare_shared_plan(loader.num_workers, loader.batch_size or 1)
            if hasattr(loader.dataset, "_ensure_cross_process_weights"):
                loader.dataset._ensure_cross_process_weights()

    def _start_loading(self, runner: Runner) -> None:
        first, self._first_worker = self._first_worker, 0
        if first:
            runner.resume([], first)
        super()._start_loading(runner)

    def _note_handled(self, task: Task, delivered: bool) -> None:
        """It takes every batch for a full one, so only one that is dropped whole puts it out."""
        loader = self._loader()
        if not delivered and loader is not None and task.progress is not None and task.progress.size:
            loader._num_samples_yielded_streaming += loader.batch_size
            loader._latest_worker_idx = next(loader._worker_idx_iter)
