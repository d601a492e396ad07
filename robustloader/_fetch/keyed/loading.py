"""Loading a batch's samples from a map-style dataset.

A clean batch costs a heartbeat for each sample, and a cheap read of the generators that the dataset uses.
After a failure, the rest of the batch goes through `load_carefully`. Earlier samples are kept, not loaded again.
"""

from __future__ import annotations

import functools
import operator
import time
from collections import deque
from time import perf_counter
from typing import Any, Callable, Iterator, Sequence

from ..._faults.budget import length_of
from ..._faults.keys import identify
from ..._faults.ladder import Cause, Step
from ..._faults.pickled_error import add_note
from ..._faults.records import Failure, Phase
from ..._platform import generators, torch_internals
from ..._platform.generator_states import RngState
from ..._platform.generators import Seeder
from ..._transport.status_page import PASSED, PHASE, POSITION, STOP
from .. import failures, files
from ..assembly import Assembler, Draft, duplicate
from ..climbing import STORAGE_IS_UP, Climber, Controls, Outcome, Suspect
from ..fingerprint import fingerprint
from ..heartbeat import RaiseError, Signal, Stopped
from ..jobs import Job, Seeds
from ..misfits import History
from ..spec import LoaderSpec

_MARKS_KEPT = 1024  # up to 10 KB each
_BATCHES_REMEMBERED = 32
_EARLIER_SAMPLES = 4  # at least
# A search for a sample that loads goes on in strides after so many failures, and to the batch's last after so long.
_FAILURES_IN_ORDER, _SECONDS_OF_SEARCH = 8, 1.0
_LOADING = int(Phase.LOADING)


class NothingLoads(Signal):
    """No sample of the batch loads, and there is no control to show whose fault that is."""


class Batched:
    """What `__getitems__` gave for one key, when that is a batch and not a list of samples."""

    def __init__(self, content: Any) -> None:
        self.content = content


def are_samples(result: Any, count: int) -> bool:
    return type(result) is list and len(result) == count


