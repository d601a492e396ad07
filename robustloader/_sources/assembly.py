"""From loaded samples to a batch: validating, substituting, collating, and finding the sample that broke collating."""

from __future__ import annotations

import functools
from dataclasses import replace
from time import perf_counter
from typing import Any, Callable, Iterable, Protocol

import numpy as np
import torch

from .._core import shapes
from .._core.answers import Answer, Batch, BatchError, NoGoodSample, as_flawed
from .._core.rng_state import RngState
from .._faults.pickled_error import PickledError, add_note
from .._faults.records import WHOLE_BATCH, Failure, Phase
from .._platform import generators, torch_internals
from .._text import show_error, show_key
from . import failures
from .attempts import new_draws
from .draft import Draft, duplicate
from .fingerprint import fingerprint
from .heartbeat import Heartbeat, RaiseError
from .spec import LoaderSpec

NEEDS_PADDING = "If the samples are meant to vary in length, they need a collate_fn that pads them."
_MOST_COLLATE_DRAWS = 16


class Review(Protocol):
    """Further checks that are possible when samples can be loaded again. Implemented in `keyed/review.py`."""

    def reload(self, draft: Draft) -> None: ...

    def a_good_sample_collates(self) -> bool: ...

    def check_storage(self, draft: Draft, failure: Failure) -> None: ...

    def review(self, draft: Draft, positions: Iterable[int], fails: Callable[[int, Any], bool]) -> None: ...


