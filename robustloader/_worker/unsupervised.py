"""The work loop of a worker that has no supervisor, and talks to the trainer through queues."""

from __future__ import annotations

import contextlib
import multiprocessing
import pickle
import queue
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._faults.pickled_error import PickledError
from .._platform import generators
from .._sources.assembly import Packaging
from .._sources.choice import source_for
from .._sources.heartbeat import Heartbeat
from .._sources.spec import LoaderSpec
from .._transport.messages import Result, Unstartable
from .._transport.queue_encoding import with_storages, without_storages
from .._transport.status_page import private_row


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
    heartbeat = Heartbeat(private_row(), False, results.put)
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
