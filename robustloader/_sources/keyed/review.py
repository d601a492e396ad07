"""Ruling out the storage and the random draw, before a sample that loaded is blamed for a later step.

Storage that is down doesn't always raise. It can show as a None, a field that is None, a value that
`validate` rejects, or an error in a `collate_fn` that reads files itself.
"""

from __future__ import annotations

import functools
import itertools
import random
from dataclasses import replace
from typing import Any, Callable, Iterable, Sequence

from ..._core.jobs import Job
from ..._core.rng_state import RngState
from ..._faults.records import Failure, Phase
from ..._platform import generators
from .. import failures
from ..assembly import Assembler
from ..attempts import are_alike, is_storage, try_known_good
from ..draft import Draft, duplicate
from ..heartbeat import Heartbeat, StorageDown
from .loading import Batched, KeyLoader, StartOver

_KEYS_TRIED = 3
_chance = random.SystemRandom()  # leaves the user's generator alone


class KnownGoodBatch:
    """Takes known good samples through loading, validating and collating again, to check for an outage."""

    def __init__(self, heartbeat: Heartbeat, loader: KeyLoader, assembler: Assembler) -> None:
        self._heartbeat = heartbeat
        self._loader = loader
        self._assembler = assembler
        self.own: Sequence[Any] = ()  # the keys of this process's last good batch
        # The trainer's last good batch, which may be from a dataset that has since changed.
        self.given: Sequence[Any] = ()

    def current_failure(self, like: Failure | None = None, size: int = 0) -> Failure | None:
        """The failure of the known good samples, if it is `like` the accused's.

        None if one passes or there are none.
        """
        batch = self.own or self.given
        self._loader.known_good_keys.were_lacking |= not batch
        unloaded_first = sorted(batch[: 4 * _KEYS_TRIED], key=lambda key: self._loader.first_loads.has_any([key]))
        failure = self.failure_of_each(unloaded_first[:_KEYS_TRIED])
        if failure is None or (like is not None and not self._explains(failure, like)):
            return None
        if failure.reason == "collate":  # a collate_fn may need a full batch, or samples that differ
            keys = list(itertools.islice(itertools.cycle(batch), max(size, len(batch))))
            return try_known_good(self._heartbeat, functools.partial(self.failure_of, keys))
        return failure

    def _explains(self, failure: Failure, accused: Failure) -> bool:
        if failure.reason == accused.reason and not (failure.reason == "collate" and self._assembler.own_collate):
            return True
        return are_alike(failure, accused) or (bool(self.own) and is_storage(failure))

    def one_collates(self) -> bool:
        """Whether a good sample passes every step with no other in its batch."""
        batch = self.own or self.given
        return bool(batch) and self.failure_of_each(batch[:1]) is None

    def failure_of_any(self, keys: Sequence[Any]) -> Failure | None:
        """Try a few of the keys, chosen anew at each call since some may be permanently bad. None if one passes."""
        return self.failure_of_each(_chance.sample(keys, min(len(keys), _KEYS_TRIED)))

    def failure_of_each(self, keys: Sequence[Any]) -> Failure | None:
        failure = None
        for key in keys:
            if (failure := try_known_good(self._heartbeat, functools.partial(self.failure_of, [key]))) is None:
                break
        return failure

    def failure_of(self, keys: Sequence[Any], phase: Phase = Phase.KNOWN_GOOD, position: int = 0) -> Failure | None:
        """The failure of a trial batch of these keys, in whichever step, or None."""
        samples = []
        for key in keys:
            self._heartbeat.beat(phase, position)
            sample, error = self._heartbeat.attempt(self._loader.first_loads.load_as_evidence, key)
            if error is not None:
                return failures.from_error("error", error)
            content = sample.content[0] if isinstance(sample, Batched) and self._assembler.validates else sample
            if (failure := self._assembler.problem_with(content, position, phase)) is not None:
                # Or its own batch might get the value that was read during the outage.
                self._loader.first_loads.forget(key)
                return failure
            samples.append(sample)
        if isinstance(samples[0], Batched):
            samples = samples[0].content
        elif len(samples) == 1:
            samples.append(duplicate(samples[0]))
        _, error = self._heartbeat.attempt(self._assembler.collate_alone, samples)
        return None if error is None else failures.from_error("collate", error)


