"""The iterator, which hands out batches in order. It builds on `epochs.py`, and that on `drawing.py`."""

from __future__ import annotations

import itertools
import logging
import math
import os
import time
from typing import Any, Hashable, Iterator, NamedTuple, Sequence

from .._faults.batch_rules import Ruling
from .._faults.blame import Evidence
from .._faults.errors import CheckFailed, LoaderError
from .._fetch.answers import Batch
from .._fetch.assembly import duplicate
from .._fetch.inference import note_read
from .._fetch.tasks import Fatal, Task
from .._observe.event_log import details_of
from .._platform import torch_internals
from .._ranks import replicas
from .._text import count, show_error
from .._tuning.scheduler import Scheduler
from .epochs import EpochLifecycle
from .pinning import Pinner, Pinning

_POLL, _SHORT_POLL = 0.25, 0.02
_REPEATS_WITH_NO_LENGTH = 100


class WorkerHandle(NamedTuple):
    """What such code uses of a `multiprocessing.Process`. Ending one worker would only get it replaced."""

    pid: int
    iterator: LoaderIterator

    def is_alive(self) -> bool:
        return self.pid in self.iterator._loader_state.processes.worker_pids

    def terminate(self) -> None:
        self.iterator._shutdown_workers()

    def join(self, timeout: float | None = None) -> None:
        """Shutting down has waited already."""

    def kill(self) -> None:
        self.terminate()


