"""The part of the iterator that draws keys from the sampler, when torch would or earlier, and makes tasks of them."""

from __future__ import annotations

import math
import pickle
import time
import zlib
from collections import deque
from typing import Any, Iterator, Mapping, NamedTuple

from .._faults.budget import Budget
from .._faults.keys import identify_all
from .._faults.pickled_error import PickledError
from .._fetch.answers import BatchError
from .._fetch.choice import source_for
from .._fetch.jobs import Change, Job, Seeds
from .._fetch.judge import Judge
from .._fetch.sampling import EpochSize, batches_fixed_at_the_start, distributed_sampler_of
from .._fetch.source import Source
from .._fetch.spec import LoaderSpec
from .._fetch.tasks import Task
from .._observe.loader_state import LoaderState
from .._platform import generators, torch_internals
from .._tuning.timings import Timings
from . import overlap
from .runner import Runner

END: Any = object()


class _Guess(NamedTuple):
    keys: Iterator[Any]
    seeding: SampleSeeding


class KeyDrawer(torch_internals.BaseIterator):
    """torch's base class draws the seeds and starts the sampler, so the trainer's RNG state is torch's."""

    _keeps_epoch_position = False
    _loader_state: LoaderState
    _timings: Timings
    _serials: Iterator[int]
    # For each epoch:
    _spec: LoaderSpec
    _source: Source
    _judge: Judge
    _size: EpochSize
    _budget: Budget
    _seeding: SampleSeeding | None
    _changes: Mapping[str, Change] | None
    _epoch: int
    _start: Any = None  # see `Source.epoch_start`
    _tasks: deque[Task]  # submitted, in order
    _drawn: deque[Task]  # not yet submitted
    _empty_draws: int  # torch asks a sampler that has ended again, once for each batch
    _early_batches: float  # how many of the epoch's may be drawn before torch would
    _drawing: bool
    _may_guess = False  # under `overlap_epochs`
    _guess: _Guess | None
    _early: deque[Task]  # the guessed tasks that have been submitted
    _inherited: deque[Task]  # the last epoch's, until this one has asked for them

    def _start_sampler(self, loader: Any, is_first: bool) -> None:
        """torch starts it a second time if there are workers, and draws no seed for persistent ones' later epochs.

        With `seeding="sample"` every epoch starts it once and draws one seed.
        """
        if not is_first or (self._num_workers and not self._seeds_samples):
            super()._reset(loader, is_first)
        if not is_first and self._seeds_samples and not self._overlaps:
            self._base_seed = torch_internals.draw_seed(loader.generator)

    @property
    def _seeds_samples(self) -> bool:
        return self._spec.options.seeds_samples and source_for(self._spec).has_keys

    @property
    def _overlaps(self) -> bool:
        return self._spec.options.overlap_epochs and self._seeds_samples

    def _seed_epoch_by_its_number(self) -> None:
        """Call it before the epoch is counted."""
        state = self._loader_state
        if state.first_seed is None:
            state.first_seed = int(self._base_seed)
        self._base_seed = overlap.seed_of_epoch(state.first_seed, state.epochs + 1)
        KeyDrawer._draw_from(self, self._sampler_iter)

    def _draw_from(self, keys: Iterator[Any]) -> None:
        twin = overlap.seeded(self._index_sampler, int(self._base_seed)) if self._overlaps else None
        self._sampler_iter = keys if twin is None else iter(twin)

    def _go_on_into_the_next_epoch(self, runner: Runner, under_way: int) -> None:
        """As far as a key in quarantine, which only that epoch's judge can deal with."""
        state = self._loader_state
        if self._guess is None:
            seed = overlap.seed_of_epoch(state.first_seed or 0, state.epochs + 1)
            sampler = overlap.guess_next(self._index_sampler, seed)
            self._guess = _Guess(iter(sampler), SampleSeeding(seed, sampler))
        while self._may_guess and len(self._tasks) + len(self._early) < under_way:
            task = None if (given := next(self._guess.keys, END)) is END else self._make_task(given, None)
            if task is None or (state.quarantine and any(map(state.quarantine.holds, task.keys))):
                self._may_guess = False
                return
            seeds = self._guess.seeding.seeds_for(sum(len(each.keys) for each in self._early))
            task.job, task.controls = (
                task.job._replace(epoch=self._epoch + 1, seeds=seeds, is_early=True),
                state.latest_good,
            )
            runner.submit(task)
            self._early.append(task)

    def _made_early(self, task: Task) -> Task | None:
        """The task that was guessed in place of this one. At the first wrong guess, all are dropped."""
        early, job = self._inherited.popleft(), task.job
        is_plain = task.answer is None and not (job.avoid or job.once or job.changes)
        if is_plain and early.job.seeds == job.seeds and identify_all(early.keys) == identify_all(task.keys):
            early.budget, early.index = task.budget, task.index
            return early
        self._inherited.clear()
        return None

    def _may_look_ahead(self) -> bool:
        """Whether loading more than torch would leaves the random numbers and the keys as they are."""
        return self._source.has_keys and not self._persistent_workers and self._batches_to_draw_early() > 0

    def _batches_to_draw_early(self) -> float:
        # If keys repeat, whether a bad one is loaded a second time would depend on timing, and so would a resumed run.
        fixed = batches_fixed_at_the_start(self._index_sampler, may_repeat_keys=not self._keeps_epoch_position)
        if self._spec.tuned_from is None:
            return fixed
        sampler = getattr(self._index_sampler, "sampler", self._index_sampler)
        return fixed if fixed and getattr(sampler, "generator", None) is not None else math.inf

    def _look_ahead(self, runner: Runner, under_way: int) -> None:
        drawable = len(self._drawn) + self._early_batches - self._size.batches_drawn
        if under_way > len(self._tasks) and drawable > 0 and (self._drawn or not self._empty_draws):
            self._top_up(runner, int(min(under_way, len(self._tasks) + drawable)))

    def _top_up(self, runner: Runner, under_way: int) -> None:
        self._drawing = True  # stays set if Ctrl-C ends the sampler's generator or loses its keys
        while len(self._tasks) < under_way and (self._drawn or len(self._tasks) + self._empty_draws < under_way):
            if not self._drawn and not self._draw():
                continue
            task = self._drawn.popleft()
            if self._inherited and (early := self._made_early(task)) is not None:
                task = early
            elif task.answer is None and not runner.submit(task):
                break
            self._tasks.append(task)
        if self._may_guess and self._empty_draws:
            self._go_on_into_the_next_epoch(runner, under_way)
        self._drawing = False
        runner.dispatch()

    def _draw(self) -> bool:
        began = time.monotonic()
        task = self._next_task()
        self._timings.sampling += time.monotonic() - began
        if task is None:
            self._empty_draws += 1
            return False
        self._judge.prepare(task)
        self._drawn.append(task)
        return True

    def _next_task(self) -> Task | None:
        """For the sampler's next keys. None at its end."""
        size, seeding = self._size, self._seeding
        try:
            given = next(self._sampler_iter, END) if seeding is None else seeding.next_from(self._sampler_iter, END)
            if given is END:
                return None
            task = self._make_task(given, None, changes=None if size.batches_drawn else self._changes)
            if seeding is not None:
                task.job = task.job._replace(seeds=seeding.seeds_for(size.keys_drawn))
        except Exception as error:  # raised in its turn, after the batches before it
            task = Task(Job(-1), [], [], self._budget)
            task.answer = BatchError(PickledError(error))
        else:
            size.batches_drawn += 1
            size.keys_drawn += len(task.keys)
        return task

    def _make_task(self, given: Any, seeds: Seeds | None, **job: Any) -> Task:
        if not self._spec.batched:
            keys = [given.copy() if type(given) is list else given]  # a sampler may fill one list again
            given = keys[0]
        else:
            keys = list(given)
            if type(given) is list or isinstance(given, Iterator):
                given = keys
        seed, state = getattr(self, "_shared_seed", None), self._loader_state
        patience = state.patience if state.patience.as_of else None
        return Task(
            Job(next(self._serials), self._epoch, seed, state.has_loaded, seeds, patience, start=self._start, **job),
            given,
            keys,
            self._budget,
        )


