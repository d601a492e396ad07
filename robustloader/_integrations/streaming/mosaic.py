"""Mosaic Streaming.

At the start of an epoch, all the workers of a host **meet** at a barrier, where one of them works out the order of the
samples for all. The epoch's number is in shared memory, and moves on at that meeting. So:

- The trainer reads the epoch's **start**, which is the library's own state, and every job carries it.
- A new worker whose predecessor has met the others works out the order alone, and skips what has been sent. The
  library's own way to resume would deal the batches to other workers, whose random numbers differ.
- A death during the meeting strands the others, so all are replaced, and each works alone. If they include other
  ranks' workers, that can't be done, and `next()` raises.
- A worker that dies or fails in a download leaves the shard marked as under way. Any other then finishes it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import traceback
from collections import deque
from dataclasses import replace
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Callable, Iterator

import numpy as np

from ..._faults.blame import Verdict
from ..._faults.errors import StreamBroken, StreamDied
from ..._faults.records import Failure, Notice
from ..._fetch.assembly import Packaging
from ..._fetch.heartbeat import Heartbeat
from ..._fetch.jobs import Job
from ..._fetch.source import Circumstances, Restoration
from ..._fetch.spec import LoaderSpec
from ..._fetch.stream.source import StreamPosition, StreamSource
from ..._fetch.tasks import Fatal, Task
from ..._observe import messages
from ..._observe.loader_state import LoaderState
from ..._observe.reporter import Reporter
from ..._platform import file_locks
from ..._platform.members import members
from ..._transport.status_page import BEAT
from .counted import CountedStream, LibraryFetcher, is_read_by, lent, loaded_class

_MODULE = "streaming.base.dataset"
_SETTINGS = ("num_canonical_nodes", "shuffle_seed", "initial_physical_nodes")  # a loaded state overrides these
_INTERNALS = ("_resume", "_resume_incr_epoch", "_get_work", "_unique_rank_world", "_parallel_rank_world")
_ENTERED, _LEFT, _FAILED = "entered the meeting", "left the meeting", "failed in the meeting"
_PADDING = -1  # in place of a sample's id
_LOOK_INTERVAL = 0.25
_STRANDED = (
    "Mosaic's workers were meeting at their barrier to start the epoch. Other ranks' workers wait there too, and "
    "can't be released, so restart the job from its checkpoint."
)


def is_mosaics(dataset: Any) -> bool:
    return is_read_by(dataset, loaded_class(_MODULE, "StreamingDataset"), "__iter__") and all(
        hasattr(dataset, name) for name in _INTERNALS
    )


def holds_mosaics(dataset: Any) -> bool:
    kind = loaded_class(_MODULE, "StreamingDataset")
    return kind is not None and any(issubclass(type(each.value), kind) for each in members({"dataset": dataset}))


class HiddenMosaicSource(StreamSource):
    """The user's own `__iter__` reads Mosaic's dataset. A new worker would wait at the barrier for ever."""

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(replace(spec, options=replace(spec.options, stream_recovery="raise")))

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> StreamPosition:
        return _HiddenPosition(self.spec, worker, loader_state, reporter)


class _HiddenPosition(StreamPosition):
    def act_on(self, verdict: Verdict, circumstances: Circumstances, pending: deque[Task]) -> str:
        text = (
            f"{self._reporter.origin(self._worker)}: {messages.describe(circumstances.death)}. The dataset "
            "reads Mosaic's StreamingDataset through an __iter__ of its own, so a new worker can't find its place. "
            "Give the loader a StreamingDataset, and transform the samples in __getitem__."
        )
        raise Fatal(StreamDied(text))


# In the trainer


class MosaicSource(StreamSource):
    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> LibraryFetcher:
        heartbeat.follow(self.spec, has_state_to_lose=True)
        return LibraryFetcher(self.spec, heartbeat, packaging, _MosaicStream(self.spec, heartbeat))

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> StreamPosition:
        return _MosaicPosition(self.spec, worker, loader_state, reporter)

    def epoch_start(self, last: Any, last_had_batches: bool) -> Any:
        dataset = self.spec.dataset
        epoch = dataset.next_epoch
        if last is not None and not last_had_batches:  # its meeting may be still to come
            epoch = max(epoch, last["epoch"] + 1)
        return _start_of(dataset, epoch, last)


def next_start(dataset: Any) -> dict[str, Any]:
    return _start_of(dataset, dataset.next_epoch)


def _start_of(dataset: Any, epoch: int, last: dict[str, Any] | None = None) -> dict[str, Any]:
    """In the form of the library's state. Persistent workers keep the settings of their `last` start."""
    twin = object.__new__(type(dataset))  # `_resume` writes into its dataset
    vars(twin).update(vars(dataset))
    vars(twin).pop("_locals_shm", None)  # which the twin's `__del__` would wipe
    vars(twin).update({name: last[name] for name in _SETTINGS} if last else {})
    epoch, sample = twin._resume(dataset._parallel_rank_world, epoch)
    return {"epoch": epoch, "sample_in_epoch": sample, **{name: getattr(twin, name) for name in _SETTINGS}}


