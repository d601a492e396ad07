"""A batch's samples, before they are collated."""

from __future__ import annotations

import copy
from typing import Any, Collection

import numpy as np
import torch

from .._core.answers import Batch, Faults, FlawedBatch
from .._core.rng_state import RngState
from .._faults.records import Failure
from .fingerprint import slots_of

_INEXACT = "a failed sample has loaded after all, but with random numbers that may differ from a clean run's."


class Draft:
    order: list[int] | None = None  # the order in which `__getitems__` returned the samples, if not the sampler's
    is_at_risk = False  # collating may well fail, so copies are kept in case the `collate_fn` edits the samples
    is_inexact = False  # a sample was cured too late for it and the later ones to have a clean run's random numbers

    def __init__(self, samples: list[Any], avoid: Collection[int] = (), suspects: Collection[int] = ()) -> None:
        self.samples = samples  # the value at a bad position means nothing
        self.suspects = suspects  # positions that are already in quarantine
        self.bad = set(avoid)
        self.accused: Collection[int] = ()  # positions that failed after the batch had loaded, and await a verdict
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


def duplicate(sample: Any, depth: int = 0) -> Any:
    """A copy that a `collate_fn` can change. `deepcopy` would copy the whole storage behind a view."""
    if isinstance(sample, torch.Tensor):
        return sample.detach().clone().requires_grad_(sample.requires_grad) if sample.is_leaf else sample
    if isinstance(sample, np.ndarray):
        return sample.copy(order="K")
    try:
        if depth > 8 or isinstance(sample, (type, str, bytes, int, float)):
            return sample
        if isinstance(sample, tuple):
            parts = [duplicate(part, depth + 1) for part in sample]
            return type(sample)(*parts) if hasattr(sample, "_fields") else type(sample)(parts)
        twin = copy.copy(sample)
        if twin is sample:
            return sample
        if isinstance(sample, list):
            twin[:] = [duplicate(part, depth + 1) for part in sample]
        else:
            fields = twin if isinstance(sample, dict) else getattr(twin, "__dict__", {})
            for name, part in list(fields.items()):
                fields[name] = duplicate(part, depth + 1)
            for slot, part in slots_of(twin):
                slot.__set__(twin, duplicate(part, depth + 1))
    except Exception:  # it can't be copied, so it is shared
        return sample
    return twin