# The trainer's part of `seeding="sample"`. A worker's is in `_fetch/keyed/loading.py`.


class SampleSeeding:
    """For one epoch. `skipped` counts the samples, of all ranks, that were loaded before the epoch was shared anew."""

    def __init__(self, epoch_seed: int, index_sampler: Any, skipped: int = 0) -> None:
        sampler = distributed_sampler_of(index_sampler)
        self._follows_keys = sampler is None and torch_internals.world_size() > 1
        if sampler is None:
            self._seed, self._first, self._stride = generators.derive_seed(epoch_seed, 0), 0, 1
        else:
            self._seed, self._first, self._stride = epoch_seed, skipped + sampler.rank, sampler.num_replicas
        self._samplers_seeds: dict[int, int] | None = None  # for each global generator that the sampler draws from

    def seeds_for(self, keys_before: int) -> Seeds:
        """Ranks that were seeded alike get the same numbers only for the same keys, as replicas must."""
        return self._seed, self._first + keys_before * self._stride, self._stride, self._follows_keys

    def next_from(self, sampler: Iterator[Any], end: Any) -> Any:
        """The sampler's next keys.

        The first are drawn at `iter()`. When the later ones are drawn depends on the number of workers, so these get
        random numbers of their own and leave the trainer's alone.
        """
        seeds = self._samplers_seeds
        if seeds is None:
            before, self._samplers_seeds = generators.capture(), {}
            keys = next(sampler, end)
            # From each generator's own state, so that ranks which agree on one still do.
            for number, (old, new) in enumerate(zip(before[: len(generators.GLOBALS)], generators.capture())):
                if old != new:
                    self._samplers_seeds[number] = zlib.crc32(pickle.dumps(new, 4)) << 16
            return keys
        if not seeds:
            return next(sampler, end)
        trainers = generators.capture()
        try:
            for number in seeds:
                seeds[number] += 1
                kind, generator = generators.GLOBALS[number]
                kind.reseed(generator, seeds[number])
            return next(sampler, end)
        finally:
            generators.restore_globals(trainers, seeds)
