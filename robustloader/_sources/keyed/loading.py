"""Loading a batch's samples from a map-style dataset.

A clean batch costs a heartbeat for each sample, and a cheap read of the generators that the dataset uses.
After a failure, the rest of the batch goes through `load_carefully`. Earlier samples are kept, not loaded again.
"""

from __future__ import annotations

import functools
import operator
from time import perf_counter
from typing import Any, Callable

from ..._core.jobs import Job, Seeds
from ..._core.rng_state import RngState
from ..._faults.backoff import retry_pause
from ..._faults.keys import identify, identify_all
from ..._faults.records import FAILURES_BEFORE_SEARCH, WHOLE_BATCH, Phase
from ..._platform import generators, torch_internals
from ..._platform.seeder import Seeder
from ..._transport.status_page import PASSED, POSITION, STOP
from .. import failures, files
from ..attempts import Attempts, KnownGoodKeys, timed_attempt
from ..draft import Draft
from ..first_loads import FirstLoads
from ..heartbeat import Heartbeat, RaiseError, Signal, Stopped
from ..spec import LoaderSpec


class Batched:
    """What `__getitems__` gave for one key, when that is a batch and not a list of samples."""

    def __init__(self, content: Any) -> None:
        self.content = content


def are_samples(result: Any, count: int) -> bool:
    return type(result) is list and len(result) == count


