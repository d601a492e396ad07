"""Workers with no supervisor, for other systems than Linux and for contexts whose processes are threads.

Bad samples are handled as with `num_workers=0`. A dead worker is an error, and a hung one a hang.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import pickle
import queue
import time
import weakref
from collections import deque
from multiprocessing.reduction import ForkingPickler
from typing import Any, Sequence

from .._core.errors import LoaderError, WorkerDied
from .._core.jobs import LoaderSpec, Notice, Outcome
from .._core.pickled_error import PickledError
from .._core.round_robin import RoundRobin
from .._core.tasks import Task, first_finished
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform import torch_internals
from .._sources.assembly import Packaging
from .._sources.fetchers import fetch_patiently, make_fetcher
from .._sources.heartbeat import Heartbeat
from .._sources.stream.judge import bad_keys_in
from .._transport.status_page import private_row
from .pinning import Pinner
from .unpacking import unpack_into

_GRACE = 1.0


class _QueuePackaging(Packaging):
    """Pickles in the open: a queue's own thread would only print the error and drop the batch."""

    def pack(self, batch: Any) -> tuple[bytes, bytes]:
        """The storages are kept apart since they can be received only once, and the rest may need a second try."""
        skeleton, storages = _without_storages(batch)
        return skeleton, bytes(ForkingPickler.dumps(storages))

    def check(self, content: Any) -> None:
        _with_storages(_without_storages(content))


def _storage(index: int) -> Any:
    """Stands in the pickle for a storage. The unpickler looks up its own function instead."""
    raise pickle.UnpicklingError("this pickle needs its storages")


def _without_storages(batch: Any) -> tuple[bytes, list[Any]]:
    storages: list[Any] = []

    def set_apart(storage: Any) -> Any:
        storages.append(storage)
        return _storage, (len(storages) - 1,)

    file = io.BytesIO()
    pickler = ForkingPickler(file)
    pickler.dispatch_table = {**pickler.dispatch_table, torch_internals.UntypedStorage: set_apart}
    pickler.dump(batch)
    return file.getvalue(), storages


class _Unpickler(pickle.Unpickler):
    storages: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_storage" and module == __name__:
            return self.storages.__getitem__
        return super().find_class(module, name)


def _with_storages(packed: tuple[bytes, list[Any]]) -> Any:
    unpickler = _Unpickler(io.BytesIO(packed[0]))
    unpickler.storages = packed[1]
    return unpickler.load()


def _serve(spec: LoaderSpec, worker: int, jobs: Any, results: Any) -> None:
    heartbeat = Heartbeat(private_row(), False, results.put)
    parent = multiprocessing.parent_process()
    fetcher, error = heartbeat.attempt(spec.set_up_worker, worker)
    if error is None:
        fetcher, error = heartbeat.attempt(make_fetcher, spec, heartbeat, _QueuePackaging())
    with contextlib.suppress(KeyboardInterrupt):
        while parent is None or parent.is_alive():
            try:
                order = jobs.get(timeout=0.5)
            except queue.Empty:
                continue
            if order is None:
                break
            job, keys = ForkingPickler.loads(order)
            limit = spec.options.recovery_timeout
            if error is not None:
                results.put(PickledError(error))
            else:
                results.put(fetch_patiently(fetcher, heartbeat, job, keys, limit))
    results.cancel_join_thread()


def _dismiss(workers: list[Any], jobs: list[Any], results: list[Any], pinner: Pinner | None) -> None:
    for outbox in jobs:
        outbox.put(None)
    deadline = time.monotonic() + _GRACE
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        if isinstance(worker, multiprocessing.process.BaseProcess):  # a thread's pid is made up
            worker.kill()
            worker.join()
            worker.close()
    for pipe in (*jobs, *results):
        pipe.cancel_join_thread()
        pipe.close()
    if pinner is not None:
        pinner.close()


def _death_of(worker: int) -> WorkerDied:
    return WorkerDied(f"worker {worker} died, and without a supervisor it can't be replaced")


class PortableRunner:
    def __init__(
        self,
        spec: LoaderSpec,
        loader_state: LoaderState,
        reporter: Reporter,
        context: Any,
        window: int,
        pinner: Pinner | None,
    ) -> None:
        self.window = window
        self._loader_state = loader_state
        self._reporter = reporter
        self._pinner = pinner
        self._turns = RoundRobin(spec.workers)
        self._epoch = -1
        self._pending: list[deque[Task]] = [deque() for _ in range(spec.workers)]
        self._jobs = [context.Queue() for _ in self._pending]
        self._results = [context.Queue() for _ in self._pending]
        self._workers: list[Any] = []
        self._finalizer = weakref.finalize(self, _dismiss, self._workers, self._jobs, self._results, pinner)
        for worker, pipes in enumerate(zip(self._jobs, self._results)):
            process = context.Process(target=_serve, args=(spec, worker, *pipes))
            process.daemon = True
            process.start()
            self._workers.append(process)

    def begin_epoch(self) -> None:
        self._turns = RoundRobin(len(self._workers))
        self._epoch += 1

    def submit(self, task: Task) -> bool:
        if task.worker is None:
            task.worker = self._turns.take_turn()
        if task.worker is None:
            return False
        job = task.job._replace(**self._loader_state.known_good, bad_keys=bad_keys_in(self._loader_state))
        self._jobs[task.worker].put(bytes(ForkingPickler.dumps((job, task.given))))
        self._pending[task.worker].append(task)
        return True

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        worker = tasks[0].worker
        if worker is not None and tasks[0].outcome is None:
            alive = self._workers[worker].is_alive()
            try:
                result = self._results[worker].get(timeout=seconds)
            except (queue.Empty, EOFError, OSError):
                if not alive:
                    tasks[0].fail(_death_of(worker))
            else:
                self._accept(worker, result)
        return first_finished(tasks)

    def _accept(self, worker: int, result: Outcome | PickledError | Notice) -> None:
        if isinstance(result, Notice):
            self._reporter.report_notice(result, worker)
            return
        task = self._pending[worker][0]
        if isinstance(result, PickledError):
            task.fail(result.open())
        else:
            if result.batch is not None:
                self._unpack(task, worker, result)
            if result.ended and task.job.epoch == self._epoch:
                self._turns.ended.add(worker)
            task.outcome = result
        self._pending[worker].popleft()

    def _unpack(self, task: Task, worker: int, outcome: Outcome) -> None:
        skeleton, shared = outcome.batch
        try:
            storages = pickle.loads(shared)
        except Exception as error:  # they come from the worker, which may be dying, or descriptors have run out
            self._workers[worker].join(_GRACE)
            task.fail(error if self._workers[worker].is_alive() else _death_of(worker))
        else:
            unpack_into(outcome, _with_storages, (skeleton, storages), self._pinner)

    def dispatch(self) -> None:
        """`submit` has queued it, and the workers need no word at the end of an epoch."""

    end_epoch = dispatch

    def await_workers(self, seconds: float) -> None:
        """Their queues hold the jobs until they are up."""

    def settled_states(self) -> list[Any]:
        return []

    def resume(self, *_: object) -> None:
        raise LoaderError("resuming in mid-epoch needs supervised workers, or num_workers=0")

    def trainers_draws(self, saved: dict[int, Any]) -> dict[int, Any]:
        return {}

    def close(self) -> None:
        self._finalizer()