class LoaderIterator(EpochLifecycle):
    _is_read_ahead = False  # the caller holds each batch back for a step, so a saved state must still have it to come

    def __next__(self) -> Any:
        try:
            # The base class does the length check and the profiler's record.
            if self._IterableDataset_len_called is not None or torch_internals.profiler_is_on():
                return super().__next__()
            holder = self._fill_next_batch()
        except KeyboardInterrupt as interruption:
            # A notebook keeps the traceback, whose frames would keep this iterator, and so its workers.
            if self._num_workers:
                interruption.__traceback__ = None
                self._let_workers_go()
                self = None  # type: ignore[assignment]
            raise interruption  # before Python 3.11, a bare `raise` would bring the traceback back
        self._num_yielded += 1
        return holder.pop()

    def _let_workers_go(self) -> None:
        """A stream's may hold its only position, and persistent ones their datasets' state."""
        if self._runner is not None and self._source.has_keys and not self._persistent_workers:
            self._runner.let_workers_go()

    @property
    def _workers(self) -> list[WorkerHandle]:
        """By torch's name, for code that manages an iterator itself, as Ultralytics does."""
        if not self._num_workers:
            raise AttributeError("_workers")
        pids = self._loader_state.processes.worker_pids if self._runner is not None else ()
        return [WorkerHandle(pid, self) for pid in pids]

    def _next_data(self) -> Any:
        return self._fill_next_batch().pop()

    def _fill_next_batch(self) -> list[Any]:
        """The next batch, in a one-item list. The batch stays due until it is popped, so Ctrl-C can't lose it."""
        note_read()
        began = self._began = time.monotonic()
        self._deadline = began + self._timeout if self._timeout else math.inf
        with self._inside:
            try:
                self._busy = True
                ruling = self._own_ruling()
                self._clock.note_wait(began, time.monotonic())
                if self._comparison is not None and ruling.error is None:
                    self._comparison.note_batch(
                        self._num_yielded, self._next_batch[0], self._loader_state, self._reporter
                    )
                if self._peers is not None:
                    ruling = self._peers.settle(ruling, self._check_time)
                    if self._next_batch and isinstance(ruling.error, StopIteration):
                        self._finish()
            finally:
                self._busy = False
                ended = time.monotonic()
                self._loader_state.wait_seconds += ended - began
                if self._epoch_log is not None:
                    self._epoch_log.catch_up()
                if self._failure is not None or self._closing:
                    self._stop()
        if ruling.error is None:
            self._loader_state.delivered_at = ended
            if self._is_read_ahead:
                self._unnoted = self._next_batch_task, True
            else:
                self._note_handled(self._next_batch_task, delivered=True)
            return self._next_batch
        try:
            if self._reporter.event_log is not None and not isinstance(ruling.error, StopIteration):
                self._reporter.event_log.note_raised(
                    ruling.error, self._loader_state.batches, ruling.error is self._failure
                )
            raise ruling.error
        finally:
            del ruling  # or the traceback's cycle would keep a dropped iterator's workers alive

    def _own_ruling(self) -> Ruling:
        try:
            return self._next_ruling()
        except Fatal as fatal:
            self._failure, self._failure_frames = fatal.error, fatal.error.__traceback__
            self._repeats_left = self._batches_left() - 1
            text = f"giving up: {show_error(fatal.error)}"
            self._reporter.report("failure", text, level=logging.INFO, **details_of(fatal.error))
            return Ruling(error=fatal.error)
        except Exception as error:  # the other ranks must hear of a timeout too
            return Ruling(error=error)

    def _batches_left(self) -> int:
        length = self._source.batches_in_epoch(self._index_sampler)
        return _REPEATS_WITH_NO_LENGTH if length is None else length - max(self._handled, self._num_yielded)

    def _fail_again(self, failure: BaseException) -> Ruling:
        """Raise the failure once for each batch left.

        A loop that catches every error must neither take the epoch for complete nor spin for ever.
        """
        if self._repeats_left > 0:
            self._repeats_left -= 1
            return Ruling(error=failure.with_traceback(self._failure_frames))
        self._finished = True
        delivered = count(self._num_yielded, "batch", "batches")
        text = f"this epoch ends short, after {delivered}, since the loader failed with {type(failure).__name__}."
        self._reporter.report("notice", text, level=logging.ERROR)
        return Ruling(error=StopIteration())

    def _next_ruling(self) -> Ruling:
        runner = self._runner
        if self._finished:
            return Ruling(error=StopIteration())
        if self._failure is not None:
            return self._fail_again(self._failure)
        if runner is None or self._closing:
            raise LoaderError("the loader was closed before this epoch ended; iterate it again for a new one")
        if self._drawing:
            raise Fatal(LoaderError("the sampler was interrupted, so this epoch can't go on; iterate the loader again"))
        if self._num_workers and os.getpid() != self._owner:
            raise LoaderError("this iterator's workers belong to the process that this one was forked from")
        if self._next_batch:
            return Ruling()
        tasks = self._tasks
        if self._unnoted is not None:
            self._note_handled(*self._unnoted)
            self._unnoted = None
        self._act_on_other_ranks()
        if self._next_batch_task in tasks:
            tasks.remove(self._next_batch_task)
        while True:
            if not tasks:
                self._top_up(runner, 1)
            if not tasks:
                self._judge.finish()
                if self._comparison is not None:
                    self._comparison.end_epoch()
                    self._act_on_other_ranks()
                self._watcher.finish(self._size.batches_drawn if self._source.has_keys and self._is_whole else None)
                self._act_on_finding()
                self._timings.epoch_length = self._handled or None
                self._finish()
                return Ruling(error=StopIteration())
            task = self._wait(tasks if not self._in_order else (tasks[0],), runner.scheduler)
            if task.ruling is None:
                if self._watcher.checks:
                    self._watcher.observe(task)
                if self._reporter.finding is not None:
                    self._act_on_finding()
                task.ruling = self._judge.rule(task, self)
            ruling: Ruling = task.ruling if self._pinner is None else self._pinned(task.ruling, self._pinner)
            if runner.scheduler is not None:
                self._look_ahead(runner, runner.scheduler.after_delivery(len(tasks) - 1) + 1)
            if runner.window and (len(tasks) <= runner.window or runner.scheduler is None):
                self._top_up(runner, runner.window + 1)
            self._handled += 1
            if task.cost is not None:
                self._timings.add(task.cost, task.keys, task.worker)
            if ruling.error is not None:
                self._unnoted = task, False  # so that a state saved after the error still has this batch to come
                task.ruling = None  # the error's frames refer to this iterator
                tasks.remove(task)
            elif ruling.dropped:
                self._note_handled(task, delivered=False)
                tasks.remove(task)
            else:
                self._next_batch, self._next_batch_task = [ruling.batch], task
                if isinstance(task.answer, Batch):  # so that only the user refers to the batch
                    task.answer.content = None
                task.ruling = task.side_jobs = None
            if not ruling.dropped:
                return ruling
            if self._epoch_log is not None:
                self._epoch_log.catch_up(waiting=time.monotonic() - self._began)

    def _note_handled(self, task: Task, delivered: bool) -> None:
        """A hook for `ResumableIterator`, which tracks the epoch's position."""

    def _wait(self, tasks: Sequence[Task], scheduler: Scheduler | None = None) -> Task:
        runner = self._runner
        assert runner is not None
        while (task := runner.wait(tasks, self._time_to_wait(_POLL if scheduler is None else _SHORT_POLL))) is None:
            self._act_on_finding()  # the mistake may be the cause of the wait
            self._check_time()
            if scheduler is not None:
                self._look_ahead(runner, scheduler.while_waiting(len(self._tasks), time.monotonic() - self._began))
        return task

    def _act_on_finding(self, is_fatal: bool = False) -> None:
        finding, self._reporter.finding = self._reporter.finding, None
        if finding is not None and (is_fatal or self._spec.options.checks == "raise"):
            raise Fatal(CheckFailed(finding))

    def _act_on_other_ranks(self) -> None:
        while self._comparison is not None and self._comparison.watcher.findings:
            check, text = self._comparison.watcher.findings.popleft()
            self._reporter.report_finding(check, text)
            self._act_on_finding(is_fatal=check == replicas.NAME and self._settings.options.lockstep is not False)

    def _time_to_wait(self, most: float = _POLL) -> float:
        return max(0.0, min(most, self._deadline - time.monotonic())) if self._timeout else most

    def _check_time(self) -> None:
        if self._epoch_log is not None:
            self._epoch_log.catch_up(waiting=time.monotonic() - self._began)
        if self._closing:
            raise LoaderError("the loader was closed while it waited for a batch")
        if time.monotonic() >= self._deadline:
            raise LoaderError(f"DataLoader timed out after {self._timeout} seconds")

    def _pinned(self, ruling: Ruling, pinner: Pinner) -> Ruling:
        if ruling.error is not None or ruling.dropped:
            return ruling
        if not isinstance(ruling.batch, Pinning):
            try:
                return Ruling(pinner.pin(ruling.batch))
            except Exception as error:
                return Ruling(error=error)
        while not ruling.batch.is_done(self._time_to_wait()):
            self._check_time()
        failure = ruling.batch.future.exception()
        return Ruling(ruling.batch.future.result()) if failure is None else Ruling(error=failure)

    def _run_side_job(
        self, task: Task, label: Hashable, keys: list[Any], evidence: Evidence | None, **job: Any
    ) -> Task:
        assert self._runner is not None
        task.side_jobs = task.side_jobs or {}
        side_job = task.side_jobs.get(label)  # there already if `timeout` cut the wait short
        if side_job is None:
            given, controls = keys if self._spec.batched else keys[0], job.pop("controls")
            side_job = self._make_task(given, task.job.seeds, side_seed=self._judge.side_job_seed, **job)
            side_job.worker, side_job.controls, side_job.evidence = task.worker, controls, evidence
            self._runner.submit(side_job)
            task.side_jobs[label] = side_job
            self._runner.dispatch()
        return self._wait((side_job,))

    def _later_tasks(self, task: Task) -> Iterator[Task]:
        assert self._runner is not None
        for at in itertools.count():
            self._top_up(self._runner, at + 1 + self._runner.window)
            if at >= len(self._tasks):
                return
            if self._tasks[at] is not task:
                yield self._wait((self._tasks[at],))

    def _copy_of_batch(self, task: Task) -> Any:
        assert isinstance(task.answer, Batch)
        batch = task.answer.content
        return duplicate(batch.future.result() if isinstance(batch, Pinning) else batch)

    def _shutdown_workers(self) -> None:
        """Frameworks call this by torch's name. Safe to call from any thread, and from a signal handler."""
        self._closing = True
        if self._peers is not None:
            self._peers.leave()
        if self._inside.acquire(timeout=4 * _POLL + 2):
            try:
                if not self._busy:  # otherwise next() is below us on the stack, and stops on its way out
                    self._stop()
            finally:
                self._inside.release()
