"""Collating a draft, and finding the samples that are to blame if that fails.

The batch climbs the ladder first, for a fault that passes. Then trial batches of copies single out the samples that
are None, can't be pickled, have the odd shape or fail alone. If there are none, the error is raised.
"""

from __future__ import annotations

import functools
import time
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

from .._faults.ladder import Step, most_redraws
from .._faults.pickled_error import PickledError, add_note
from .._faults.records import WHOLE_BATCH, Failure, Phase
from .._platform import generators
from .._platform.generator_states import RngState
from .._text import show_error
from . import failures, shapes
from .answers import Answer, BatchError, NoGoodSample, Undecided
from .assembly import Assembler, Draft, duplicate
from .climbing import STORAGE_IS_UP, Climber, Controls, Outcome, Suspect
from .fingerprint import fingerprint
from .heartbeat import RaiseError, Signal

NEEDS_PADDING = "If the samples are meant to vary in length, they need a collate_fn that pads them."
_SHARED_EDITED = (
    "The collate_fn edits arrays in shared memory, where stored tensors are under spawn and forkserver. So after this "
    "failure even a new worker would edit them twice. Have it copy them first."
)


class SamplesEdited(Signal):
    """The `collate_fn` edits its samples, so the call that failed may have spoiled them."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class History:
    """What is known of earlier batches. This base class has no way to load a sample again."""

    vouches_for_storage = False  # a later batch has been made

    def controls(self) -> Controls:
        """For the batch as a whole."""
        return STORAGE_IS_UP

    def earlier_samples(self) -> Iterator[Any]:
        return iter(())

    def has_had(self, sample: Any, fits: Callable[[Any], bool]) -> bool:
        """Whether an earlier batch had a sample of this form, or there was none. `fits` tries one with it."""
        return True

    def accuse(self, draft: Draft, position: int, failure: Failure, fits: Callable[[Any], bool]) -> None:
        """Blame the sample, unless it `fits` when it is loaded again."""
        draft.blame(position, failure)


def assemble(draft: Draft, assembler: Assembler, climber: Climber, history: History) -> Answer:
    if draft.bad and len(draft.bad) >= len(draft.samples):
        return NoGoodSample(draft.faults)
    start = generators.capture() if assembler.own_collate else None
    copies = list(map(duplicate, draft.samples)) if draft.is_at_risk and assembler.own_collate else None
    content, error = assembler.heartbeat.attempt(assembler.collate, assembler.line_up(draft))
    if error is None:
        return assembler.as_batch(draft, content)
    if assembler.rules.raises or not draft.samples:
        return BatchError(PickledError(error))
    draft.samples = copies or draft.samples
    search = _Search(draft, assembler, climber, history, start or generators.capture(), error)
    search.may_be_spoiled = assembler.own_collate and copies is None
    return search.run()


def unsendable(draft: Draft, assembler: Assembler) -> dict[int, Failure]:
    """The samples that can't be sent to the trainer, even once they are collated."""

    def send_collated(sample: Any) -> None:
        assembler.packaging.check(assembler.collate_alone([duplicate(sample)]))

    heartbeat, found = assembler.heartbeat, {}
    for position, sample in draft.good().items():
        heartbeat.beat(Phase.CHECKING, position)
        error = heartbeat.attempt(assembler.packaging.check, sample)[1]
        if error is not None and heartbeat.attempt(send_collated, sample)[1] is not None:
            found[position] = failures.from_error("collate", error, f"the sample can't be pickled: {show_error(error)}")
    return found


