"""Fetching from a map-style dataset.

The usual batch costs one snapshot of the generators and a heartbeat for each sample. Only after a
failure is it loaded again with a snapshot before each sample, so that a retry starts where the
failed try did.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from .. import _rng, _torch
from .._carrier import Carrier
from .._policy.backoff import retry_pause
from .._policy.budget import length_of
from .._policy.faults import HOPELESS_KEYS, Phase
from .._policy.keys import identify
from .._rng import RngState
from .._transport.board import PASSED, POSITION, STOP
from . import failures
from .assembly import Assembler, Misuse, Packaging
from .attempts import Attempts, Heart, Outage, Stopped, Witnesses
from .draft import Draft
from .jobs import Job, Outcome, Recipe


class KeyFetcher:
    def __init__(self, recipe: Recipe, heart: Heart, packaging: Packaging) -> None:
        self._recipe = recipe
        self._dataset = recipe.dataset
        self._load_many: Any = _torch.batched_loader_of(recipe.dataset) if recipe.batched else None
        self._raises = recipe.options.on_error == "raise"
        self._heart = heart
        self._assembler = Assembler(recipe, heart, packaging)
        self._witnesses = Witnesses(heart, none_is_fault=not self._assembler.own_collate)
        self._attempts = Attempts(heart, self._witnesses, recipe.options.retries)

    def fetch(self, job: Job, keys: Any, start: RngState) -> Outcome:
        """`keys` is what the sampler gave, and `start` the generators' present state."""
        if job.witnesses:
            self._witnesses.given = job.witnesses
        if job.aside is None:
            return self._fetch(job, keys, start)
        with _rng.preserved():
            _rng.seed(self._recipe.base_seed, job.aside)
            return self._fetch(job, keys, _rng.capture())

    def _fetch(self, job: Job, given: Any, start: RngState) -> Outcome:
        keys = [given] if not self._recipe.batched else given if type(given) is list else list(given)
        self._witnesses.nearby, self._witnesses.were_lacking = keys, False
        try:
            if job.check_first:
                self._check_storage(job)
            if job.sift:
                self._sift(job, keys)
            draft: Draft | Outcome
            if self._load_many is None:
                draft = self._load(job, keys, start)
            else:
                draft = self._load_together(job, keys, given, start)
            if self._witnesses.were_lacking and isinstance(draft, Draft) and not job.unproven:
                self._confirm_unwitnessed(job, keys, draft)
            if job.after_outage and job.once and isinstance(draft, Draft) and draft.failures:
                self._check_storage(job)  # another may have begun since the first check
            outcome = draft if isinstance(draft, Outcome) else self._finish(job, keys, draft, start)
        except Misuse as misuse:
            return misuse.outcome
        except Outage as outage:
            _rng.restore(start)
            return Outcome(outage=outage.failure)
        if self._witnesses.were_lacking and not outcome.loaded:
            outcome.unchecked = True
        return outcome

    def _finish(self, job: Job, keys: list[Any], draft: Draft, start: RngState) -> Outcome:
        bad_before = len(draft.bad)
        self._assembler.screen(draft)
        if len(draft.bad) > bad_before:
            self._confirm_nones(job, keys, draft)
        if job.round_trip:
            self._assembler.blame_unsendable(draft)
        outcome = self._assembler.assemble(draft, lambda draft: self._reload(keys, draft, start))
        if outcome.loaded and outcome.error is None and keys:
            self._witnesses.note(keys[next(iter(draft.good())) if draft.bad else 0])
        return outcome

    def _load(self, job: Job, keys: list[Any], start: RngState) -> Draft:
        draft = Draft([], job.avoid, job.once)
        if job.avoid or job.once:
            return self._load_carefully(job, keys, draft)
        self._heart.beat(Phase.LOADING)
        _, error = self._heart.attempt(self._load_quickly, keys, draft.samples)
        if error is None:
            return draft
        failed = len(draft.samples)
        if self._raises:
            raise Misuse(error, failed)
        if _rng.capture() != start:  # the state before the failed sample is only known by going there again
            _rng.restore(start)
            draft.samples.clear()
        return self._load_carefully(job, keys, draft, {failed: error})

    def _load_quickly(self, keys: list[Any], samples: list[Any]) -> None:
        dataset, row, append = self._dataset, self._heart.row, samples.append
        for position, key in enumerate(keys):
            row[POSITION] = position
            if row[STOP]:
                raise Stopped
            append(dataset[key])
            row[PASSED] = position + 1

    def _load_one(self, key: Any) -> Any:
        if self._load_many is None:
            return self._dataset[key]
        samples = self._load_many([key])
        return samples[0] if _are_samples(samples, 1) else _Batched(samples)

    def _load_carefully(
        self, job: Job, keys: list[Any], draft: Draft, errors: dict[int, BaseException] | None = None
    ) -> Draft:
        """Go on from the samples that the draft has."""
        failed_keys = set()
        if draft.samples and draft.samples[-1] is not None:
            self._witnesses.note(keys[len(draft.samples) - 1])
        for position in range(len(draft.samples), len(keys)):
            key = keys[position]
            draft.samples.append(None)
            if position in draft.bad:
                continue
            error = errors.get(position) if errors else None
            if self._raises:
                self._heart.beat(Phase.LOADING, position)
                draft.samples[position], error = self._heart.attempt(self._load_one, key)
                if error is not None:
                    raise Misuse(error, position)
                continue
            loaded, sample, failure = self._attempts.load(self._load_one, key, position, position in job.once, error)
            if loaded:
                draft.samples[position] = sample
                self._heart.row[PASSED] = position + 1
                if sample is not None:
                    self._witnesses.note(key)
                if failure is not None:
                    draft.cured.append((position, failure))
                continue
            assert failure is not None
            draft.blame(position, failure)
            failed_keys.add(identify(key))
            if job.unproven and len(failed_keys) >= HOPELESS_KEYS and not draft.good():
                break
        return draft

    def _reload(self, keys: list[Any], draft: Draft, start: RngState) -> None:
        _rng.restore(start)
        if self._load_many is not None and not draft.bad:
            samples, error = self._call_getitems(keys, draft)
            if error is None:
                draft.take(samples)
                return
        fresh = self._load_carefully(Job(0), keys, Draft([], draft.bad))
        draft.samples = fresh.samples
        for position, failure in fresh.failures.items():
            draft.blame(position, failure)

    def _call_getitems(self, given: Any, draft: Draft) -> tuple[Any, BaseException | None]:
        """On a copy of the keys, and noting their new order: h5py's users sort them in place."""
        passed = given.copy() if type(given) is list else given
        self._heart.beat(Phase.BATCH)
        result = self._heart.attempt(self._load_many, passed)
        draft.order = _order_of(passed, given) if passed is not given else None
        return result

    def _load_together(self, job: Job, keys: list[Any], given: Any, start: RngState) -> Draft | Outcome:
        """Through `__getitems__`. Its samples are loaded one by one only to find the bad ones."""
        draft = Draft([], job.avoid, job.once)
        error = None
        if not job.avoid:
            for made in range(1 if self._raises or job.once else 1 + self._recipe.options.retries):
                if error is not None:
                    self._heart.pause(retry_pause(made))
                samples, failed = self._call_getitems(given, draft)
                if failed is None:
                    if error is not None:
                        draft.cured.append((-1, failures.from_error("error", error)))
                    return self._adopt(samples, keys, draft, start)
                if self._raises:
                    raise Misuse(failed)
                error = failed
                _rng.restore(start)
        self._load_carefully(job, keys, draft)
        if not draft.good():
            return draft
        if draft.bad and not any(isinstance(sample, _Batched) for sample in draft.samples):
            return draft
        if draft.bad and self._recipe.validate is not None:
            draft.samples = [each.content[0] if isinstance(each, _Batched) else each for each in draft.samples]
            self._assembler.screen(draft)
        return self._load_together_again(keys, given, draft, start)

    def _load_together_again(self, keys: list[Any], given: Any, draft: Draft, start: RngState) -> Draft | Outcome:
        """When each sample loads alone, or `__getitems__` makes the batch itself."""
        if draft.bad and not draft.good():
            return draft
        substitutes = draft.substitutes() if self._recipe.options.on_error == "replace" else {}
        if draft.bad:
            positions = range(len(keys)) if substitutes else draft.good()
            given = [keys[substitutes.get(position, position)] for position in positions]
        _rng.restore(start)
        samples, error = self._call_getitems(given, draft)
        if error is not None:
            if self._witnesses.objection(self._load_one):
                raise Outage(failures.from_error("error", error))
            raise Misuse(error)
        if draft.bad:
            return self._collate_whole(samples, draft, substitutes)
        return self._adopt(samples, keys, draft, start)

    def _adopt(self, result: Any, keys: list[Any], draft: Draft, start: RngState) -> Draft | Outcome:
        self._heart.row[PASSED] = 1
        if _are_samples(result, len(keys)):
            draft.take(result)
            return draft
        if self._recipe.validate is not None:
            if isinstance(result, Mapping) or length_of(result) != len(keys):
                raise Misuse(TypeError("validate needs __getitems__ to return one sample for each key"))
            draft.take(list(result))
            self._assembler.screen(draft)
            if draft.bad:
                return self._load_together_again(keys, keys, draft, start)
        if keys:
            self._witnesses.note(keys[0])
        return self._collate_whole(result, draft, {})

    def _collate_whole(self, content: Any, draft: Draft, substitutes: dict[int, int]) -> Outcome:
        batch, error = self._heart.attempt(self._assembler.collate, content)
        if error is not None:
            return Outcome(error=Carrier(error))
        return draft.outcome(batch=batch, substitutes=substitutes)

    def _confirm_nones(self, job: Job, keys: list[Any], draft: Draft) -> None:
        """A dataset that hides its errors returns None for every sample while the storage is down."""
        nones = [at for at, failure in draft.failures.items() if failure.reason == "none" and at not in job.once]
        accused = [keys[position] for position in nones]
        if nones and self._witnesses.objection(self._load_one, accused, like=None):
            raise Outage(draft.failures[nones[0]])

    def _confirm_unwitnessed(self, job: Job, keys: list[Any], draft: Draft) -> None:
        """Samples that failed while there was no witness may have met the end of an outage."""
        first_good = next(iter(draft.good()), 0)
        doubted = [at for at in draft.failures if at < first_good and at not in job.once]
        with _rng.preserved():
            for position in doubted:
                self._heart.beat(Phase.LOADING, position)
                _, error = self._heart.attempt(self._load_one, keys[position])
                if error is None or self._witnesses.objection(self._load_one, [keys[position]]):
                    raise Outage(draft.failures[position])

    def _check_storage(self, job: Job) -> None:
        """Take a good sample through every step. If that hangs or crashes too, the heartbeat shows it."""

        def whole_way(key: Any) -> Any:
            sample = self._load_one(key)
            self._heart.attempt(self._finish_alone, sample)
            return sample

        for _ in range(1 + self._recipe.options.retries):
            objection = self._witnesses.objection(whole_way)
            if objection is None or not job.after_outage:
                return
        assert objection is not None
        raise Outage(objection)

    def _finish_alone(self, sample: Any) -> None:
        if self._recipe.validate is not None and sample is not None:
            self._recipe.validate(sample.content[0] if isinstance(sample, _Batched) else sample)
        self._assembler.collate_alone(sample.content if isinstance(sample, _Batched) else [sample])

    def _sift(self, job: Job, keys: list[Any]) -> None:
        """Let a sample that kills the worker do so while the heartbeat names it."""
        self._heart.row[PASSED] = 0
        with _rng.preserved():
            for position, key in enumerate(keys):
                if position not in job.avoid:
                    self._heart.beat(Phase.SIFTING, position)
                    self._heart.attempt(lambda key: self._finish_alone(self._load_one(key)), key)
                    self._heart.row[PASSED] = position + 1


class _Batched:
    """What `__getitems__` gave for one key, when that is a batch and not a list of samples."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _are_samples(result: Any, count: int) -> bool:
    return type(result) is list and len(result) == count


def _order_of(passed: list[Any], original: list[Any]) -> list[int] | None:
    """Where each of the passed keys first stood, if they have been rearranged."""
    if all(map(operator.is_, passed, original)) or sorted(map(id, passed)) != sorted(map(id, original)):
        return None
    places: dict[int, list[int]] = {}
    for position, key in enumerate(original):
        places.setdefault(id(key), []).append(position)
    return [places[id(key)].pop() for key in passed]
