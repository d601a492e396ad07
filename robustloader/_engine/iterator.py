"""The iterator: beginning and ending epochs, and handing out batches in order."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import threading
import time
from collections import deque
from dataclasses import replace
from typing import Any, Callable, Hashable, Iterator, Protocol, Sequence

from .._checks.stale_dataset import StaleDataset
from .._checks.watcher import EpochWatcher
from .._core.answers import Batch
from .._core.batch_rules import RULES, Ruling
from .._core.budget import Budget
from .._core.errors import CheckFailed, LoaderError
from .._core.jobs import Purpose
from .._core.options import Options, error_classes, read_options
from .._core.tasks import Fatal, Task
from .._core.text import count, show_error
from .._observe.dataset_identity import unwrap_subsets
from .._observe.epoch_log import EpochLog, begin_epoch_log
from .._observe.event_log import details_of
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._observe.summary import summary_of
from .._platform import generators, torch_internals
from .._ranks.peers import peers_for
from .._sources.choice import source_class, source_for
from .._sources.sampling import batches_fixed_at_the_start
from .._sources.spec import LoaderSpec
from .choice import make_runner
from .drawing import KeyDrawer
from .pinning import Pinner, Pinning
from .runner import Runner
from .scheduler import Scheduler
from .seeding import SampleSeeding
from .trainer_clock import TrainerClock

_POLL, _SHORT_POLL = 0.25, 0.02
_REPEATS_WITH_NO_LENGTH = 100
_STREAMS_SEEDING = (
    'seeding="sample" needs a map-style dataset. This one is a stream, so it keeps torch\'s seeding, and its batches '
    "depend on num_workers."
)


class Settings(Protocol):
    """What the iterator reads of a loader's options, besides those that `read_options` checks and copies."""

    @property
    def on_error(self) -> str: ...
    @property
    def validate(self) -> Callable[[Any], Any] | None: ...
    @property
    def raise_on(self) -> Any: ...
    @property
    def lockstep(self) -> Any: ...
    @property
    def log_dir(self) -> Any: ...
    @property
    def on_event(self) -> Callable[[Any], object] | None: ...
    @property
    def loader_state(self) -> LoaderState: ...