class KeyLoader(History):
    """Call `begin` for each job."""

    job: Job
    keys: list[Any]

    def __init__(self, spec: LoaderSpec, assembler: Assembler, climber: Climber) -> None:
        self._dataset = spec.dataset
        self._assembler = assembler
        self._heartbeat = assembler.heartbeat
        self._climber = climber
        self._raises = spec.options.rules.raises
        self._tracker = generators.Tracker()
        self._marks: deque[Any] = deque(maxlen=_MARKS_KEPT)  # the tracker's readings before the batch's latest samples
        self._marked = 0  # how many of the batch's samples were tried by `_load_quickly`
        if spec.options.seeds_samples:
            self._seeder = Seeder()
            self._seeder.look_for_twins()
        self._has_loaded_seeded = self._has_failed = False
        self.load_many: Any = torch_internals.batched_loader_of(spec.dataset) if spec.batched else None
        self.delivered: Sequence[Any] = ()  # keys from this epoch's delivered batches, the oldest first
        self.made: deque[Sequence[Any]] = deque(maxlen=_BATCHES_REMEMBERED)  # the good keys of the latest batches

    def begin(self, job: Job, keys: list[Any]) -> None:
        self.job, self.keys, self._marked = job, keys, 0

    @property
    def vouches_for_storage(self) -> bool:  # type: ignore[override]
        return self.job.storage_is_up or self._raises

    # Seeds and RNG states

    def seed_sample(self, position: int) -> None:
        """For `seeding="sample"`. Samples have the even numbers, and batches the odd ones."""
        if self.job.seeds is not None:
            self._seeder.begin(self.job.seeds[0])
            self._seeder.seed(_number_of(self.job.seeds, position, self.keys[position : position + 1]))

    def seed_batch(self) -> None:
        if self.job.seeds is not None:
            self._seeder.begin(self.job.seeds[0])
            self._seeder.seed(_number_of(self.job.seeds, 0, self.keys[:1]) + 1)

    def start_of(self, draft: Draft, position: int) -> RngState | None:
        """The generators before that sample's first try, if that is known."""
        if position in draft.rng_before:
            return draft.rng_before[position]
        if self.job.seeds is not None:
            with generators.preserved():
                self.seed_sample(position)
                return generators.capture()
        if position >= self._marked:
            return None
        if position == 0:
            return self._tracker.start
        back = position - self._marked
        if self._tracker.is_reading and -back > len(self._marks):
            return None
        return self._tracker.state_at(self._marks[back] if -back <= len(self._marks) else None)

    # A clean batch

    def load(self, draft: Draft, start: RngState) -> None:
        job = self.job
        is_unusual = job.avoid or job.once or job.attempts is not None or self._heartbeat.uses_cuda
        if is_unusual or (job.seeds is not None and not self._has_loaded_seeded):
            self.load_carefully(draft)
            return
        if job.seeds is None:
            self._tracker.begin_batch(start)
        self._heartbeat.beat(Phase.LOADING)
        failure, error = self._heartbeat.attempt(self._load_quickly, draft)
        position = len(draft.samples)
        if failure is None and error is None:
            self._marked = position
            return
        self._marked, self._has_failed = position + 1, True
        failure = self._checked(position, failure if error is None else self._failure_of(error, position))
        if position:
            self._climber.note_load()
        start_of_sample = self.start_of(draft, position)
        suspect = self._suspect(draft, position, start_of_sample)
        suspect.note_failure(failure)
        self.load_carefully(draft, suspect)
        draft.is_inexact |= start_of_sample is None and position not in draft.bad

    def _load_quickly(self, draft: Draft) -> Failure | None:
        """The path of every clean sample. It writes the heartbeat's cells itself, to save two calls a sample."""
        dataset, keys, row, append = self._dataset, self.keys, self._heartbeat.row, draft.samples.append
        seeds, validates, marks = self.job.seeds, self._assembler.validates, self._marks
        read = self._tracker.read if len(keys) > 1 and seeds is None else None
        is_tracking = read is not None or seeds is not None or self._has_failed
        if marks:
            marks.clear()
        if seeds is not None:
            self._seeder.begin(seeds[0])
        stamp = self._heartbeat.stopwatch.stamps().append
        if not (is_tracking or validates or self._heartbeat.in_worker):  # nothing watches the trainer's own heartbeat
            try:
                for key in keys:
                    sample = dataset[key]
                    if sample is None and (failure := self._screen(draft, sample)) is not None:
                        return failure
                    append(sample)
                    stamp(perf_counter())
            finally:
                row[POSITION] = len(draft.samples)
            return None
        for position, key in enumerate(keys):
            row[POSITION] = position
            if row[STOP]:
                raise Stopped
            if is_tracking:
                if read is not None:
                    marks.append(read())
                elif seeds is not None:
                    self._seeder.seed(_number_of(seeds, position, (key,)))
                files.opened.clear()
            sample = dataset[key]
            if sample is None or validates:
                if (failure := self._screen(draft, sample)) is not None:
                    return failure
                row[PHASE] = _LOADING
            append(sample)
            row[PASSED] = position + 1
            stamp(perf_counter())
        return None

    def _screen(self, draft: Draft, sample: Any) -> Failure | None:
        draft.is_at_risk |= sample is None
        return self._assembler.problem_with(sample, len(draft.samples))

    # After a failure

    def load_carefully(self, draft: Draft, failed: Suspect | None = None) -> None:
        """Load the rest of the draft, each sample on its own ladder. `failed` is the next sample, if it was tried."""
        aside = self._go_through(draft, failed, last_resort=False)
        has_loaded = bool(aside) and any(position not in draft.bad for position in range(min(aside)))
        if has_loaded or (aside and self._control_keys(last_resort=True)):
            first = min(aside)  # nothing has loaded since, so going back to it loads no good sample twice
            generators.restore(aside[first].start)
            del draft.samples[first:]
            aside = self._go_through(draft, None, last_resort=True)
        if aside:
            draft.failures.update({at: each.failure for at, each in aside.items() if each.failure is not None})
            if not has_loaded:
                raise NothingLoads
            draft.bad.update(aside)  # the controls fail in another way, as samples that can be loaded only once do

    def _go_through(self, draft: Draft, failed: Suspect | None, last_resort: bool) -> dict[int, Suspect]:
        """Returns the samples that are still set aside, for want of a control."""
        aside: dict[int, Suspect] = {}
        untried: list[int] = []
        due = [position for position in range(len(draft.samples), len(self.keys)) if position not in draft.bad]
        draft.samples += [None] * (len(self.keys) - len(draft.samples))
        hurry_at, stride = 0.0, len(due) // _FAILURES_IN_ORDER + 1
        for position in due:
            has_deaths = len(aside) > 1 and any(suspect.deaths for suspect in aside.values())
            is_late = bool(aside) and (has_deaths or time.monotonic() > hurry_at)
            is_passed_over = is_late or (len(aside) >= _FAILURES_IN_ORDER and position % stride)
            if is_passed_over and position != due[-1] and not last_resort:
                untried.append(position)
                continue
            suspect, failed = failed or self._first_try(draft, position, has_hung=_any_hung(aside)), None
            if not suspect.attempts:
                self._take(draft, position, suspect, None)
            else:
                is_last = last_resort or (position == due[-1] and not aside and not self.delivered)
                controls = self._controls(is_last)
                if controls is not STORAGE_IS_UP:
                    controls.is_final = is_last
                    controls.keys += self._key_loaded_before(draft, min(aside, default=position)) if is_last else ()
                verdict = self._climber.climb(suspect, controls)
                if verdict is Step.SET_ASIDE:
                    hurry_at = hurry_at if aside else time.monotonic() + _SECONDS_OF_SEARCH
                    aside[position] = suspect
                    continue
                self._take(draft, position, suspect, verdict)
            if position not in draft.bad and aside:
                self._return_to(draft, aside, untried)
                aside, untried = {}, []
        return aside

    def _return_to(self, draft: Draft, aside: dict[int, Suspect], untried: list[int]) -> None:
        """A later sample has loaded, which answers for the controls."""
        for position, suspect in aside.items():
            self._climb_out_of_turn(draft, position, suspect, STORAGE_IS_UP, suspect.rng_after)
        before = generators.capture()
        for position in untried:
            suspect = self._first_try(draft, position)
            self._take(
                draft, position, suspect, self._climber.climb(suspect, STORAGE_IS_UP) if suspect.attempts else None
            )
        has_loaded = any(position not in draft.bad for position in untried)
        draft.is_inexact |= has_loaded and self._depends_on_order and generators.capture() != before

    @property
    def _depends_on_order(self) -> bool:
        """Whether a sample's random numbers depend on those that the batch's earlier samples drew."""
        return self.job.seeds is None or self.load_many is not None

    def _climb_out_of_turn(
        self, draft: Draft, position: int, suspect: Suspect, controls: Controls, next_start: RngState | None
    ) -> Step | None:
        """Later samples have drawn their random numbers from `next_start`."""
        with generators.preserved():
            verdict = self._climber.climb(suspect, controls)
            is_cured = verdict is None and not suspect.is_redrawn
            draft.is_inexact |= is_cured and self._depends_on_order and generators.capture() != next_start
        self._take(draft, position, suspect, verdict)
        return verdict

    def _take(self, draft: Draft, position: int, suspect: Suspect, verdict: Step | None) -> None:
        if verdict is not None:
            assert suspect.failure is not None  # the trainer has dealt with samples that only kill workers
            draft.blame(position, suspect.failure)
            return
        draft.samples[position] = suspect.result
        draft.is_at_risk |= suspect.result is None
        draft.note_cure(position, suspect.failure, suspect.is_redrawn)
        self._climber.note_load()
        self._heartbeat.show_passed(position + 1)

    def _suspect(self, draft: Draft, position: int, start: RngState | None) -> Suspect:
        start = draft.rng_before[position] = start or generators.capture()
        deaths = self.job.attempts.get(position, ()) if self.job.attempts else ()
        suspect = Suspect(functools.partial(self._try, position), start, deaths)
        suspect.is_quarantined = position in self.job.once
        return suspect

    def _first_try(self, draft: Draft, position: int, has_hung: bool = False) -> Suspect:
        """It has attempts unless it has loaded. One that has killed a worker isn't tried, but left to the ladder."""
        self.seed_sample(position)
        suspect = self._suspect(draft, position, None)
        if suspect.deaths:
            return suspect
        self._heartbeat.show_has_hung(has_hung)
        suspect.result, failure = suspect.load()
        self._heartbeat.show_has_hung(False)
        if failure is not None:
            suspect.note_failure(failure)
        elif self.job.seeds is not None and self._has_made_generators():
            return self._first_try(draft, position)
        elif self.job.attempts is not None:
            self._heartbeat.show_draws(generators.capture() != suspect.start)
        return suspect

    def _has_made_generators(self) -> bool:
        """Whether the process's first sample has made generators or seeded two alike, and so lacked its own seeds."""
        is_first, self._has_loaded_seeded = not self._has_loaded_seeded, True
        return is_first and (generators.current.held.find() | self._seeder.look_for_twins())

    def _try(self, position: int) -> Outcome:
        heartbeat, began = self._heartbeat, perf_counter()
        heartbeat.beat(Phase.LOADING, position)
        sample, error = heartbeat.attempt(self.load_one, self.keys[position])
        heartbeat.stopwatch.note_sample(position, perf_counter() - began)
        if error is not None:
            return None, self._checked(position, self._failure_of(error, position))
        heartbeat.show_duration(perf_counter() - began)
        if (failure := self._problem_with(sample, position, Phase.CHECKING)) is not None:
            return None, self._checked(position, failure)
        # So that a death in a batch-wide step names its sample.
        if self.job.is_split or (position in self.job.once and self._assembler.own_collate):
            heartbeat.beat(Phase.SIFTING, position)
            with generators.preserved():
                self._collate_error([sample, sample])
        return sample, None

    def _checked(self, position: int, failure: Failure) -> Failure:
        if self._raises:
            raise RaiseError(failure.error.open(), position)
        return failure

    def _failure_of(self, error: BaseException, position: int) -> Failure:
        key = identify(self.keys[position])
        if (
            isinstance(error, IndexError)
            and type(key) is int
            and key >= (length := length_of(self._dataset) or key + 1)
        ):
            add_note(
                error, f"The sampler gave the key {key}, but the dataset has {length} samples. Correct the sampler."
            )
            raise RaiseError(error, position)
        return failures.from_error("error", error)

    def _problem_with(self, sample: Any, position: int, phase: Phase) -> Failure | None:
        if isinstance(sample, Batched):
            if not self._assembler.validates or isinstance(sample.content, dict) or length_of(sample.content) != 1:
                return None
            (sample,) = sample.content
        return self._assembler.problem_with(sample, position, phase)

    def _collate_error(self, samples: list[Any]) -> BaseException | None:
        copies = duplicate(samples[0].content) if isinstance(samples[0], Batched) else list(map(duplicate, samples))
        return self._heartbeat.attempt(self._assembler.collate_alone, copies)[1]

    def accuse(self, draft: Draft, position: int, failure: Failure, fits: Callable[[Any], bool]) -> None:
        """For a sample that failed after the batch had loaded."""

        def load() -> Outcome:
            sample, own_failure = self._try(position)
            if isinstance(sample, Batched) and own_failure is None:
                (sample,) = sample.content
            return sample, own_failure or (None if fits(sample) else failure)

        now, good = generators.capture(), [at for at in draft.good() if at != position]
        start = self.start_of(draft, position)
        next_start = (self.start_of(draft, position + 1) if position + 1 < len(self.keys) else now) if start else None
        suspect = self._suspect(draft, position, start)
        suspect.load = load
        with generators.preserved():
            generators.restore(next_start or now)
            suspect.note_failure(failure)
        controls = self._controls(last_resort=True, collates=failure.reason == "collate")
        if not self.delivered and any(at > position for at in good):
            controls = STORAGE_IS_UP
        elif controls is not STORAGE_IS_UP and not controls.keys:
            controls.keys = self._key_loaded_before(draft, position)
        verdict = self._climb_out_of_turn(draft, position, suspect, controls, next_start or suspect.start)
        if verdict is Step.SET_ASIDE:
            draft.set_aside[position] = suspect, next_start or suspect.start
        while verdict is None and draft.set_aside:  # this one has loaded, so they may have failed in an outage
            position, (suspect, next_start) = draft.set_aside.popitem()
            draft.bad.remove(position)
            del draft.failures[position]
            self._climb_out_of_turn(draft, position, suspect, STORAGE_IS_UP, next_start)

    # The controls

    def controls(self) -> Controls:
        return self._controls(last_resort=True, collates=True)

    def controls_after_a_death(self) -> Controls:
        """They go through every step, but only another death there counts."""

        def try_key(key: Any) -> Failure | None:
            sample, failure = self._load_control(key)
            if failure is None:
                self._collate_error([sample, sample])
            return None if self._raises else failure

        return Controls(self._control_keys(last_resort=True), try_key)

    @property
    def has_controls(self) -> bool:
        return self.vouches_for_storage or bool(self.delivered or self.made)

    def controls_for_loading(self) -> Controls:
        return self._controls(last_resort=True)

    def _controls(self, last_resort: bool, collates: bool = False) -> Controls:
        if self.vouches_for_storage and not self.delivered:
            self._heartbeat.show_passed(1)
            return STORAGE_IS_UP
        try_key = self._collate_control if collates else lambda key: self._load_control(key)[1]
        return Controls(self._control_keys(last_resort), try_key)

    def _control_keys(self, last_resort: bool) -> list[Any]:
        """Until a batch is delivered, later samples are tried first, and then batches that are on their way."""
        if self.delivered:
            keys = [*self.delivered[:-3:-1], *(self.made[0][:1] if self.made else ()), self.delivered[0]]
        else:
            keys = [self.made[-1][0], self.made[-1][-1], self.made[0][0]] if self.made and last_resort else []
        return list({identify(key): key for key in keys}.values())

    def _key_loaded_before(self, draft: Draft, position: int) -> list[Any]:
        """The control of last resort. Its sample is copied, in case a second load edits the first's arrays."""
        for earlier in range(position):
            if earlier not in draft.bad and earlier not in draft.accused and draft.samples[earlier] is not None:
                draft.samples[earlier] = duplicate(draft.samples[earlier])
                return [self.keys[earlier]]
        return []

    def _load_control(self, key: Any) -> Outcome:
        self._heartbeat.beat(Phase.CONTROL)
        sample, error = self._heartbeat.attempt(self.load_one, key)
        if error is not None:
            return None, failures.from_error("error", error)
        return sample, failures.of_none() if sample is None else self._problem_with(sample, 0, Phase.CONTROL)

    def _collate_control(self, key: Any) -> Failure | None:
        sample, failure = self._load_control(key)
        if failure is not None or (error := self._collate_error([sample, sample])) is None:
            return failure
        if self._assembler.own_collate and self.made:  # it may need a full batch, or samples that differ
            batch = [self._load_control(each)[0] for each in self.made[-1]]
            error = self._collate_error(batch)
        return None if error is None else failures.from_error("collate", error)

    def earlier_samples(self) -> Iterator[Any]:
        """A few keys are loaded several times, since the draw may decide a sample's form."""
        keys = [*self.delivered, *(batch[0] for batch in self.made)]
        keys = list({identify(key): key for key in keys}.values())
        for number in range(max(len(keys), _EARLIER_SAMPLES) if keys else 0):
            with generators.preserved():
                generators.branch(number)
                sample, failure = self._load_control(keys[number % len(keys)])
            if failure is None:
                yield sample

    def has_had(self, sample: Any, fits: Callable[[Any], bool]) -> bool:
        return not (self.delivered or self.made) or any(map(fits, self.earlier_samples()))

    # The dataset

    def load_one(self, key: Any) -> Any:
        if self.load_many is None:
            return self._dataset[key]
        samples = self.load_many([key])
        return samples[0] if are_samples(samples, 1) else Batched(samples)

    def call_getitems(self, given: Any, draft: Draft, phase: Phase = Phase.BATCH) -> Any:
        """Pass a copy of the keys, and note their order afterwards: datasets that use h5py sort them in place."""
        passed = given.copy() if type(given) is list else given
        self._heartbeat.beat(phase)
        result = self.load_many(passed)
        draft.order = _order_of(passed, given) if passed is not given else None
        return result


def _any_hung(aside: dict[int, Suspect]) -> bool:
    return any(attempt.cause is Cause.HANG for suspect in aside.values() for attempt in suspect.deaths)


def _order_of(passed: list[Any], original: list[Any]) -> list[int] | None:
    """Where each of the passed keys first stood, if they have been rearranged."""
    if all(map(operator.is_, passed, original)) or sorted(map(id, passed)) != sorted(map(id, original)):
        return None
    places: dict[int, list[int]] = {}
    for position, key in enumerate(original):
        places.setdefault(id(key), []).append(position)
    return [places[id(key)].pop() for key in passed]


def _number_of(seeds: Seeds, position: int, key: Sequence[Any]) -> int:
    """`key` is in a sequence, which is empty if the batch is."""
    _, first, stride, follows_keys = seeds
    return 2 * (first + position * stride + (fingerprint(tuple(key)) << 8 if follows_keys else 0))