class _Search:
    may_be_spoiled = False

    def __init__(
        self,
        draft: Draft,
        assembler: Assembler,
        climber: Climber,
        history: History,
        start: RngState,
        error: BaseException,
    ) -> None:
        self._draft = draft
        self._assembler = assembler
        self._heartbeat = assembler.heartbeat
        self._climber = climber
        self._history = history
        self._start = start  # the generators before collating
        self._first_error = error
        self._trial_size = 2
        self._trials_redraw = self._any_passed = False
        self._seconds_of_failures = 0.0
        self._differences: list[str] = []

    def run(self) -> Answer:
        draft = self._draft
        accused: set[int] = set()
        failure: Failure | None = failures.from_error("collate", self._first_error)
        if self.may_be_spoiled:  # find out now, on the sample that the failed call is least likely to have reached
            self._fails(last := max(draft.good()), [draft.samples[last]] * 2)
        while failure is not None:
            batch = Suspect(self._collate, self._start)
            batch.is_batch, batch.is_certain = True, not self._assembler.own_collate
            batch.note_failure(failure)
            if not (culprits := self._nones()):
                controls = self._history.controls()
                is_split = self._climber.climb(batch, controls) is Step.SPLIT
                if not is_split or (found := self._culprits_unless_cured(batch, failure, controls)) is None:
                    draft.note_cure(WHOLE_BATCH, batch.failure, batch.is_redrawn)
                    return self._assembler.as_batch(draft, batch.result)
                if not (culprits := found):
                    return self._no_culprit(failure, has_controls=bool(controls.keys) or controls.have_passed)
            self._accuse(culprits, accused)
            if not draft.good():
                return NoGoodSample(draft.faults)
            generators.restore(self._start)
            content, failure = self._collate()
        return self._assembler.as_batch(draft, content)

    def _culprits_unless_cured(self, batch: Suspect, failure: Failure, controls: Controls) -> dict[int, Failure] | None:
        """A sample that fails only with some random numbers is blamed last, once new ones haven't cured the batch."""
        culprits = certain = self._culprits(failure)
        if culprits and batch.attempts[-1].drew:
            self._trials_redraw = True
            certain = self._culprits(failure)
            self._trials_redraw = False
        if certain:
            return certain
        batch.is_batch = False
        return None if self._climber.climb(batch, controls if controls.keys else STORAGE_IS_UP) is None else culprits

    def _accuse(self, culprits: dict[int, Failure], accused: set[int]) -> None:
        draft = self._draft
        models = [sample for at, sample in draft.good().items() if at not in culprits and sample is not None][:1]
        generators.restore(self._start)
        draft.accused = set(culprits)
        for position in sorted(culprits, reverse=True):  # a later sample that loads again answers for the controls
            if position in accused:
                draft.blame(position, culprits[position])
            else:
                self._history.accuse(
                    draft, position, culprits[position], functools.partial(self._fits, position, models)
                )
        accused.update(culprits)

    def _no_culprit(self, failure: Failure, has_controls: bool) -> Answer:
        error, draft = failure.error.open(), self._draft
        if self._differences:
            listed = "; ".join(self._differences[:5])
            add_note(error, f"The samples differ, and it is not clear which are wrong: {listed}. {NEEDS_PADDING}")
        if has_controls or self._any_passed:
            return BatchError(PickledError(error))
        draft.failures.update(dict.fromkeys(draft.good(), failure))
        return Undecided(draft.faults)

    # Who is to blame

    def _nones(self) -> dict[int, Failure]:
        """The samples that are None, if the `collate_fn` fails on None."""
        good = self._draft.good()
        nones = [position for position, sample in good.items() if sample is None]
        models = [sample for sample in good.values() if sample is not None][:1]
        return dict.fromkeys(nones, failures.of_none()) if nones and self._fails(nones[0], [*models, None]) else {}

    def _culprits(self, failure: Failure) -> dict[int, Failure]:
        if found := unsendable(self._draft, self._assembler):
            return found
        error = failure.error.open()
        samples = {position: sample for position, sample in self._draft.good().items() if sample is not None}
        comparison = shapes.compare(samples) if samples else shapes.Comparison({}, [])
        self._differences = list(dict.fromkeys([*comparison.disputes, *comparison.odd.values()]))
        if odd := self._odd_ones(samples, comparison.odd):
            # It names no file, since the error's may be another sample's.
            template = replace(failure.without_files(), kind="collate odd shape", hint=NEEDS_PADDING)
            return {position: replace(template, summary=difference) for position, difference in odd.items()}
        summary = f"collating it raises {show_error(error)}"
        lone = self._lone_failures(samples) or self._known_misfits(samples)
        return {position: replace(failure, summary=comparison.odd.get(position, summary)) for position in lone}

    def _odd_ones(self, samples: dict[int, Any], odd: dict[int, str]) -> dict[int, str]:
        """The `odd` samples that really fail to collate: a `collate_fn` may pad, and dtypes may be cast."""
        usual = [(position, sample) for position, sample in samples.items() if position not in odd]
        if not odd or not usual or self._fails(usual[0][0], [usual[0][1], usual[-1][1]]):
            return {}
        place, model = usual[0]
        odd = {at: difference for at, difference in odd.items() if not self._fits(at, [model], samples[at])}
        if odd and not self._history.has_had(model, functools.partial(self._fits, place, [model])):
            self._differences.append("no earlier batch is known to have had the form of those others")
            return {}
        return odd

    def _lone_failures(self, samples: dict[int, Any]) -> list[int]:
        """The samples that fail in a batch of their own copies, provided that a good sample passes that test."""
        if not samples:
            return []
        place = next(iter(samples))
        for size in dict.fromkeys([2, len(self._draft.samples)]):  # a collate_fn may need a full batch
            self._trial_size = size
            failing = [position for position, sample in samples.items() if not self._fits(position, [], sample)]
            if len(failing) < len(samples):
                return failing
            if any(self._fits(place, [], model) for model, _ in zip(self._history.earlier_samples(), range(1))):
                return failing
        self._trial_size = 2
        return list(samples) if self._history.vouches_for_storage else []

    def _known_misfits(self, samples: dict[int, Any]) -> list[int]:
        """With no majority, the samples in quarantine that still don't fit."""
        suspects = self._draft.suspects
        models = [sample for position, sample in samples.items() if position not in suspects][:1]
        return [
            at for at, sample in samples.items() if models and at in suspects and not self._fits(at, models, sample)
        ]

    # Trials

    def _collate(self) -> Outcome:
        content, error = self._on_copies(self._assembler.collate, self._assembler.line_up(self._draft))
        return content, None if error is None else failures.from_error("collate", error)

    def _fits(self, position: int, models: Sequence[Any], sample: Any) -> bool:
        others = [*models, sample][:1] * (self._trial_size - 1)
        return not self._fails(position, [*others, sample]) and not (
            models and self._fails(position, [sample, *others])
        )

    def _fails(self, position: int, samples: list[Any]) -> bool:
        draws = 0
        with generators.preserved():
            generators.restore(self._start)  # so that a collate_fn that fails at random fails alike for all
            while draws <= (most_redraws(self._seconds_of_failures) if self._trials_redraw else 0):
                self._heartbeat.beat(Phase.CHECKING, position)
                began, draws = time.monotonic(), draws + 1
                if self._on_copies(self._assembler.collate_alone, samples)[1] is None:
                    self._any_passed = True
                    return False
                self._seconds_of_failures += time.monotonic() - began
        return True

    def _on_copies(self, collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[Any, BaseException | None]:
        if not self.may_be_spoiled:
            copies = map(duplicate, samples) if self._assembler.own_collate else samples
            return self._heartbeat.attempt(collate, list(copies))
        of_shared: list[Any] = []
        twins = [duplicate(sample, of_shared) for sample in samples]
        before, shared_before = _fingerprints(twins), _fingerprints(of_shared)
        result = self._heartbeat.attempt(collate, list(twins))
        if shared_before != _fingerprints(of_shared):
            add_note(self._first_error, _SHARED_EDITED)
            raise RaiseError(self._first_error)
        if before != _fingerprints(twins):
            raise SamplesEdited(self._first_error)
        return result


def _fingerprints(samples: Sequence[Any]) -> list[int]:
    return list(map(fingerprint, samples))
