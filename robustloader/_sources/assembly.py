"""From loaded samples to a batch: validating, substituting and collating. `misfits.py` takes over if that fails."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable

import numpy as np
import torch

from .._core.answers import Batch
from .._faults.records import Failure, Phase
from .._platform import torch_internals
from .._text import show_key
from . import failures
from .draft import Draft, duplicate
from .heartbeat import Heartbeat, RaiseError
from .spec import LoaderSpec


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
