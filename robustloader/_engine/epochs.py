"""The part of the iterator that begins and ends epochs, and starts and stops their workers."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
from collections import deque
from dataclasses import replace
from typing import Any, Iterator, Protocol

from .._cache import context
from .._checks.stale_dataset import StaleDataset
from .._checks.watcher import EpochWatcher
from .._faults.batch_rules import RULES, Ruling
from .._faults.budget import Budget
from .._faults.hangs import SHORT_TIME_TO_FINISH, TIME_TO_FINISH
from .._fetch.choice import source_class, source_for
from .._fetch.sampling import batches_fixed_at_the_start
from .._fetch.spec import LoaderSpec
from .._observe.dataset_identity import unwrap_subsets
from .._observe.epoch_log import EpochLog, begin_epoch_log
from .._observe.loader_state import LoaderState, summary_of
from .._observe.reporter import Reporter
from .._options import Options, Reach
from .._platform import generators, torch_internals
from .._ranks.comparison import Comparison
from .._ranks.peers import comparison_for, peers_for
from .._tuning.look_ahead import TORCHS_DEPTH, Auto
from .._tuning.timings import TrainerClock
from . import overlap
from .drawing import KeyDrawer, SampleSeeding
from .pinning import Pinner
from .runner import Runner, make_runner

_STREAMS_SEEDING = (
    'seeding="sample" needs a map-style dataset. This one is a stream, so it keeps torch\'s seeding, and its batches '
    "depend on num_workers."
)


class Settings(Protocol):
    @property
    def options(self) -> Options:
        """Unchecked, since users may change them between epochs."""

    @property
    def loader_state(self) -> LoaderState: ...


class EpochLifecycle(KeyDrawer):
    _epoch_log: EpochLog | None = None
    _comparison: Comparison | None = None
    _handled: int
    _first_epoch = 0  # the number, in jobs, of the first epoch that new workers load

    def __init__(self, loader: Any, settings: Settings) -> None:
        self._settings = settings
        self._loader_state = settings.loader_state
        self._reporter = Reporter(torch_internals.rank(), settings.options.on_event, self._loader_state.reported)
        self._reporter.on_recovery = self._loader_state.note_outage
        self._timings = self._loader_state.timings
        self._clock = TrainerClock(self._timings)
        with self._among_peers(), self._clock.starting_an_epoch():
            self._set_up(loader, settings)

    @contextlib.contextmanager
    def _among_peers(self) -> Iterator[None]:
        """Wraps the start of an epoch, so that the other ranks hear of an error from `iter()` too."""
        options = self._settings.options
        self._peers = peers_for(options.lockstep, RULES.get(options.on_error, RULES["replace"]), self._reporter)
        try:
            yield
        except Exception as error:
            if self._reporter.event_log is not None:
                self._reporter.event_log.note_raised(error, self._loader_state.batches)
            if self._peers is not None:
                self._peers.settle(Ruling(error=error), lambda: None)
            raise

    def _set_up(self, loader: Any, settings: Settings) -> None:
        options = settings.options.checked().sent_to(Reach.WORKERS)
        self._set_up_base(loader)
        tuned_from = self._count_workers(loader, options)
        if self._num_workers == 0 and self._timeout != 0:
            raise AssertionError("timeout needs num_workers > 0, as in torch")
        self._in_order = getattr(loader, "in_order", True)
        depth: Any = Auto.in_place_of(loader.prefetch_factor)
        self._asks_to_look_ahead = isinstance(depth, Auto)
        self._spec = LoaderSpec(
            dataset=self._dataset,
            collate_fn=self._collate_fn,
            worker_init_fn=torch_internals.sharding_init_fn(self, loader.worker_init_fn),
            options=options,
            dataset_kind=self._dataset_kind,
            batched=self._auto_collation,
            drop_last=self._drop_last,
            workers=self._num_workers,
            base_seed=int(self._base_seed),
            shared_seed=getattr(self, "_shared_seed", None),
            resumable=self._keeps_epoch_position,
            tuned_from=tuned_from,
            depth=TORCHS_DEPTH if depth is None else int(depth),
        )
        self._reporter.subset_indices = unwrap_subsets(self._dataset)[1]
        self._runner: Runner | None = None
        self._early = deque()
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
        timings = self._timings
        if timings.tuned_from != loader.num_workers:  # otherwise an epoch starts where the last one ended
            timings.tuned_from, timings.tuned_workers = loader.num_workers, 0
        return max(1, min(timings.tuned_workers or loader.num_workers, options.max_workers)) if is_tuned else None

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
        spec, options = self._spec, self._settings.options.checked().sent_to(Reach.WORKERS)
        new = replace(spec, options=options)
        if replace(options, max_bad=spec.options.max_bad) != spec.options:
            self._stop()
        if self._runner is None:  # or the new workers would draw the first epoch's numbers again
            new.base_seed = generators.derive_seed(spec.base_seed, self._loader_state.epochs)
            new.tuned_from, new.workers = self._count_workers(loader, options), self._num_workers
        self._spec = new
        self._reporter.on_event = self._settings.options.on_event

    def _prepare_epoch(self, loader: Any) -> None:
        spec = self._spec
        if self._overlaps:
            self._seed_epoch_by_its_number()
        self._inherited, self._early = self._early, deque()
        if self._overlaps and self._persistent_workers:
            obstacle = overlap.obstacle(self._index_sampler, spec.dataset)
            if obstacle is not None and self._reporter.is_first("overlap"):
                self._reporter.report("notice", f"overlap_epochs loads no batches early, since {obstacle}.")
            self._may_guess = obstacle is None
        else:
            self._may_guess = False
        self._guess = None
        self._seeding = SampleSeeding(int(self._base_seed), self._index_sampler) if self._seeds_samples else None
        self._tasks, self._drawn, self._empty_draws = deque(), deque(), 0
        self._finished = self._closing = self._drawing = False
        self._failure: BaseException | None = None
        self._failure_frames: Any = None
        last = (None, False) if self._runner is None else (self._start, self._handled > 0)
        self._repeats_left = self._handled = 0
        self._next_batch: list[Any] = []
        self._unnoted: tuple[Any, bool] | None = None  # arguments for `_note_handled`, at the next call of `next()`
        self._is_whole = True  # the epoch is not the rest of a saved one
        self._next_batch_task: Any = None  # the task whose batch was last put in `_next_batch`
        self._source = source_for(spec)
        self._start = self._source.epoch_start(*last)
        self._size = self._source.epoch_size(self._index_sampler)
        self._budget = Budget(spec.options.max_bad, self._size)
        self._judge = self._source.make_judge(self._loader_state, self._reporter, self._budget, self._index_sampler)
        self._watcher = EpochWatcher(spec, self._index_sampler, self._loader_state.recent_epochs, self._reporter)
        self._comparison = comparison_for(self._loader_state) if spec.options.checks is not None else None
        if self._comparison is not None:
            in_step = self._settings.options.lockstep is not False
            self._comparison.begin_epoch(self, self._index_sampler, spec.dataset, self._in_order, in_step)
        if self._runner is None:
            self._stale_dataset = StaleDataset(spec.dataset, self._persistent_workers and bool(spec.options.checks))
        context.begin_epoch(self._reporter.report_finding if spec.options.checks is not None else lambda *_: None)
        self._changes = self._stale_dataset.changes()
        timings = self._timings
        timings.epoch_length = timings.epoch_length or batches_fixed_at_the_start(self._index_sampler, True) or None
        if self._runner is None:
            timings.workers, timings.most_workers = spec.first_workers, spec.workers
        timings.is_stream, timings.is_tuned = not self._source.has_keys, spec.tuned_from is not None
        timings.has_persistent_workers = bool(self._persistent_workers)
        if self._loader_state.epochs == 2 and spec.workers and self._source.has_keys and not self._overlaps:
            timings.may_overlap = overlap.obstacle(self._index_sampler, spec.dataset) is None
        if self._runner is None and self._source.has_keys:
            timings.to_cache = context.function_to_cache(unwrap_subsets(spec.dataset)[0])

    def _begin_epoch(self, loader: Any) -> None:
        self._prepare_epoch(loader)
        spec = self._spec
        log_dir = self._settings.options.log_dir
        self._epoch_log = begin_epoch_log(
            self,
            log_dir,
            spec.dataset,
            spec.options,
            spec.first_workers,
            self._loader_state,
            self._reporter,
            self._runner is None,
            lambda: self._source.batches_in_epoch(self._index_sampler),
        )
        if spec.options.seeding == "sample" and self._seeding is None and self._reporter.is_first("stream's seeding"):
            self._reporter.report("notice", _STREAMS_SEEDING)
        if spec.options.overlap_epochs and not self._overlaps and self._reporter.is_first("stream's overlap"):
            self._reporter.report("notice", "overlap_epochs does nothing for a stream.")
        if self._runner is None:
            self._pinner = Pinner(self._pin_memory_device, spec.options.recovery_timeout) if self._pin_memory else None
            self._timings.may_look_ahead = bool(spec.workers) and self._may_look_ahead()
            looks_ahead = self._timings.looks_ahead = self._asks_to_look_ahead and self._timings.may_look_ahead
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
            self._stop(SHORT_TIME_TO_FINISH)
            raise

    def _start_loading(self, runner: Runner) -> None:
        self._top_up(runner, runner.window or int(self._seeding is not None))
        if runner.scheduler is not None:
            self._look_ahead(runner, runner.scheduler.while_waiting(len(self._tasks), 0.0))
        runner.await_workers(self._timeout or math.inf)

    def _finish(self) -> None:
        self._finished, self._next_batch = True, []
        if self._epoch_log is not None:
            self._epoch_log.end("finished")
        if self._persistent_workers and self._runner is not None:
            if not self._early:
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

    def _stop(self, seconds: float = TIME_TO_FINISH) -> None:
        runner, self._runner = self._runner, None
        self._tasks.clear()
        self._early.clear()
        self._inherited.clear()
        if self._comparison is not None:
            self._comparison.leave()
        if self._epoch_log is not None:
            self._epoch_log.end("left" if self._failure is None else "failed")
        if runner is not None and (os.getpid() == self._owner or not self._num_workers):
            began = time.monotonic()
            runner.close(seconds if self._failure is None else SHORT_TIME_TO_FINISH)
            if self._busy and self._handled:  # otherwise it isn't counted as a wait
                self._timings.starting += time.monotonic() - began
            self._summarise()