class LoaderIterator(KeyDrawer):
    _epoch_log: EpochLog | None = None
    _first_epoch = 0  # the number, in jobs, of the first epoch that new workers load

    def __init__(self, loader: Any, settings: Settings) -> None:
        self._settings = settings
        self._loader_state = settings.loader_state
        self._reporter = Reporter(torch_internals.rank(), settings.on_event, self._loader_state.reported)
        self._timings = self._loader_state.timings
        self._clock = TrainerClock(self._timings)
        with self._among_peers(), self._clock.starting_an_epoch():
            self._set_up(loader, settings)

    @contextlib.contextmanager
    def _among_peers(self) -> Iterator[None]:
        """Wraps the start of an epoch, so that the other ranks hear of an error from `iter()` too."""
        self._peers = peers_for(
            self._settings.lockstep, RULES.get(self._settings.on_error, RULES["replace"]), self._reporter
        )
        try:
            yield
        except Exception as error:
            if self._reporter.event_log is not None:
                self._reporter.event_log.note_raised(error, self._loader_state.batches)
            if self._peers is not None:
                self._peers.settle(Ruling(error=error), lambda: None)
            raise

    def _set_up(self, loader: Any, settings: Settings) -> None:
        options = read_options(settings)
        self._set_up_base(loader)
        tuned_from = self._count_workers(loader, options)
        if self._num_workers == 0 and self._timeout != 0:
            raise AssertionError("timeout needs num_workers > 0, as in torch")
        self._in_order = getattr(loader, "in_order", True)
        self._spec = LoaderSpec(
            dataset=self._dataset,
            collate_fn=self._collate_fn,
            worker_init_fn=torch_internals.sharding_init_fn(self, loader.worker_init_fn),
            validate=settings.validate,
            options=options,
            dataset_kind=self._dataset_kind,
            batched=self._auto_collation,
            drop_last=self._drop_last,
            workers=self._num_workers,
            base_seed=int(self._base_seed),
            shared_seed=getattr(self, "_shared_seed", None),
            resumable=self._keeps_epoch_position,
            raise_on=error_classes(settings.raise_on),
            tuned_from=tuned_from,
        )
        self._reporter.subset_indices = unwrap_subsets(self._dataset)[1]
        self._runner: Runner | None = None
        self._owner = os.getpid()
        self._serials = itertools.count()
        self._inside = threading.RLock()  # held during next()
        self._busy = self._closing = False
        self._deadline = math.inf
        if self._num_workers == 0:
            torch_internals.shard_inline(self)
        self._start_sampler(loader, is_first=True)
        self._begin_epoch(loader)

    def _count_workers(self, loader: Any, options: Options) -> int | None:
        """Set `_num_workers`. Under autotune that is the most, and this returns how many to start with."""
        is_tuned = options.autotune and source_class(self._dataset_kind).has_keys
        self._num_workers = options.max_workers if is_tuned else loader.num_workers
        state = self._loader_state
        if state.tuned_from != loader.num_workers:  # otherwise an epoch starts where the last one ended
            state.tuned_from, state.tuned_workers = loader.num_workers, 0
        return max(1, min(state.tuned_workers or loader.num_workers, options.max_workers)) if is_tuned else None

    def _set_up_base(self, loader: Any) -> None:
        """This starts the sampler, and draws the base seed."""
        super().__init__(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch calls this for each later epoch of persistent workers."""
        self._summarise()
        if self._epoch_log is not None:
            self._epoch_log.end("left")
        self._follow_options(loader)
        with self._among_peers(), self._clock.starting_an_epoch():
            self._start_sampler(loader, is_first=False)
            self._begin_epoch(loader)

    def _follow_options(self, loader: Any) -> None:
        """Persistent workers are replaced only if an option that they use has changed."""
        if hasattr(loader, "_protection"):  # a patched loader takes its options from its patch
            self._settings = loader._protection()
        spec, settings, options = self._spec, self._settings, read_options(self._settings)
        new = replace(spec, options=options, validate=settings.validate, raise_on=error_classes(settings.raise_on))
        has_same_options = replace(options, max_bad=spec.options.max_bad) == spec.options
        if not has_same_options or (new.validate, new.raise_on) != (spec.validate, spec.raise_on):
            self._stop()
        if self._runner is None:  # or the new workers would draw the first epoch's numbers again
            new.base_seed = generators.derive_seed(spec.base_seed, self._loader_state.epochs)
            new.tuned_from, new.workers = self._count_workers(loader, options), self._num_workers
        self._spec = new
        self._reporter.on_event = settings.on_event

    def _prepare_epoch(self, loader: Any) -> None:
        spec = self._spec
        self._seeding = SampleSeeding(int(self._base_seed), self._index_sampler) if self._seeds_samples else None
        self._tasks, self._drawn, self._empty_draws = deque(), deque(), 0
        self._finished = self._closing = self._drawing = False
        self._failure: BaseException | None = None
        self._failure_frames: Any = None
        self._repeats_left = self._handled = 0
        self._next_batch: list[Any] = []
        self._next_batch_task: Any = None  # the task whose batch was last put in `_next_batch`
        self._source = source_for(spec)
        self._size = self._source.epoch_size(self._index_sampler)
        self._budget = Budget(spec.options.max_bad, self._size)
        self._judge = self._source.make_judge(self._loader_state, self._reporter, self._budget, self._index_sampler)
        self._watcher = EpochWatcher(spec, self._index_sampler, self._loader_state.recent_epochs, self._reporter)
        if self._runner is None:
            self._stale_dataset = StaleDataset(spec.dataset, self._persistent_workers and bool(spec.options.checks))
        self._changes = self._stale_dataset.changes()
        timings = self._timings
        timings.epoch_length = timings.epoch_length or batches_fixed_at_the_start(self._index_sampler, True) or None
        if self._runner is None:
            timings.workers, timings.most_workers = spec.first_workers, spec.workers
        timings.is_stream, timings.is_tuned = not self._source.has_keys, spec.tuned_from is not None
        timings.has_persistent_workers = bool(self._persistent_workers)

    def _begin_epoch(self, loader: Any) -> None:
        self._prepare_epoch(loader)
        spec = self._spec
        log_dir = self._settings.log_dir
        self._epoch_log = begin_epoch_log(
            self,
            log_dir,
            spec.dataset,
            spec.options,
            spec.first_workers,
            self._loader_state,
            self._reporter,
            self._runner is None,
        )
        if spec.options.seeding == "sample" and self._seeding is None and self._reporter.is_first("stream's seeding"):
            self._reporter.report("notice", _STREAMS_SEEDING)
        if self._runner is None:
            self._pinner = Pinner(self._pin_memory_device, spec.options.recovery_timeout) if self._pin_memory else None
            looks_ahead = self._may_look_ahead(loader)
            self._runner = make_runner(
                loader, self._source, self._loader_state, self._reporter, self._pinner, looks_ahead
            )
            self._epoch = self._first_epoch
        else:
            self._epoch += 1
        runner = self._runner
        self._early_batches = self._batches_to_draw_early() if runner.scheduler is not None else 0
        try:
            runner.begin_epoch(self._epoch)
            self._start_loading(runner)
        except BaseException:
            self._stop()
            raise

    def _start_loading(self, runner: Runner) -> None:
        self._top_up(runner, runner.window or int(self._seeding is not None))
        if runner.scheduler is not None:
            self._look_ahead(runner, runner.scheduler.while_waiting(len(self._tasks), 0.0))
        runner.await_workers(self._timeout or math.inf)

    def __next__(self) -> Any:
        # The base class does the length check and the profiler's record.
        if self._IterableDataset_len_called is not None or torch_internals.profiler_is_on():
            return super().__next__()
        holder = self._fill_next_batch()
        self._num_yielded += 1
        return holder.pop()

    def _next_data(self) -> Any:
        return self._fill_next_batch().pop()

    def _fill_next_batch(self) -> list[Any]:
        """The next batch, in a one-item list. The batch stays due until it is popped, so Ctrl-C can't lose it."""
        began = self._began = time.monotonic()
        self._deadline = began + self._timeout if self._timeout else math.inf
        with self._inside:
            try:
                self._busy = True
                ruling = self._own_ruling()
                self._clock.note_wait(began, time.monotonic())
                if self._peers is not None:
                    ruling = self._peers.settle(ruling, self._check_time)
                    if self._next_batch and isinstance(ruling.error, StopIteration):
                        self._finish()
            finally:
                self._busy = False
                self._loader_state.wait_seconds += time.monotonic() - began
                if self._epoch_log is not None:
                    self._epoch_log.catch_up()
                if self._failure is not None or self._closing:
                    self._stop()
        if ruling.error is None:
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
        if self._next_batch_task in tasks:
            tasks.remove(self._next_batch_task)
        while True:
            if not tasks:
                self._top_up(runner, 1)
            if not tasks:
                self._judge.finish()
                self._watcher.finish()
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
            if ruling.error is not None or ruling.dropped:
                self._note_handled(task, delivered=False)
                tasks.remove(task)
            else:
                self._next_batch, self._next_batch_task = [ruling.batch], task
                if isinstance(task.answer, Batch):  # so that only the user refers to the batch
                    task.answer.content = None
                task.ruling = task.side_jobs = task.redone = None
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

    def _act_on_finding(self) -> None:
        finding, self._reporter.finding = self._reporter.finding, None
        if finding is not None and self._spec.options.checks == "raise":
            raise Fatal(CheckFailed(finding))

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

    def _run_side_job(self, task: Task, label: Hashable, keys: list[Any], **job: Any) -> Task:
        assert self._runner is not None
        task.side_jobs = task.side_jobs or {}
        side_job = task.side_jobs.get(label)  # there already if `timeout` cut the wait short
        if side_job is None:
            is_one_key = not self._spec.batched and job.get("purpose", 0) < Purpose.TRIAL
            given = keys[0] if is_one_key else keys
            side_job = self._make_task(given, task.job.seeds, side_seed=self._judge.side_job_seed, **job)
            side_job.worker = task.worker
            self._runner.submit(side_job)
            task.side_jobs[label] = side_job
            self._runner.dispatch()
        return self._wait((side_job,))

    def _finish(self) -> None:
        self._finished, self._next_batch = True, []
        if self._epoch_log is not None:
            self._epoch_log.end("finished")
        if self._persistent_workers and self._runner is not None:
            self._runner.end_epoch()
            self._summarise()
        else:
            self._stop()

    def _summarise(self) -> None:
        if self._reporter.had_fault:
            self._reporter.report(
                "summary", f"end of an epoch that had faults. So far: {summary_of(self._loader_state)}."
            )
            self._reporter.had_fault = False

    def _stop(self) -> None:
        runner, self._runner = self._runner, None
        self._tasks.clear()
        if self._epoch_log is not None:
            self._epoch_log.end("left" if self._failure is None else "failed")
        if runner is not None and (os.getpid() == self._owner or not self._num_workers):
            began = time.monotonic()
            runner.close()
            if self._busy and self._handled:  # otherwise it isn't counted as a wait
                self._timings.starting += time.monotonic() - began
            self._summarise()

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
