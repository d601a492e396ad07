"""An iterator that tracks its position in the epoch, and can start from a saved one."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

from .._engine.drawing import SampleSeeding
from .._engine.epochs import Settings
from .._engine.iterator import LoaderIterator
from .._engine.runner import Runner
from .._faults.errors import LoaderError
from .._fetch.tasks import SavedWorker, Task
from .._platform import generators, torch_internals
from .._platform.generator_states import HELD, RngState
from .._tuning.scheduler import Scheduler
from . import samplers
from .keeper import Loaded, StateKeeper
from .plain import plain_rng
from .position import EpochPosition, load_workers, with_shared_values
from .replay import SamplerReplay
from .sharing import share_of

_BEFORE_ITER = ("sampler", "rng_before_iter")


class ResumableIterator(LoaderIterator):
    _keeps_epoch_position = True

    def __init__(self, loader: Any, settings: Settings, keeper: StateKeeper, is_read_ahead: Callable[[], bool]) -> None:
        self._keeper, self._ask_if_read_ahead = keeper, is_read_ahead
        self._loaded = keeper.loaded  # until the first epoch has begun
        super().__init__(loader, settings)

    # Starting an epoch

    def _set_up_base(self, loader: Any) -> None:
        if self._loaded is not None and self._loaded.workers is not None:  # torch's draws for those are in the past
            super()._set_up_base(torch_internals.WithoutDraws(loader))
            self._index_sampler = loader._index_sampler
        else:
            before = self._note_sampler()
            super()._set_up_base(loader)
            self._keeper.globals_used |= samplers.moved_since(before)

    def _start_sampler(self, loader: Any, is_first: bool) -> None:
        loaded = self._loaded
        if loaded is not None and loaded.epoch is not None:
            return
        is_first &= loaded is None or loaded.workers is None
        if not is_first or (self._num_workers and not self._seeds_samples):
            before = self._note_sampler()
            super()._start_sampler(loader, is_first)
            self._keeper.globals_used |= samplers.moved_since(before)

    def _note_sampler(self) -> RngState:
        rng = generators.capture()
        self._before_iter = {"sampler": self._keeper.sampling.save(), "rng_before_iter": plain_rng(rng)}
        return rng

    def _prepare_epoch(self, loader: Any) -> None:
        loaded, is_first = self._loaded, self._runner is None
        share = share_of(self._index_sampler) if loaded is None else loaded.share(self._index_sampler)
        if loaded is not None and loaded.workers is not None:
            self._take_up(loaded, loaded.workers)
        if is_first:
            self._dataset_at_start = self._keeper.dataset.save()
        super()._prepare_epoch(loader)
        if loaded is not None and loaded.epoch is not None:
            self._start = loaded.epoch.get("start") or self._start
        if self._seeding is not None and share is not None and share.skipped:
            self._seeding = SampleSeeding(int(self._base_seed), self._index_sampler, share.skipped)
        if self._seeding is None and not self._num_workers:
            self._keeper.globals_used.update(samplers.GLOBAL_NAMES)
        spec = self._spec
        at_start = {
            **self._before_iter,
            "number": self._judge.epoch,
            "job_epoch": self._first_epoch if is_first else self._epoch + 1,
            "base_seed": spec.base_seed,
            "epoch_seed": int(self._base_seed),
            "shared_seed": spec.shared_seed if is_first else getattr(self, "_shared_seed", None),
            "dataset": self._dataset_at_start,
            "start": self._start,
            "share": share and list(share),
            "in_order": self._in_order or not spec.workers,
            "is_persistent": bool(self._persistent_workers),
        }
        self._position = self._keeper.position = EpochPosition(spec.workers, at_start, self._budget)
        self._position.generators_before_first = self._keeper.sampling.generator_states()

    def _take_up(self, loaded: Loaded, workers: dict[str, Any]) -> None:
        """Take the saved seeds, and give the dataset the state that the saved workers started from."""
        epoch, fit, dataset = loaded.epoch, loaded.fit, self._keeper.dataset
        base_seed = workers["base_seed"]
        if not fit.keeps_workers:  # or they would repeat earlier numbers, or another rank's
            share = share_of(self._index_sampler)
            rank = 0 if share or fit.is_own else torch_internals.rank()  # replicas must stay alike
            place = (rank, share.rank if share else 0, loaded.state["epochs"] or 0)
            base_seed = generators.derive_seed(base_seed, *place, epoch["drawn"] if epoch else 0)
        self._spec = replace(self._spec, base_seed=base_seed, shared_seed=getattr(self, "_shared_seed", None))
        if fit.keeps_workers and self._num_workers:
            self._first_epoch = workers["job_epoch"] + (epoch is None)
        self._dataset_later = loaded.state["dataset"] if epoch is not None else dataset.save()
        if epoch is not None:
            self._loader_state.epochs = epoch["number"] - 1
            self._base_seed, self._shared_seed = epoch["epoch_seed"], epoch["shared_seed"]
            self._spec.shared_seed = epoch["shared_seed"]
            self._before_iter = {name: epoch[name] for name in _BEFORE_ITER}
        # A trainer that has loaded from a map-style dataset itself has no other copy of it.
        is_stream = loaded.state["loader"]["dataset kind"] == "stream"
        if is_stream or (self._num_workers and loaded.state["loader"]["num_workers"]):
            dataset.put_back(workers["dataset"], fit.is_own)
        else:
            dataset.put_back(self._dataset_later, fit.is_own)
        if is_stream and not self._num_workers:  # it will find its position itself
            self._dataset_later = None

    def _start_loading(self, runner: Runner) -> None:
        loaded, position = self._loaded, self._position
        self._loaded, self._first_epoch = None, 0
        if loaded is None or loaded.workers is None:
            if loaded is not None and loaded.unmade_generators and not self._num_workers and self._seeding is None:
                runner.resume([SavedWorker(RngState((*generators.capture()[:HELD], loaded.unmade_generators)))], 0)
            if not self._inherited:  # or the workers have no state to wait for
                position.workers = runner.settled_workers(self._timer()) or position.workers
        else:
            self._keeper.dataset.put_back(self._dataset_later, loaded.fit.is_own)  # the workers have their copies
            if loaded.epoch is not None:
                self._find_position(loaded, loaded.epoch)
            if loaded.fit.keeps_workers and self._can_resume_workers(runner, loaded):
                workers = with_shared_values(loaded.workers, loaded.state["dataset"], self._dataset_later)
                position.workers = load_workers(workers)
                position.next_worker = loaded.epoch["next_worker"] if loaded.epoch else 0
                runner.resume(load_workers(workers), position.next_worker)
        runner.follow_trainers_draws(position.trainers_draws)
        super()._start_loading(runner)

    def _timer(self) -> Callable[[], None]:
        """Gives `iter()` the time that `timeout` gives `next()`."""
        self._began = time.monotonic()
        self._deadline = self._began + (self._timeout or math.inf)
        return self._check_time

    def _can_resume_workers(self, runner: Runner, loaded: Loaded) -> bool:
        assert loaded.workers is not None
        has_states = any(each is not None for each in loaded.workers["dataset_states"])
        if not runner.keeps_positions and (has_states or (loaded.epoch is not None and self._seeding is None)):
            raise LoaderError(
                'resuming in mid-epoch needs supervised workers, num_workers=0, or seeding="sample" and a map-style '
                "dataset whose state_dict stays the same while it is read"
            )
        return runner.keeps_positions

    # Going on from the middle of an epoch

    def _find_position(self, loaded: Loaded, epoch: dict[str, Any]) -> None:
        position, self._is_whole = self._position, False
        position.load(epoch, loaded.fit.is_shared_anew)
        found: dict[int, tuple[Task, int]] = {}
        if self._source.has_keys:
            with generators.preserved():
                found = SamplerReplay(loaded, self._keeper.sampling, self, self._spec.batched).run()
        else:
            self._keeper.sampling.set_generator_states(loaded.state["sampler"]["generators"])
            self._draw_from(iter(self._index_sampler))
        for index, (task, keys_before) in sorted(found.items()):
            position.drawn, position.keys_drawn = index, keys_before
            if index in epoch["outstanding"]:
                self._draw_again(task, *(epoch["outstanding"][index] if loaded.fit.is_own else (None, None)))
            elif index in epoch["key_prints"]:
                position.last = index, task.keys
        position.drawn = 0 if loaded.fit.is_shared_anew else epoch["drawn"]
        position.keys_drawn = self._size.keys_drawn
        spares = [(found[index][0].keys, bad) for index, bad in position.spares if index in found]
        good_keys = [[key for at, key in enumerate(keys) if at not in bad] for keys, bad in spares]
        self._judge.resume(position.delivered, good_keys)
        self._num_yielded = position.delivered
        # These go on drawing from the global generators, whatever the script has done to them since the load.
        is_loaded_inline = not self._num_workers and not loaded.state["loader"]["num_workers"] and not self._seeding
        if loaded.fit.is_own and loaded.sets_globals and (is_loaded_inline or len(position.rng_before_draw) > 1):
            samplers.restore_globals(epoch["rng"], samplers.GLOBAL_NAMES)

    def _draw_from(self, keys: Iterator[Any], batches_before: int = 0, keys_before: int = 0) -> None:
        super()._draw_from(keys)
        self._size.batches_drawn, self._size.keys_drawn = batches_before, keys_before

    def _draw_again(self, task: Task, avoid: list[int] | None, once: list[int] | None) -> None:
        """Queue a batch that was under way at the save. The positions in quarantine are None for another rank's."""
        if avoid is None or once is None:
            self._judge.prepare(task)
        else:
            records = {position: self._loader_state.quarantine.record_of(task.keys[position]) for position in avoid}
            task.known = {position: record for position, record in records.items() if record is not None}
            task.job = task.job._replace(avoid=set(task.known), once=set(once))
        self._position.note_drawn(task)
        self._drawn.append(task)

    # Tracking the position

    def _draw(self) -> bool:
        position = self._position
        if position.drawn == 0 and not position.sampler_ended:
            position.generators_before_first = self._keeper.sampling.generator_states()
        before = generators.capture()
        has_drawn = super()._draw()
        moved = samplers.moved_since(before)
        if (moved or position.drawn == 0) and not position.sampler_ended:
            position.note_draw(before)
            self._keeper.globals_used |= moved
        if has_drawn:
            position.note_drawn(self._drawn[-1])
        position.sampler_ended |= not has_drawn
        return has_drawn

    def _fill_next_batch(self) -> list[Any]:
        if not self._handled:  # with no workers, such a dataset's own state would be a batch ahead
            is_bound = not self._num_workers and self._keeper.dataset.has_position
            self._is_read_ahead = not is_bound and self._ask_if_read_ahead()
        return super()._fill_next_batch()

    def _wait(self, tasks: Sequence[Task], scheduler: Scheduler | None = None) -> Task:
        """With no workers a batch moves the trainer's generators, and a signal handler may save the state meanwhile."""
        position = self._position
        if self._num_workers or tasks[0].answer is not None or tasks[0].index not in position.outstanding:
            return super()._wait(tasks, scheduler)
        position.rng_before_batch = position.rng_before_batch or generators.capture()
        try:
            position.is_loading = True
            return super()._wait(tasks, scheduler)
        finally:
            position.is_loading = False

    def _note_handled(self, task: Task, delivered: bool) -> None:
        self._position.note_handled(task, delivered)
        self._keeper.position = self._position  # another iterator may have been made, for a peek

    def _finish(self) -> None:
        super()._finish()
        self._position.finished = True
