"""From loaded samples to a batch: validating, substituting and collating. `misfits.py` takes over if that fails."""

from __future__ import annotations

import copy
from time import perf_counter
from typing import Any, Callable, Collection

import numpy as np
import torch

from .._faults.records import Failure, Phase
from .._platform import torch_internals
from .._platform.generator_states import RngState
from .._text import show_key
from . import failures
from .answers import Batch, Faults, FlawedBatch
from .fingerprint import slots_of
from .heartbeat import Heartbeat, RaiseError
from .spec import LoaderSpec

_INEXACT = "a failed sample has loaded after all, but with random numbers that may differ from a clean run's."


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
        self._validate = spec.options.validate
        self.validates = spec.options.validate is not None
        self._batched = spec.batched
        self.rules = spec.options.rules
        self.heartbeat = heartbeat
        self.packaging = packaging
        self.own_collate = not any(spec.collate_fn is default for default in torch_internals.DEFAULT_COLLATES)

    def collate(self, samples: Any) -> Any:
        self.heartbeat.beat(Phase.BATCH)
        began = perf_counter()
        batch = self.packaging.collate_and_pack(self._collate_fn, samples if self._batched else samples[0])
        self.heartbeat.stopwatch.collating += perf_counter() - began
        return batch

    def collate_alone(self, samples: Any) -> Any:
        """Collate as a trial. The caller updates the heartbeat."""
        batch = self._collate_fn(samples if self._batched else samples[0])
        self.packaging.pack(batch)
        return batch

    def screen(self, draft: Draft) -> dict[int, Failure]:
        """The samples that are None or invalid."""
        found = {}
        for position, sample in enumerate(draft.samples):
            if (sample is None or self.validates) and position not in draft.bad:
                draft.is_at_risk |= sample is None
                if (failure := self.problem_with(sample, position)) is not None:
                    if self.rules.raises:
                        raise RaiseError(failure.error.open(), position)
                    found[position] = failure
        return found

    def problem_with(self, sample: Any, position: int, phase: Phase = Phase.CHECKING) -> Failure | None:
        if sample is None:
            return failures.of_none() if self.rules.none_is_bad(self.own_collate) else None
        if self._validate is None:
            return None
        self.heartbeat.beat(phase, position)
        verdict, error = self.heartbeat.attempt(self._validate, sample)
        if error is not None:
            return failures.from_error("invalid", error)
        if verdict is not None and not _is_boolean(verdict):
            raise RaiseError(TypeError(f"validate must return True, False or None, not {show_key(verdict)}"), position)
        return None if verdict is None or verdict else failures.of_rejection()

    def line_up(self, draft: Draft) -> list[Any]:
        """The samples in the batch's order, with substitutes. It is a new list, since a `collate_fn` may sort it."""
        samples = draft.samples
        if not draft.bad:
            return [samples[position] for position in draft.order] if draft.order else list(samples)
        sources = self.rules.line_up(len(samples), draft.bad)
        if not self.own_collate or not self.rules.replaces:
            return [samples[source] for source in sources]
        return [samples[at] if source == at else duplicate(samples[source]) for at, source in enumerate(sources)]

    def as_batch(self, draft: Draft, content: Any) -> Batch:
        return draft.as_batch(content, self.rules.substitutes(len(draft.samples), draft.bad) if draft.bad else {})


def _is_boolean(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype is torch.bool and value.numel() == 1
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "b" and value.size == 1
    return isinstance(value, (bool, np.bool_))


class Draft:
    """A batch's samples, before they are collated."""

    order: list[int] | None = None  # the order in which `__getitems__` returned the samples, if not the sampler's
    is_at_risk = False  # collating may well fail, so copies are kept in case the `collate_fn` edits the samples
    is_inexact = False  # a sample was cured too late for it and the later ones to have a clean run's random numbers

    def __init__(self, samples: list[Any], avoid: Collection[int] = (), suspects: Collection[int] = ()) -> None:
        self.samples = samples  # the value at a bad position means nothing
        self.suspects = suspects  # positions that are already in quarantine
        self.bad = set(avoid)
        self.accused: Collection[int] = ()  # positions that failed after the batch had loaded, and await a verdict
        self.set_aside: dict[int, Any] = {}  # those of them that are bad only for want of a control
        self.failures: dict[int, Failure] = {}
        self.cured: list[tuple[int, Failure]] = []
        self.redrawn: list[tuple[int, Failure]] = []
        self.rng_before: dict[int, RngState] = {}  # only for the samples from the first failure on

    def take(self, samples: list[Any]) -> None:
        """Store the result of `__getitems__` in the sampler's order, so that positions match keys."""
        self.samples = list(samples)
        for position, sample in zip(self.order or (), samples):
            self.samples[position] = sample

    def blame(self, position: int, failure: Failure) -> None:
        self.bad.add(position)
        self.failures[position] = failure

    def note_cure(self, position: int, failure: Failure | None, is_redrawn: bool) -> None:
        """`failure` is None if it has already been reported, as a death or an outage is."""
        if failure is not None:
            (self.redrawn if is_redrawn else self.cured).append((position, failure))

    def good(self) -> dict[int, Any]:
        return {position: sample for position, sample in enumerate(self.samples) if position not in self.bad}

    @property
    def faults(self) -> Faults:
        return Faults(dict(self.failures), list(self.cured), list(self.redrawn), _INEXACT * self.is_inexact)

    def as_batch(self, content: Any, substitutes: dict[int, int]) -> Batch:
        is_clean = not (self.bad or self.cured or self.redrawn or self.is_inexact)
        return Batch(content) if is_clean else FlawedBatch(content, self.faults, substitutes)


def duplicate(sample: Any, of_shared: list[Any] | None = None, depth: int = 0) -> Any:
    """A copy that a `collate_fn` can change. `deepcopy` would copy the whole storage behind a view.

    The copies of arrays whose memory outlives this process are added to `of_shared`.
    """
    if isinstance(sample, (torch.Tensor, np.ndarray)):
        twin = _copy_of_array(sample)
        if of_shared is not None and _is_shared(sample):
            of_shared.append(twin)
        return twin
    try:
        if depth > 8 or isinstance(sample, (type, str, bytes, int, float)):
            return sample
        if isinstance(sample, tuple):
            parts = [duplicate(part, of_shared, depth + 1) for part in sample]
            return type(sample)(*parts) if hasattr(sample, "_fields") else type(sample)(parts)
        twin = copy.copy(sample)
        if twin is sample:
            return sample
        if isinstance(sample, list):
            twin[:] = [duplicate(part, of_shared, depth + 1) for part in sample]
        else:
            fields = twin if isinstance(sample, dict) else getattr(twin, "__dict__", {})
            for name, part in list(fields.items()):
                fields[name] = duplicate(part, of_shared, depth + 1)
            for slot, part in slots_of(twin):
                slot.__set__(twin, duplicate(part, of_shared, depth + 1))
    except Exception:  # it can't be copied, so it is shared
        return sample
    return twin


def _copy_of_array(array: torch.Tensor | np.ndarray) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    return array.detach().clone().requires_grad_(array.requires_grad) if array.is_leaf else array


def _is_shared(array: Any) -> bool:
    if isinstance(array, np.memmap):
        return array.mode in ("r+", "w+")
    if isinstance(array, np.ndarray):
        return _is_shared(array.base)
    return isinstance(array, torch.Tensor) and array.layout is torch.strided and array.is_shared()