def go_on_from(dataset: Any, start: dict[str, Any]) -> None:
    """The library keeps its place in shared memory, so this is seen by every rank of the host."""
    dataset.next_epoch = start["epoch"]
    if next_start(dataset) != start:
        dataset.load_state_dict(start)


class _MosaicPosition(StreamPosition):
    def __init__(self, spec: LoaderSpec, worker: int, loader_state: LoaderState, reporter: Reporter) -> None:
        super().__init__(spec, worker, loader_state, reporter)
        self._has_other_ranks = spec.dataset._unique_rank_world.ranks_per_node > 1
        self._called = self._met = -1  # the latest epochs for which this worker has had a job, and has met the others
        self._is_meeting = False
        self._owner = os.getpid()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and os.getpid() == self._owner:  # a dropped iterator ends its workers wherever they are
            self.note_all_ended()

    def note_job(self, job: Job) -> None:
        self._called = max(self._called, job.epoch)

    def takes(self, notice: Notice) -> bool:
        if notice.kind == _ENTERED:
            self._is_meeting = True
        elif notice.kind == _LEFT:
            self._is_meeting, self._met = False, int(notice.text)
        elif notice.kind == _FAILED:  # its error is raised only in its turn, which may be after a stranded worker's
            self.strands_others = not self._has_other_ranks
        return notice.kind in (_ENTERED, _LEFT, _FAILED)

    def known(self) -> dict[str, Any]:
        return {**super().known(), "met": self._met}

    def restore(self, send: Callable[[object], None], next_job: tuple[Job, Any] | None) -> Restoration:
        return super().restore(send, next_job and (next_job[0]._replace(met=self._met), next_job[1]))

    def interrupt(self, cause: Failure) -> None:
        super().interrupt(cause)
        self.strands_others = self._is_meeting

    def note_all_ended(self) -> BaseException | None:
        # A notice may have been lost with its process, so only one that says "left" is trusted.
        if self._met >= self._called:
            return None
        if self._has_other_ranks:
            return StreamBroken(f"{self._reporter.origin(self._worker)} was lost while {_STRANDED}")
        self._met, self._is_meeting, self.strands_others = self._called, False, False
        _clear_meeting(self._spec.dataset)
        return None


def _clear_meeting(dataset: Any) -> None:
    """Leave the barrier as a meeting would have, for later epochs. Nobody may be at it."""
    library, barrier = sys.modules[_MODULE], dataset._shared_barrier
    barrier.num_enter, barrier.num_exit, barrier.flag = 0, -1, True
    for name in (library.EPOCH_SHAPE, library.EPOCH_DATA):
        with contextlib.suppress(FileNotFoundError, ValueError):  # the latter if it is still empty
            order = SharedMemory(library._get_path(dataset._shm_prefix_int, name))
            order.close()
            order.unlink()


# In a worker