class Packaging:
    """How a batch is packed to leave the process that made it. This base class is for a batch that doesn't leave."""

    def collate_and_pack(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        return self.pack(collate_fn(samples))

    def pack(self, batch: Any) -> Any:
        return batch

    def check(self, content: Any) -> None:
        """Raise if the content can't be sent to the trainer."""


class Assembler:
    def __init__(self, spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> None:
        self._collate_fn = spec.collate_fn
        self._validate = spec.validate
        self.validates = spec.validate is not None
        self._batched = spec.batched
        self._rules = spec.options.rules
        self._retries = spec.options.retries
        self._heartbeat = heartbeat
        self._packaging = packaging
        self.own_collate = not any(spec.collate_fn is default for default in torch_internals.DEFAULT_COLLATES)

    def collate(self, samples: Any) -> Any:
        self._heartbeat.beat(Phase.BATCH)
        began = perf_counter()
        batch = self._packaging.collate_and_pack(self._collate_fn, samples if self._batched else samples[0])
        self._heartbeat.stopwatch.collating += perf_counter() - began
        return batch

    def collate_alone(self, samples: Any) -> Any:
        """Collate as a trial. The caller updates the heartbeat."""
        batch = self._collate_fn(samples if self._batched else samples[0])
        self._packaging.pack(batch)
        return batch

    def screen(self, draft: Draft, review: Review | None = None) -> None:
        """Mark the samples that are None or invalid."""
        if self._validate is None:
            for sample in draft.samples:
                if sample is None:
                    break
            else:
                return
        bad_before = set(draft.bad)
        for position, sample in draft.good().items():
            failure = self.problem_with(sample, position)
            if failure is not None:
                if self._rules.raises:
                    raise RaiseError(failure.error.open(), position)
                draft.blame(position, failure)
        if review is not None and draft.bad != bad_before:
            review.review(draft, draft.bad - bad_before, lambda at, sample: bool(self.problem_with(sample, at)))

    def problem_with(self, sample: Any, position: int, phase: Phase = Phase.CHECKING) -> Failure | None:
        if sample is None:
            return failures.of_none() if self._rules.none_is_bad(self.own_collate) else None
        if self._validate is None:
            return None
        self._heartbeat.beat(phase, position)
        verdict, error = self._heartbeat.attempt(self._validate, sample)
        if error is not None:
            return failures.from_error("invalid", error)
        if verdict is not None and not _is_boolean(verdict):
            raise RaiseError(TypeError(f"validate must return True, False or None, not {show_key(verdict)}"), position)
        return None if verdict is None or verdict else failures.of_rejection()

    def assemble(self, draft: Draft, review: Review | None = None) -> Answer:
        """`review` is None if the samples can't be loaded again."""
        if draft.bad and len(draft.bad) >= len(draft.samples):
            return NoGoodSample(draft.faults)
        start = generators.capture() if self.own_collate else None
        is_at_risk = review is None and self.own_collate and any(sample is None for sample in draft.samples)
        answer, error = self._collate_draft(draft, start, copy=is_at_risk)
        if error is None:
            return answer
        if self._rules.raises or not draft.samples:
            return BatchError(PickledError(error))
        if self.own_collate and review is not None and self._has_changed_samples(draft, start, error):
            review.reload(draft)
        reviewed: set[int] = set()
        while error is not None:
            bad_before = set(draft.bad)
            if not self._blame_nones(draft):
                if (cured := self._collate_again(draft, start, error, review)) is not None:
                    return cured
                if not self._blame_for(error, draft, review):
                    return BatchError(PickledError(error), forms=draft.forms or {})
            if review is not None:
                accused, reviewed = draft.bad - bad_before - reviewed, reviewed | draft.bad
                models = list(draft.good().values())[:1]
                review.review(draft, accused, functools.partial(self._is_unfit, models))
            if not draft.good():
                return NoGoodSample(draft.faults)
            answer, error = self._collate_draft(draft, start, copy=self.own_collate, rewind=True)
        return answer

    def _collate_draft(
        self, draft: Draft, start: RngState | None, copy: bool, rewind: bool = False
    ) -> tuple[Batch, BaseException | None]:
        if rewind and start is not None:
            generators.restore(start)
        substitutes = self._rules.substitutes(len(draft.samples), draft.bad) if draft.bad else {}
        batch, error = self._heartbeat.attempt(self.collate, self._line_up(draft, substitutes, copy))
        return draft.as_batch(batch, substitutes), error

    def _has_changed_samples(self, draft: Draft, start: RngState | None, error: BaseException) -> bool:
        """Whether the `collate_fn` edits its samples in place. Only then is it worth loading them again."""
        assert start is not None
        generators.restore(start)
        copies = self._line_up(draft, {}, copy=True)
        samples, before = list(copies), list(map(fingerprint, copies))
        self._heartbeat.beat(Phase.BATCH)
        _, again = self._heartbeat.attempt(self.collate_alone, copies)
        # Such as on a field that the first call removed.
        fails_otherwise = again is not None and show_error(again) != show_error(error)
        return fails_otherwise or list(map(fingerprint, samples)) != before

    def _collate_again(
        self, draft: Draft, start: RngState | None, error: BaseException, review: Review | None
    ) -> Batch | None:
        """Rule out an outage, a transient fault and an unlucky draw in `collate_fn`. Returns the batch if cured."""
        failure = failures.from_error("collate", error)
        if review is not None:
            review.check_storage(draft, failure)
        if start is None:
            return None
        for _ in range(self._retries):
            answer, failed = self._collate_draft(draft, start, copy=True, rewind=True)
            if failed is None:
                batch = as_flawed(answer)
                batch.faults.cured.append((WHOLE_BATCH, failure))
                return batch
        if review is not None:
            review.check_storage(draft, failure)
        for _ in new_draws(_MOST_COLLATE_DRAWS) if generators.capture() != start else ():
            answer, failed = self._collate_draft(draft, start, copy=True)
            if failed is None:
                batch = as_flawed(answer)
                batch.faults.redrawn.append((WHOLE_BATCH, failure))
                return batch
        return None

    def _line_up(self, draft: Draft, substitutes: dict[int, int], copy: bool) -> list[Any]:
        samples = list(map(duplicate, draft.samples) if copy else draft.samples)  # a collate_fn may sort the list
        if not draft.bad:
            return [samples[position] for position in draft.order] if draft.order else samples
        if not substitutes:
            return [samples[position] for position in draft.good()]
        for position, source in substitutes.items():
            samples[position] = duplicate(samples[source]) if self.own_collate else samples[source]
        return samples

    def blame_misfits(self, draft: Draft, samples: dict[int, Any], model: Any) -> None:
        """Mark the samples that don't collate with `model`, a sample that is known to collate."""
        if not self._fails(0, model, model):
            for position, sample in samples.items():
                if self._is_unfit([model], position, sample):
                    draft.blame(
                        position,
                        failures.from_error("collate", ValueError("it can't be collated with a known good sample")),
                    )

    def _is_unfit(self, models: list[Any], position: int, sample: Any) -> bool:
        if self.problem_with(sample, position) is not None:
            return True
        return self._fails(position, *models, sample) or self._fails(position, sample, *models)

    def blame_unsendable(self, draft: Draft) -> bool:
        """Mark the samples that can't be sent to the trainer. Returns whether there were any."""
        before = len(draft.bad)
        for position, sample in draft.good().items():
            self._heartbeat.beat(Phase.CHECKING, position)
            _, error = self._heartbeat.attempt(self._packaging.check, sample)
            if error is not None and self._fails(position, sample, sent=True):
                summary = f"the sample can't be pickled: {show_error(error)}"
                draft.blame(position, failures.from_error("collate", error, summary))
        return len(draft.bad) > before

    def _blame_nones(self, draft: Draft) -> bool:
        """Mark the samples that are None, if the `collate_fn` fails on None."""
        good = draft.good()
        nones = [position for position, sample in good.items() if sample is None]
        models = [sample for sample in good.values() if sample is not None][:1]
        if not nones or not self._fails(nones[0], *models, None):
            return False
        for position in nones:
            draft.blame(position, failures.of_none())
        return True

    def _blame_for(self, error: BaseException, draft: Draft, review: Review | None) -> bool:
        """Mark the samples that made collating fail. If none can be singled out, add what is known to the error."""
        if self.blame_unsendable(draft):
            return True
        real = {position: sample for position, sample in draft.good().items() if sample is not None}
        comparison = shapes.compare(real) if real else shapes.Comparison({}, [])
        differ = bool(comparison.disputes or comparison.odd)
        forms = {position: shapes.form_of(sample) for position, sample in real.items()} if differ else {}
        unusual = shapes.unusual_ones(forms, draft.usual_form) if draft.usual_form else {}
        odd = self._odd_ones(real, unusual) or self._odd_ones(real, comparison.odd)
        culprits = odd or self._lone_failures(real, error, review)
        if odd or not culprits:
            draft.forms = forms
        if not culprits and any(position not in draft.suspects for position in real):
            culprits = {position: show_error(error) for position in real if position in draft.suspects}
        for position, summary in culprits.items():
            failure = failures.from_error("collate", error, summary)
            draft.blame(position, odd_shape(failure) if odd else failure)
        if not culprits and differ:
            differences = "; ".join([*comparison.disputes, *comparison.odd.values()][:5])
            text = f"The samples differ, and no clear majority shows which are wrong: {differences}. {NEEDS_PADDING}"
            add_note(error, text)
        return bool(culprits)

    def _odd_ones(self, samples: dict[int, Any], odd: dict[int, str]) -> dict[int, str]:
        """The `odd` samples that really fail to collate: a `collate_fn` may pad, and dtypes may be cast."""
        usual = [(position, sample) for position, sample in samples.items() if position not in odd]
        if not odd or not usual or self._fails(usual[0][0], usual[0][1], usual[-1][1]):
            return {}
        model = usual[0][1]
        return {
            position: difference
            for position, difference in odd.items()
            if self._fails(position, model, samples[position]) or self._fails(position, samples[position], model)
        }

    def _lone_failures(self, samples: dict[int, Any], error: BaseException, review: Review | None) -> dict[int, str]:
        """The samples that fail when collated alone, provided that good samples pass that test."""
        failing = [position for position, sample in samples.items() if self._fails(position, sample)]
        if not shapes.is_clear_majority(len(samples) - len(failing), len(samples)):
            failing = [position for position in failing if self._fails(position, samples[position], samples[position])]
            if not failing or review is None or not review.a_good_sample_collates():
                return {}
        return dict.fromkeys(failing, f"collating it raises {show_error(error)}")

    def _fails(self, position: int, *samples: Any, sent: bool = False) -> bool:
        """Whether a trial batch of these samples fails."""

        def trial() -> None:
            copies = [duplicate(sample) for sample in samples] if self.own_collate else list(samples)
            batch = self.collate_alone(copies)
            if sent:
                self._packaging.check(batch)

        self._heartbeat.beat(Phase.CHECKING, position)
        return self._heartbeat.attempt(trial)[1] is not None


def odd_shape(failure: Failure) -> Failure:
    """The failure of a sample whose shape is odd. It names no file, since the error's may be another sample's."""
    return replace(failure.without_files(), kind="collate odd shape", hint=NEEDS_PADDING)


def _is_boolean(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype is torch.bool and value.numel() == 1
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "b" and value.size == 1
    return isinstance(value, (bool, np.bool_))
