"""Workers with no supervisor, on `multiprocessing` queues, for a context that doesn't make ordinary processes.

A dead worker is an error, and nobody notices a hung one.
"""

from __future__ import annotations

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
import queue
import time
from collections import deque
from multiprocessing.reduction import ForkingPickler
from typing import Any, Iterator

from .._faults.errors import WorkerDied
from .._faults.hangs import TIME_TO_FINISH
from .._faults.pickled_error import PickledError
from .._faults.records import Death
from .._fetch.answers import Batch
from .._fetch.assembly import Packaging
from .._fetch.choice import source_for
from .._fetch.heartbeat import Heartbeat
from .._fetch.jobs import Job
from .._fetch.spec import LoaderSpec
from .._platform import generators, torch_internals
from .._transport.parts import load_with_parts, set_apart
from .messages import Result, Unstartable
from .workers import Connected, SupervisorLost, WorkerLost

_GRACE = 1.0


class QueueLink:
    is_setting_up = is_starting = has_loaded = False  # only read for later workers, which this platform lacks
    beat = results_ahead = 0

    def __init__(self, spec: LoaderSpec, worker: int, context: Any) -> None:
        self.jobs, self.results = context.Queue(), context.Queue()
        self.process = context.Process(target=serve, args=(spec, worker, self.jobs, self.results))
        self.process.daemon = True
        self.process.start()

    def send(self, message: object) -> None:
        self.jobs.put(message)

    def send_job(self, job: Job, keys: Any, known: Any) -> None:
        self.jobs.put((job, keys, known))

    def note_awaited(self, serial: int) -> None:
        """They never look ahead."""

    def claim(self, content: Any) -> Any:
        return content

    def unpack(self, claimed: Any) -> Any:
        return with_storages(claimed)


class UnsupervisedWorkers:
    supervisor_pid: int | None = None

    def __init__(self, spec: LoaderSpec, context: Any, workers: int) -> None:
        self._owner = os.getpid()
        self._links: list[QueueLink] = []
        try:
            self._links.extend(QueueLink(spec, worker, context) for worker in range(workers))
        except BaseException:
            self.shut_down()
            raise
        self._inbox: deque[tuple[int, Any]] = deque((at, Connected(link)) for at, link in enumerate(self._links))

    def request(self, worker: int, is_retry: bool) -> None:
        self._inbox.append((worker, WorkerLost(_death_of(worker))))

    def forget(self, worker: int) -> None:
        """Their number never changes."""

    def note_known_hang(self, trace: str) -> None:
        """Hangs aren't watched for."""

    def return_blocks(self, at_end_of_epoch: bool) -> None:
        """torch frees the shared memory of each batch."""

    def flush(self) -> None:
        """Each queue's feeder thread does the flushing."""

    def wait(self, seconds: float, for_worker: int | None) -> None:
        """Wait for `for_worker` only, since there is no portable way to wait on several queues."""
        if self._inbox or for_worker is None:
            return
        link = self._links[for_worker]
        was_alive = link.process.is_alive()
        try:
            self._inbox.append((for_worker, link.results.get(timeout=seconds)))
        except (queue.Empty, EOFError, OSError):
            if not was_alive:
                self._inbox.append((for_worker, WorkerLost(_death_of(for_worker))))

    def read_ahead(self, prepare: Any) -> None:
        """Their batches are taken in only by `next()`."""

    def messages(self) -> Iterator[tuple[int | None, Any]]:
        while self._inbox:
            worker, message = self._inbox.popleft()
            if isinstance(message, Result) and isinstance(message.answer, Batch):
                message = self._with_storages(worker, message, message.answer)
            yield worker, message

    def _with_storages(self, worker: int, result: Result, batch: Batch) -> Result | WorkerLost:
        skeleton, shared = batch.content
        try:
            batch.content = skeleton, pickle.loads(shared)
        # The storages are fetched from the worker, which may be dying; or descriptors have run out.
        except Exception as error:
            process = self._links[worker].process
            process.join(_GRACE)
            return WorkerLost(error if process.is_alive() else _death_of(worker))
        return result

    def shut_down(self, seconds: float = TIME_TO_FINISH) -> list[Death | SupervisorLost]:
        links, self._links = self._links if os.getpid() == self._owner else [], []
        for link in links:
            link.jobs.put(None)
        deadline = time.monotonic() + seconds
        for link in links:
            link.process.join(max(0, deadline - time.monotonic()))
            if isinstance(link.process, multiprocessing.process.BaseProcess):  # a thread's pid is made up
                link.process.kill()
                link.process.join()
                link.process.close()
            for pipe in (link.jobs, link.results):
                pipe.cancel_join_thread()
                pipe.close()
        return []


def encode(keys: Any) -> bytes:
    return bytes(ForkingPickler.dumps(keys))


def _death_of(worker: int) -> WorkerDied:
    return WorkerDied(f"worker {worker} died, and without a supervisor it can't be replaced")


# The work loop of a worker that has no supervisor, and talks to the trainer through queues.


class _QueuePackaging(Packaging):
    """Pickles in the work loop, where an error can be caught.

    A queue's feeder thread would print it and drop the batch.
    """

    def pack(self, batch: Any) -> tuple[bytes, bytes]:
        skeleton, storages = without_storages(batch)
        return skeleton, bytes(ForkingPickler.dumps(storages))

    def check(self, content: Any) -> None:
        with_storages(without_storages(content))


def serve(spec: LoaderSpec, worker: int, jobs: Any, results: Any) -> None:
    heartbeat = Heartbeat(results.put)
    parent = multiprocessing.parent_process()
    fetcher, error = heartbeat.attempt(spec.set_up_worker, worker)
    if error is None:
        fetcher, error = heartbeat.attempt(source_for(spec).make_fetcher, heartbeat, _QueuePackaging())
    if error is not None:
        results.put(Unstartable(PickledError(error)))
    with contextlib.suppress(KeyboardInterrupt):
        while parent is None or parent.is_alive():
            try:
                message = jobs.get(timeout=0.5)
            except queue.Empty:
                continue
            if message is None:
                break
            if error is None:
                job, keys, known = message
                job = job._replace(**pickle.loads(known)) if known else job
                heartbeat.stopwatch.start()
                answer = fetcher.fetch(job, pickle.loads(keys), generators.capture())
                cost = heartbeat.stopwatch.stop()
                results.put(Result(job.serial, answer, None, fetcher.take_progress(), fetcher.take_state(), cost))
    results.cancel_join_thread()


# Encoding a batch for a `multiprocessing` queue, where there is no arena.
#
# The tensors' storages are kept apart, since they can be received only once, while the rest may be unpickled twice.


def without_storages(batch: Any) -> tuple[bytes, list[Any]]:
    storages: list[Any] = []
    file = io.BytesIO()
    pickler = ForkingPickler(file)
    reduce_storage = functools.partial(set_apart, storages)
    pickler.dispatch_table = {**pickler.dispatch_table, torch_internals.UntypedStorage: reduce_storage}
    pickler.dump(batch)
    return file.getvalue(), storages


def with_storages(packed: tuple[bytes, list[Any]]) -> Any:
    return load_with_parts(io.BytesIO(packed[0]), packed[1])