class _MosaicStream(CountedStream):
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat) -> None:
        super().__init__(spec, heartbeat)
        self._met = -1
        self._ids = np.empty(0, np.int64)
        self._errors: list[BaseException] = []  # of the library's threads
        self._is_over = threading.Event()
        self._threads: Any = None
        self._loans = contextlib.ExitStack()
        for stream in self.dataset.streams:
            self._loans.enter_context(lent(stream, prepare_shard=functools.partial(_download, stream)))

    def release(self) -> None:
        self._is_over.set()
        if self._threads is vars(self.dataset).get("_executor"):  # and not a later iterator's
            self._stop_threads()
        self._loans.close()

    def _begin(self, job: Job) -> None:
        dataset, start = self.dataset, job.start
        self._met = max(self._met, job.met)
        place = start["epoch"], start["sample_in_epoch"]
        world = dataset._parallel_worker_world = dataset._parallel_rank_world.detect_workers()
        dataset._unique_worker_world = dataset._unique_rank_world.detect_workers()
        vars(dataset).update({name: start[name] for name in _SETTINGS})
        dataset._set_shuffle_block_size(world)
        if job.epoch > self._met:
            with self._meeting(job.epoch), lent(dataset, _resume=lambda *_: place):
                ids = dataset._get_work(*dataset._resume_incr_epoch())
        else:
            dataset.next_epoch = start["epoch"] + 1  # in case the meeting was called off
            with self._looking_alive():
                order = sys.modules[_MODULE].generate_work(dataset.batching_method, dataset, world, *place)
            ids = order[world.node, world.rank_of_node, world.worker_of_rank].flatten()
        self._ids = ids[ids != _PADDING]

    @contextlib.contextmanager
    def _meeting(self, epoch: int) -> Iterator[None]:
        if not self._spec.workers:
            yield
            return
        self._heartbeat.notify(_ENTERED, str(epoch))
        try:
            with self._looking_alive():
                yield
        except Exception:
            self._heartbeat.notify(_FAILED, str(epoch))
            raise
        self._heartbeat.notify(_LEFT, str(epoch))

    @contextlib.contextmanager
    def _looking_alive(self) -> Iterator[None]:
        """Another rank may come to the meeting much later, and a large epoch takes minutes to shuffle."""
        row, is_over = self._heartbeat.row, threading.Event()

        def beat() -> None:
            while not is_over.wait(_LOOK_INTERVAL):
                row[BEAT] += 1

        thread = threading.Thread(target=beat, name="robustloader-meeting", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _open(self, skipped: int) -> Iterator[Any]:
        return map(self.dataset.__getitem__, self._once_ready(self._ids[skipped:]))

    def _once_ready(self, ids: Any) -> Iterator[Any]:
        """The ids, each when the library's threads have fetched its shard."""
        dataset = self.dataset
        self._stop_threads()
        errors = self._errors = []
        failed = dataset._event = threading.Event()
        is_over = self._is_over = threading.Event()
        threads = self._threads = dataset._executor = sys.modules[_MODULE].ThreadPoolExecutor()

        def note_end(future: Any) -> None:
            if future.exception() is not None:
                errors.append(future.exception())
                failed.set()

        threads.submit(_finish_downloads, dataset, is_over).add_done_callback(note_end)
        ready = iter(dataset)
        steps: dict[str, Any] = {"_resume_incr_epoch": lambda: (0, 0), "_get_work": lambda *_: ids}
        for name in ("_prepare_thread", "_ready_thread"):
            steps[name] = functools.partial(_signing_off, getattr(dataset, name))
        try:
            with lent(dataset, on_exception=note_end, __getitem__=lambda key: key, **steps):
                first = list(itertools.islice(ready, 1))
            yield from itertools.chain(first, ready)
        finally:
            is_over.set()
        if errors:  # the library would end the epoch short
            raise errors[0]

    def _stop_threads(self) -> None:
        """The library would wait for an iterator that is left unfinished, and refuse to follow one that has failed."""
        attributes = vars(self.dataset)
        attributes.pop("_iterator", None)
        self._is_over.set()
        if "_event" in attributes:
            attributes["_event"].set()
        if "_executor" in attributes:
            attributes.pop("_executor").shutdown()
        attributes.pop("_event", None)

    def _shards_error(self, error: BaseException) -> BaseException | None:
        reading = sys.modules[_MODULE].StreamingDataset.get_item.__code__
        frames = traceback.walk_tb(error.__traceback__)
        if error in self._errors or any(frame.f_code is reading for frame, _ in frames):
            return self._errors[0] if self._errors else error  # `get_item` says only that a thread has failed
        return None


def _signing_off(work: Callable[[Any], None], iterator: Any) -> None:
    """The library's iterator waits at its end for its threads, even those that have failed."""
    try:
        work(iterator)
    except BaseException:
        iterator.on_exit()
        raise


def _index_of(stream: Any) -> str:
    return os.path.join(stream.local, stream.split, "index.json")


def _download(stream: Any, shard: Any) -> Any:
    """The lock ends with its process, unlike the library's mark on the shard."""
    with file_locks.in_use(_index_of(stream)):
        return type(stream).prepare_shard(stream, shard)


def _finish_downloads(dataset: Any, is_over: threading.Event) -> None:
    """Fetch the shards that are marked as under way while no process is fetching any."""
    library, states = sys.modules[_MODULE], dataset._shard_states
    under_way, local = library._ShardState.PREPARING, library._ShardState.LOCAL
    while not is_over.wait(_LOOK_INTERVAL) and threading.main_thread().is_alive():  # Python's exit waits for this
        for shard in np.flatnonzero(states.numpy() == under_way):
            stream = dataset.streams[dataset.stream_per_shard[shard]]
            with file_locks.if_unused(_index_of(stream)) as is_unused:
                if is_unused and states[shard] == under_way:
                    size = type(stream).prepare_shard(stream, dataset.shards[shard])
                    with library.FileLock(dataset._cache_filelock_path):
                        dataset.cache_usage += size
                        states[shard] = local
