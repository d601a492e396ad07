"""litdata's `StreamingDataset`.

Its workers are independent. Each counts the epochs that it has read to the end, and shuffles by that number. The
library's own way to resume takes one count for all the workers, which is wrong once one has run out or has been
overtaken, so a new worker steps through its predecessor's order instead, without reading.
"""

from __future__ import annotations

import itertools
import pickle
import traceback
from typing import Any, Callable, Iterator

from ..._faults.errors import StreamBroken
from ..._faults.records import Phase
from ..._fetch.assembly import Packaging
from ..._fetch.heartbeat import Heartbeat
from ..._fetch.jobs import Job, Resume
from ..._fetch.source import Restoration
from ..._fetch.spec import LoaderSpec
from ..._fetch.stream.source import StreamPosition, StreamSource
from ..._observe.loader_state import LoaderState
from ..._observe.reporter import Reporter
from .counted import CountedStream, LibraryFetcher, is_read_by, lent, loaded_class

_STEPS_A_BEAT = 4096
_COUNTS = ("num_samples_yielded", "sample_in_epoch")  # of a loaded state, which saving another changes in place


def is_litdatas(dataset: Any) -> bool:
    kind = loaded_class("litdata.streaming.dataset", "StreamingDataset")
    return is_read_by(dataset, kind, "__iter__", "__next__") and hasattr(dataset, "reset_state_dict")


def next_start(dataset: Any) -> dict[str, Any]:
    return {"current_epoch": (dataset._state_dict or vars(dataset))["current_epoch"]}


def go_on_from(dataset: Any, start: dict[str, Any]) -> None:
    dataset.set_epoch(start["current_epoch"])


class LitdataSource(StreamSource):
    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> LibraryFetcher:
        heartbeat.follow(self.spec, has_state_to_lose=True)
        return _LitdataFetcher(self.spec, heartbeat, packaging)

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> StreamPosition:
        return _LitdataPosition(self.spec, worker, loader_state, reporter)

    def epoch_start(self, last: Any, last_had_batches: bool) -> Any:
        loaded = self.spec.dataset._state_dict or {}
        counts = {name: loaded[name] for name in _COUNTS if name in loaded}
        return last or {**next_start(self.spec.dataset), "loaded": counts}


class _LitdataPosition(StreamPosition):
    def restore(self, send: Callable[[object], None], next_job: tuple[Job, Any] | None) -> Restoration:
        if next_job is not None and self.saved.dataset_state is not None:
            send(Resume(None, self.saved.dataset_state))
        return super().restore(send, next_job)


class _LitdataFetcher(LibraryFetcher):
    """Hands the count of epochs on to the worker's successor."""

    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> None:
        self._litdata = _LitdataStream(spec, heartbeat)
        self._sent: tuple[int, int, bool] | None = None
        super().__init__(spec, heartbeat, packaging, self._litdata)

    def take_state(self) -> bytes | None:
        sent, self._sent = self._sent, self._litdata.count
        return None if sent == self._sent else pickle.dumps(self._sent)

    def inherit_state(self, state: bytes | None) -> None:
        if state is not None:
            self._litdata.count = pickle.loads(state)


class _LitdataStream(CountedStream):
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat) -> None:
        super().__init__(spec, heartbeat)
        self.count = -1, 0, False  # the latest job's epoch, the library's number for it, and whether it has ended
        self._users_state = self.dataset._state_dict
        self._loaded: dict[str, Any] = {}  # that state, if it holds in this epoch

    def _begin(self, job: Job) -> None:
        (epoch, number, has_ended), start = self.count, job.start
        if epoch != job.epoch:
            self.count = job.epoch, start["current_epoch"] if epoch < 0 else number + has_ended, False
        holds = bool(start["loaded"]) and self.count[1] == start["current_epoch"]
        if holds and not self._users_state:
            raise StreamBroken("this epoch began from a state that litdata's dataset was given, so give it that again.")
        self._loaded = {**self._users_state, **start["loaded"]} if holds else {}

    def _open(self, skipped: int) -> Iterator[Any]:
        dataset = self.dataset
        dataset.current_epoch, dataset._state_dict = self.count[1], dict(self._loaded) or None
        iter(dataset)
        if skipped:
            self._step_over(skipped)
        return map(self._next, itertools.repeat(dataset))  # iterating the dataset itself would start it over

    def _next(self, dataset: Any) -> Any:
        try:
            return next(dataset)
        except StopIteration:
            self.count = (*self.count[:2], True)
            raise

    def _step_over(self, samples: int) -> None:
        phase, position = self._heartbeat.place
        # `__next__` reads through `self.__getitem__`, and warms the page cache if it has `posix_fast`.
        with lent(self.dataset, __getitem__=lambda _: None, posix_fast=None):
            for step in range(samples):
                next(self.dataset)
                if not step % _STEPS_A_BEAT:
                    self._heartbeat.beat(Phase(phase), position)
        self.dataset.has_triggered_download = False  # the next read asks for the chunks that are left

    def _shards_error(self, error: BaseException) -> BaseException | None:
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
        return error if "litdata.streaming.reader" in modules else None