class KeyLoader:
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, own_collate: bool) -> None:
        self._dataset = spec.dataset
        self._heartbeat = heartbeat
        self._raises = spec.options.rules.raises
        self._retries = spec.options.retries
        self._tracker = generators.Tracker()
        if spec.options.seeds_samples:
            self._seeder = Seeder()
            self._seeder.look_for_twins()
        self._has_loaded_seeded = False
        self._has_failed = False
        self.load_many: Any = torch_internals.batched_loader_of(spec.dataset) if spec.batched else None
        self.load_one = _one_at_a_time(spec.dataset, self.load_many)
        self.first_loads = FirstLoads(self.load_one)
        self.known_good_keys = KnownGoodKeys(heartbeat, none_is_fault=not own_collate)
        self.attempts = Attempts(heartbeat, self.known_good_keys, self._retries)

    def seed_sample(self, job: Job, position: int) -> None:
        """For `seeding="sample"`. Samples have the even numbers, and batches the odd ones."""
        if job.seeds is not None:
            seed, first, stride = job.seeds
            self._seeder.begin(seed)
            self._seeder.seed(2 * (first + position * stride))

    def seed_batch(self, job: Job) -> None:
        if job.seeds is not None:
            self._seeder.begin(job.seeds[0])
            self._seeder.seed(2 * job.seeds[1] + 1)
            self.redraw(job, WHOLE_BATCH)

    def load(self, job: Job, keys: list[Any], start: RngState) -> Draft:
        draft = Draft([], job.avoid, job.once)
        is_unusual = job.avoid or job.once or job.check_first or job.redraws or self.first_loads.has_any(keys)
        if is_unusual or self._heartbeat.uses_cuda:
            return self.load_carefully(job, keys, draft)
        if job.seeds is not None:
            return self._load_seeded(job, keys, draft)
        mark: list[Any] = [None]  # the tracker's reading from before the latest sample
        self._tracker.begin_batch(start)
        self._heartbeat.beat(Phase.LOADING)
        _, error = self._heartbeat.attempt(self._load_quickly, keys, draft.samples, mark)
        if error is None:
            return draft
        failed = len(draft.samples)
        if self._raises:
            raise RaiseError(error, failed)
        self._has_failed = True
        before = self._tracker.state_at(mark[0]) if failed else start
        if before is not None:
            return self.load_carefully(job, keys, draft, first_try=(before, error))
        # The dataset has only now begun to draw, so the RNG state can be found only by starting over.
        self.hold(keys, draft)
        generators.restore(start)
        draft = self.load_carefully(job, keys, Draft([]))
        if failed in draft.good() and failed not in dict(draft.cured + draft.redrawn):
            draft.cured.append((failed, failures.from_error("error", error)))
        return draft

    def _load_quickly(self, keys: list[Any], samples: list[Any], mark: list[Any]) -> None:
        """The path of every clean sample. It writes the heartbeat's cells itself, to save two calls a sample."""
        dataset, row, append = self._dataset, self._heartbeat.row, samples.append
        read = self._tracker.read if len(keys) > 1 else None
        is_tracking = read is not None or self._has_failed
        stamp = self._heartbeat.stopwatch.stamps().append
        if not is_tracking and not self._heartbeat.in_worker:  # nothing watches the trainer's own heartbeat
            try:
                for key in keys:
                    append(dataset[key])
                    stamp(perf_counter())
            finally:
                row[POSITION] = len(samples)
            return
        for position, key in enumerate(keys):
            row[POSITION] = position
            if row[STOP]:
                raise Stopped
            if is_tracking:
                mark[0] = read and read()
                files.opened.clear()
            append(dataset[key])
            row[PASSED] = position + 1
            stamp(perf_counter())

    def _load_seeded(self, job: Job, keys: list[Any], draft: Draft) -> Draft:
        if not self._has_loaded_seeded:
            return self.load_carefully(job, keys, draft)
        self._heartbeat.beat(Phase.LOADING)
        _, error = self._heartbeat.attempt(self._load_each_from_its_seed, job.seeds, keys, draft.samples)
        if error is None:
            return draft
        with generators.preserved():
            self.seed_sample(job, len(draft.samples))
            before = generators.capture()
        return self.load_carefully(job, keys, draft, first_try=(before, error))

    def _load_each_from_its_seed(self, seeds: Seeds, keys: list[Any], samples: list[Any]) -> None:
        (epoch_seed, first, stride), row, seed = seeds, self._heartbeat.row, self._seeder.seed
        self._seeder.begin(epoch_seed)
        stamp = self._heartbeat.stopwatch.stamps().append
        for position, key in enumerate(keys):
            row[POSITION] = position
            if row[STOP]:
                raise Stopped
            seed(2 * (first + position * stride))
            files.opened.clear()
            samples.append(self._dataset[key])
            row[PASSED] = position + 1
            stamp(perf_counter())

    def hold(self, keys: list[Any], draft: Draft) -> None:
        """Protect the good samples so far from being changed by a recovery's extra loads."""
        for position in range(draft.held, len(draft.samples)):
            if position not in draft.bad:
                self.first_loads.hold(keys[position], draft.samples[position])
        draft.held = len(draft.samples)

    def load_carefully(
        self,
        job: Job,
        keys: list[Any],
        draft: Draft,
        first_try: tuple[RngState, BaseException] | None = None,
        load: Callable[[Any], Any] | None = None,
    ) -> Draft:
        """Load the rest of the draft, with retries. `first_try` is the RNG state and error of a failed next sample."""
        load = load or self.first_loads.load
        failed_keys = set()
        if loaded := [key for key, sample in zip(keys, draft.samples) if sample is not None]:
            self.known_good_keys.note(loaded[-1])
        for position in range(len(draft.samples), len(keys)):
            key, sample = keys[position], None
            if position in draft.bad:
                draft.samples.append(None)
                continue
            error: BaseException | None
            if first_try is None:
                before, sample, error = self._try(job, load, key, position, draft)
                if job.seeds is not None and error is None and self._has_made_generators():
                    self.first_loads.hold(key, sample)
                    before, sample, error = self._try(job, load, key, position, draft)
            else:
                (before, error), first_try = first_try, None
            if error is not None:
                sample = self._recover(job, load, keys, draft, before, error)
            draft.samples.append(sample)
            if position not in draft.bad:
                self._heartbeat.show_passed(position + 1)
                if sample is not None:
                    self.known_good_keys.note(key)
                continue
            failed_keys.add(identify(key))
            if job.is_first_batch and len(failed_keys) >= FAILURES_BEFORE_SEARCH and not draft.good():
                break
        return draft

    def _has_made_generators(self) -> bool:
        """Whether the process's first sample has made generators or seeded two alike, and so lacked its own seeds."""
        is_first, self._has_loaded_seeded = not self._has_loaded_seeded, True
        return is_first and (generators.current.held.find() | self._seeder.look_for_twins())

    def _try(
        self, job: Job, load: Callable[[Any], Any], key: Any, position: int, draft: Draft
    ) -> tuple[RngState, Any, BaseException | None]:
        heartbeat = self._heartbeat
        self.seed_sample(job, position)
        reason = self.redraw(job, position)
        before = draft.rng_before[position] = generators.capture()
        heartbeat.beat(Phase.LOADING, position)
        heartbeat.show_has_hung(reason == "hang")
        began = perf_counter()
        sample, error = timed_attempt(heartbeat, load, key)
        heartbeat.stopwatch.note_sample(position, perf_counter() - began)
        heartbeat.show_has_hung(False)
        if job.check_first and not heartbeat.has_seen_draws:
            heartbeat.show_draws(generators.capture() != before)
        return before, sample, error

    def _recover(
        self,
        job: Job,
        load: Callable[[Any], Any],
        keys: list[Any],
        draft: Draft,
        before: RngState,
        error: BaseException,
    ) -> Any:
        """Retry the next sample, whose first try has failed. If it is bad, mark the draft and return None."""
        position = len(draft.samples)
        if self._raises:
            raise RaiseError(error, position)
        is_known_bad = position in job.once
        if not is_known_bad:
            self.hold(keys, draft)
        probe = functools.partial(self._probe, job, keys, position)
        is_between_loads = 0 < position < len(keys) - 1 and not any(
            at in draft.bad or at in job.once for at in (position - 1, position + 1)
        )
        result = self.attempts.load(
            load, keys[position], position, before, probe, is_known_bad, error, is_between_loads=is_between_loads
        )
        self.first_loads.second_loads_fail = self.known_good_keys.load_only_once
        assert result.failure is not None
        draft.rng_before[position] = result.new_draw or before
        if result.is_good:
            (draft.redrawn if result.redrawn else draft.cured).append((position, result.failure))
        else:
            draft.blame(position, result.failure)
            draft.rng_before[position + 1] = generators.capture()
        return result.sample

    def _probe(self, job: Job, keys: list[Any], position: int, key: Any) -> Any:
        """A key that is still due in this batch gets its own seed, since this first load may be the one delivered."""
        if job.seeds is not None and identify(key) in (due := identify_all(keys[position + 1 :])):
            own_position = position + 1 + due.index(identify(key))
            self.seed_sample(job, own_position)
            self.redraw(job, own_position)
        return self.first_loads.probe(key)

    def redraw(self, job: Job, position: int) -> str | None:
        """Switch to a new random draw if this position's last one killed workers. Returns the reason for that death."""
        if not job.redraws or position not in job.redraws:
            return None
        number, reason = job.redraws[position]
        generators.branch(number)
        return reason

    def reload(self, job: Job, keys: list[Any], draft: Draft, start: RngState) -> None:
        """Load the good samples again with the same random numbers, since a `collate_fn` has changed them."""
        with generators.preserved():
            generators.restore(start)
            if self.load_many is not None and not draft.bad and not draft.redrawn:
                samples, error = self.call_getitems(keys, draft)
                if error is None:
                    draft.take(samples)
                    return
            for position, sample in draft.good().items():
                if position in draft.rng_before:
                    generators.restore(draft.rng_before[position])
                else:
                    self.seed_sample(job, position)
                self.first_loads.forget(keys[position])
                self._heartbeat.beat(Phase.LOADING, position)
                again, error = self._heartbeat.attempt(self.first_loads.load_instead_of, keys[position], sample)
                if error is not None:
                    raise StartOver
                draft.samples[position] = again
            draft.held = 0

    def call_getitems(self, given: Any, draft: Draft) -> tuple[Any, BaseException | None]:
        """Pass a copy of the keys, and note their order afterwards: datasets that use h5py sort them in place."""
        passed = given.copy() if type(given) is list else given
        self._heartbeat.beat(Phase.BATCH)
        result = self._heartbeat.attempt(self.load_many, passed)
        draft.order = _order_of(passed, given) if passed is not given else None
        return result

    def load_together(self, job: Job, given: Any, draft: Draft, start: RngState) -> tuple[bool, Any]:
        """Call `__getitems__`, with retries. Returns whether it succeeded, and its result."""
        error = None
        for made in range(1 if self._raises or job.once else 1 + self._retries):
            if error is not None:
                self._heartbeat.pause(retry_pause(made))
            samples, failed = self.call_getitems(given, draft)
            if failed is None:
                if error is not None:
                    draft.cured.append((WHOLE_BATCH, failures.from_error("error", error)))
                return True, samples
            if self._raises:
                raise RaiseError(failed)
            error = failed
            generators.restore(start)
        return False, None


class StartOver(Signal):
    """A fault has come or gone while the batch was being made, so it is made again from its first RNG state."""


def _one_at_a_time(dataset: Any, load_many: Any) -> Callable[[Any], Any]:
    def load_one(key: Any) -> Any:
        if load_many is None:
            return dataset[key]
        samples = load_many([key])
        return samples[0] if are_samples(samples, 1) else Batched(samples)

    return load_one


def _order_of(passed: list[Any], original: list[Any]) -> list[int] | None:
    """Where each of the passed keys first stood, if they have been rearranged."""
    if all(map(operator.is_, passed, original)) or sorted(map(id, passed)) != sorted(map(id, original)):
        return None
    places: dict[int, list[int]] = {}
    for position, key in enumerate(original):
        places.setdefault(id(key), []).append(position)
    return [places[id(key)].pop() for key in passed]
