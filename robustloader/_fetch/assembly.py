"""From loaded samples to a batch: screening, substituting, collating, and finding who spoiled it."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch

from .. import _rng, _torch
from .._carrier import Carrier, add_note
from .._policy import majority
from .._policy.faults import Failure, Phase
from .._text import show_error, show_key
from . import failures
from .attempts import Heart
from .draft import Draft, duplicate
from .jobs import Outcome, Recipe


class Packaging:
    """How a batch leaves the process that made it. This one is for a batch that stays."""

    def collate_and_pack(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        return self.pack(collate_fn(samples))

    def pack(self, batch: Any) -> Any:
        return batch

    def check(self, content: Any) -> None:
        """Raise if it wouldn't survive the journey."""


class Misuse(Exception):
    """An error that says nothing about any sample."""

    def __init__(self, error: BaseException, position: int | None = None) -> None:
        self.outcome = Outcome(error=Carrier(error), error_at=position)


class Assembler:
    def __init__(self, recipe: Recipe, heart: Heart, packaging: Packaging) -> None:
        self._collate_fn = recipe.collate_fn
        self._validate = recipe.validate
        self._batched = recipe.batched
        self._on_error = recipe.options.on_error
        self._retries = recipe.options.retries
        self._heart = heart
        self._packaging = packaging
        self.own_collate = not any(recipe.collate_fn is default for default in _torch.DEFAULT_COLLATES)

    def collate(self, samples: Any) -> Any:
        self._heart.beat(Phase.BATCH)
        return self._packaging.collate_and_pack(self._collate_fn, samples if self._batched else samples[0])

    def collate_alone(self, samples: Any) -> Any:
        """As a trial, which leaves the heartbeat to the caller."""
        batch = self._collate_fn(samples if self._batched else samples[0])
        self._packaging.pack(batch)
        return batch

    def screen(self, draft: Draft) -> None:
        """Mark the samples that are None or invalid."""
        if self._validate is None:
            for sample in draft.samples:
                if sample is None:
                    break
            else:
                return
        for position, sample in draft.good().items():
            failure = self.objection_to(sample, position)
            if failure is not None:
                if self._on_error == "raise":
                    raise Misuse(failure.error.open(), position)
                draft.blame(position, failure)

    def objection_to(self, sample: Any, position: int) -> Failure | None:
        if sample is None:
            return None if self.own_collate or self._on_error == "raise" else failures.of_none()
        if self._validate is None:
            return None
        self._heart.beat(Phase.CHECKING, position)
        verdict, error = self._heart.attempt(self._validate, sample)
        if error is not None:
            return failures.from_error("invalid", error)
        if verdict is not None and not _is_boolean(verdict):
            raise Misuse(TypeError(f"validate must return True, False or None, not {show_key(verdict)}"), position)
        return None if verdict is None or verdict else failures.of_rejection()

    def assemble(self, draft: Draft, reload: Callable[[Draft], None] | None = None) -> Outcome:
        """`reload` loads the good samples again, since a `collate_fn` may change them before it fails."""
        start = _rng.capture() if self.own_collate else None
        retries = self._retries if self.own_collate else 0
        unexplained = None
        while len(draft.bad) < len(draft.samples) or not draft.samples:
            substitutes = draft.substitutes() if draft.bad and self._on_error == "replace" else {}
            batch, error = self._heart.attempt(self.collate, self._line_up(draft, substitutes, reload is None))
            if error is None:
                if unexplained is not None:
                    draft.cured.append((-1, failures.from_error("error", unexplained)))
                return draft.outcome(batch=batch, substitutes=substitutes) if draft.bad else draft.outcome(batch=batch)
            if self._on_error == "raise" or not draft.samples:
                return Outcome(error=Carrier(error))
            if self.own_collate and reload is not None:
                reload(draft)
            if not self._blame_for(error, draft):
                if retries == 0:
                    return Outcome(error=Carrier(error))
                retries, unexplained = retries - 1, error
            if start is not None:
                _rng.restore(start)
        return draft.outcome(loaded=False)

    def _line_up(self, draft: Draft, substitutes: dict[int, int], irreplaceable: bool) -> list[Any]:
        samples = list(draft.samples)  # a collate_fn may sort it
        if irreplaceable and self.own_collate and any(sample is None for sample in samples):
            samples = [duplicate(sample) for sample in samples]
        if not draft.bad:
            return [samples[position] for position in draft.order] if draft.order else samples
        if not substitutes:
            return [samples[position] for position in draft.good()]
        for position, source in substitutes.items():
            samples[position] = duplicate(samples[source]) if self.own_collate else samples[source]
        return samples

    def blame_unsendable(self, draft: Draft) -> bool:
        """Mark the samples that can't leave this process."""
        before = len(draft.bad)
        for position, sample in draft.good().items():
            self._heart.beat(Phase.CHECKING, position)
            _, error = self._heart.attempt(self._packaging.check, sample)
            if error is not None and self._fails(position, sample, sent=True):
                summary = f"the sample can't be pickled: {show_error(error)}"
                draft.blame(position, failures.from_error("collate", error, summary))
        return len(draft.bad) > before

    def _blame_for(self, error: BaseException, draft: Draft) -> bool:
        """Mark the samples that made collating fail. If none did, say on the error what is known."""
        good = draft.good()
        real = {position: sample for position, sample in good.items() if sample is not None}
        if len(real) < len(good):
            position = next(position for position in good if position not in real)
            if self._fails(position, *list(real.values())[:1], None):
                for position in good.keys() - real.keys():
                    draft.blame(position, failures.of_none())
                return True
        if self.blame_unsendable(draft):
            return True
        comparison = majority.compare(real) if real else majority.Comparison({}, [])
        culprits = self._odd_ones(real, comparison.odd) or self._lone_failures(real, error)
        if not culprits and any(position not in draft.suspects for position in real):
            culprits = {position: show_error(error) for position in real if position in draft.suspects}
        for position, summary in culprits.items():
            draft.blame(position, failures.from_error("collate", error, summary))
        if not culprits and (comparison.disputes or comparison.odd):
            differences = "; ".join([*comparison.disputes, *comparison.odd.values()][:5])
            add_note(error, f"The samples differ, and no clear majority shows which are wrong: {differences}")
        return bool(culprits)

    def _odd_ones(self, samples: dict[int, Any], odd: dict[int, str]) -> dict[int, str]:
        """Those that differ in a way that matters: a `collate_fn` may pad, and dtypes may be cast."""
        usual = [(position, sample) for position, sample in samples.items() if position not in odd]
        if not odd or not usual or self._fails(usual[0][0], usual[0][1], usual[-1][1]):
            return {}
        model = usual[0][1]
        return {
            position: difference
            for position, difference in odd.items()
            if self._fails(position, model, samples[position]) or self._fails(position, samples[position], model)
        }

    def _lone_failures(self, samples: dict[int, Any], error: BaseException) -> dict[int, str]:
        failing = [position for position, sample in samples.items() if self._fails(position, sample)]
        if not majority.is_clear_majority(len(samples) - len(failing), len(samples)):
            return {}
        return dict.fromkeys(failing, f"collating it raises {show_error(error)}")

    def _fails(self, position: int, *samples: Any, sent: bool = False) -> bool:
        """Whether a trial batch of these fails."""

        def trial() -> None:
            copies = [duplicate(sample) for sample in samples] if self.own_collate else list(samples)
            batch = self.collate_alone(copies)
            if sent:
                self._packaging.check(batch)

        self._heart.beat(Phase.CHECKING, position)
        return self._heart.attempt(trial)[1] is not None


def _is_boolean(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype is torch.bool and value.numel() == 1
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "b" and value.size == 1
    return isinstance(value, (bool, np.bool_))
