"""The part of the iterator that draws keys from the sampler, when torch would or earlier, and makes tasks of them."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any, Iterator, Mapping

from .._core.answers import BatchError
from .._core.checks import Change
from .._core.jobs import Job, Seeds
from .._core.tasks import Task
from .._core.timings import Timings
from .._faults.budget import Budget
from .._faults.pickled_error import PickledError
from .._observe.loader_state import LoaderState
from .._platform import torch_internals
from .._sources.choice import source_for
from .._sources.interface import Source
from .._sources.judge import Judge
from .._sources.sampling import EpochSize, batches_fixed_at_the_start
from .._sources.spec import LoaderSpec
from .runner import Runner
from .seeding import SampleSeeding

END: Any = object()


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

    def _start_sampler(self, loader: Any, is_first: bool) -> None:
        """torch starts it a second time if there are workers, and draws no seed for persistent ones' later epochs.

        With `seeding="sample"` every epoch starts it once and draws one seed.
        """
        if not is_first or (self._num_workers and not self._seeds_samples):
            super()._reset(loader, is_first)
        if not is_first and self._seeds_samples:
            self._base_seed = torch_internals.draw_seed(loader.generator)

    @property
    def _seeds_samples(self) -> bool:
        return self._spec.options.seeds_samples and source_for(self._spec).has_keys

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
            if task.answer is None and not runner.submit(task):
                break
            self._tasks.append(task)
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
