"""An iterator that tracks its position in the epoch, and can start from a saved one."""

from __future__ import annotations

import types
import weakref
from dataclasses import replace
from typing import Any

from ..._core.tasks import Task
from ..._platform import generators, torch_internals
from ..._sources.fingerprint import fingerprint
from ..iterator import END, LoaderIterator, Settings
from ..runner import Runner
from .epoch_position import EpochPosition, load_histories
from .plain import plain_rng, rng_from
from .samplers import generator_states, sampler_state, set_generator_states, set_sampler_state


class ResumableIterator(LoaderIterator):
    _keeps_epoch_position = True

    def __init__(self, loader: Any, settings: Settings, saved: dict[str, Any] | None) -> None:
        self._saved = saved
        self._loader = weakref.ref(loader)
        self._rng_at_entry = generators.capture()
        self._note_sampler(loader)
        super().__init__(loader, settings)

    def _note_sampler(self, loader: Any) -> None:
        self._before_iter = {"sampler": sampler_state(loader), "rng_before_iter": plain_rng(generators.capture())}

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._note_sampler(loader)
        super()._reset(loader, first_iter)

    def _prepare_epoch(self, loader: Any) -> None:
        saved, spec = self._saved, self._spec
        if saved is not None:
            self._loader_state.epochs = saved["number"] - 1
            self._spec = spec = replace(spec, base_seed=saved["base_seed"], shared_seed=saved["shared_seed"])
            self._before_iter = {name: saved[name] for name in self._before_iter}
        is_first = self._runner is None
        super()._prepare_epoch(loader)
        shared_seed = spec.shared_seed if is_first else getattr(self, "_shared_seed", None)
        seeds = {"number": self._judge.epoch, "base_seed": spec.base_seed, "shared_seed": shared_seed}
        self._mark = loader._epoch_position = EpochPosition(spec.workers, {**self._before_iter, **seeds}, self._budget)
        self._sampling = types.SimpleNamespace(_index_sampler=self._index_sampler, generator=loader.generator)
        self._mark.generators_before_first = generator_states(self._sampling)

    def _start_loading(self, runner: Runner) -> None:
        saved, mark = self._saved, self._mark
        self._saved = None
        if saved is None:
            for worker, (rng, counts) in enumerate(runner.settled_states()):
                mark.worker_rngs[worker], mark.histories[worker].later_counts = rng, counts
        else:
            mark.load(saved)
            is_own = saved["rank"] == torch_internals.rank()
            spares = self._source.resume_sampler(lambda: self._draw_again(saved, check=is_own))
            self._judge.resume(mark.delivered, spares)
            self._num_yielded = mark.delivered
            # With workers, the trainer's RNG state is left alone, unless the sampler draws from it during the epoch.
            shares_them = not self._num_workers or len(mark.rng_before_draw) > 1
            generators.restore(rng_from(saved["rng"]) if shares_them and is_own else self._rng_at_entry)
            runner.resume(mark.worker_rngs, load_histories(saved), mark.next_worker)
        runner.follow_trainers_draws(mark.trainers_draws)
        super()._start_loading(runner)

    def _draw_again(self, saved: dict[str, Any], check: bool) -> list[list[Any]]:
        """Run the sampler up to where it was, loading nothing. Returns the latest good keys, for substitutes."""
        mark, spares = self._mark, dict(self._mark.spares)
        set_sampler_state(self._sampling, saved["sampler"])
        generators.restore(rng_from(saved["rng_before_iter"]))
        self._sampler_iter = iter(self._index_sampler)
        set_generator_states(self._sampling, mark.generators_before_first)
        found = {}
        for index in range(mark.drawn):
            if index in mark.rng_before_draw:
                generators.restore(mark.rng_before_draw[index])
            given = next(self._sampler_iter, END)
            if given is END:
                raise ValueError(
                    f"the state is at batch {mark.drawn} of its epoch, and this sampler gives only {index}"
                )
            if index in saved["key_prints"] or index in spares:
                found[index] = self._make_task(given)
            if check and index in saved["key_prints"] and fingerprint(found[index].keys) != saved["key_prints"][index]:
                raise ValueError(
                    f"the sampler gives other keys for batch {index} than when the state was saved. It has changed, "
                    "or it has a state that it doesn't offer through state_dict and load_state_dict."
                )
        self._redraw(saved, found)
        return [[key for at, key in enumerate(found[index].keys) if at not in bad] for index, bad in mark.spares]

    def _redraw(self, saved: dict[str, Any], found: dict[int, Task]) -> None:
        mark, drawn = self._mark, self._mark.drawn
        for index, task in found.items():
            if index in saved["outstanding"]:
                avoid, once = saved["outstanding"][index]
                records = {position: self._loader_state.quarantine.record_of(task.keys[position]) for position in avoid}
                task.known = {position: record for position, record in records.items() if record is not None}
                task.job = task.job._replace(avoid=set(task.known), once=set(once))
                mark.drawn = index
                mark.note_drawn(task)
                self._drawn.append(task)
            elif index in saved["key_prints"]:
                mark.last = (index, task.keys)
            self._size.batches_drawn += 1
            self._size.keys_drawn += len(task.keys)
        mark.drawn = drawn

    def _draw(self) -> bool:
        mark = self._mark
        if mark.drawn == 0:
            mark.generators_before_first = generator_states(self._sampling)
        before = generators.capture()
        if not super()._draw():
            return False
        mark.note_draw(before)
        mark.note_drawn(self._drawn[-1])
        return True

    def _note_handled(self, task: Task, delivered: bool) -> None:
        self._mark.note_handled(task, delivered)
        if (loader := self._loader()) is not None:  # another iterator may have been made, for a peek
            vars(loader)["_epoch_position"] = self._mark

    def _finish(self) -> None:
        super()._finish()
        self._mark.finished = True