class SampleReview:
    """Rechecks the accused samples of one batch. It lasts across that batch's `StartOver`s."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        loader: KeyLoader,
        known_good: KnownGoodBatch,
        job: Job,
        keys: list[Any],
        start: RngState,
    ) -> None:
        self._heartbeat = heartbeat
        self._loader = loader
        self._known_good_batch = known_good
        self._job = job
        self._keys = keys
        self._start = start
        self.retried: dict[int, Failure] = {}  # the positions for which the batch has been started over

    def reload(self, draft: Draft) -> None:
        self._loader.reload(self._job, self._keys, draft, self._start)

    def a_good_sample_collates(self) -> bool:
        return self._known_good_batch.one_collates()

    def check_storage(self, draft: Draft, failure: Failure) -> None:
        """Raises StorageDown if known good samples fail in the same way."""
        self._loader.hold(self._keys, draft)
        if failure.reason == "none":
            loaded = [position for position, sample in draft.good().items() if sample is not None]
            if loaded and not self._loader.known_good_keys.latest:  # this is the process's first batch
                self._loader.known_good_keys.note(self._keys[loaded[0]])
            accused = [self._keys[position] for position in draft.failures]
            outage = self._loader.known_good_keys.current_failure(self._loader.first_loads.probe, accused, failure)
        else:
            outage = None
        if outage or self._known_good_batch.current_failure(failure, len(self._keys)):
            raise StorageDown(replace(failure, hint="") if failure.reason == "collate" else failure)

    def review(self, draft: Draft, positions: Iterable[int], fails: Callable[[int, Any], bool]) -> None:
        """Load each accused sample again, with new random draws if it uses any. Acquit the samples that then pass."""
        positions = sorted(positions)
        for position in positions:
            self._loader.first_loads.forget(self._keys[position])
        new_failures = [draft.failures[position] for position in positions if position not in self._job.once]
        if new_failures:
            self.check_storage(draft, new_failures[0])
        batch_drew = generators.capture() != self._start
        with generators.preserved():
            for position in positions:
                is_settled = position in self._job.once or self._loader.attempts.is_proven_bad(draft.failures[position])
                if batch_drew or not is_settled:
                    self._review_one(draft, position, fails)
        if new_failures and any(position in draft.bad for position in positions):
            self.check_storage(draft, new_failures[0])  # an outage may have begun meanwhile

    def _review_one(self, draft: Draft, position: int, fails: Callable[[int, Any], bool]) -> None:
        attempts, failure = self._loader.attempts, draft.failures[position]
        for number in attempts.new_draws(failure):
            generators.restore(self._start)
            self._loader.seed_sample(self._job, position)
            generators.branch(number if self._job.seeds else position << 8 | number)
            before = generators.capture()
            self._heartbeat.beat(Phase.LOADING, position)
            sample, error = self._heartbeat.attempt(self._loader.load_one, self._keys[position])
            passes = error is None and not isinstance(sample, Batched) and not fails(position, sample)
            has_drawn = generators.capture() != before
            if passes:
                self._acquit(draft, position, sample, has_drawn)
                draft.rng_before[position] = before
                return
            if not has_drawn:
                break
        attempts.note_conviction(failure, self._keys[position])

    def _acquit(self, draft: Draft, position: int, sample: Any, has_drawn: bool) -> None:
        attempts, failure = self._loader.attempts, draft.failures[position]
        can_repeat = self._loader.load_many is None and not attempts.is_often_unlucky(failure)
        if has_drawn and can_repeat and position not in self.retried:
            self.retried[position] = failure
            raise StartOver  # if the fault was transient, the original draw will now work and leave no trace
        self.retried.pop(position, None)
        draft.acquit(position, sample, has_drawn)
        if has_drawn:
            attempts.note_cure_by_draw(failure)
