"""Times one whole epoch, from building the loader to the end of its batches."""

from __future__ import annotations

import gc
import time
from typing import Any, Callable, Iterable, NamedTuple

import loaders
from processes import adopt_orphans, cpu_seconds
from steps import STEPS, Step
from workloads import Tiny, make, touch


class Timing(NamedTuple):
    batches: int
    seconds: float
    first_batch_seconds: float
    cpu_seconds: float


def consume(build: Callable[[], Iterable], expected: int, step: Step | None = None) -> Timing:
    cpu, began = cpu_seconds(), time.perf_counter()
    loader, batches, first = build(), 0, 0.0
    for batch in loader:
        touch(batch)
        batches += 1
        first = first or time.perf_counter() - began
        if step is not None:
            step()
    seconds = time.perf_counter() - began
    if batches != expected:
        raise SystemExit(f"the loader gave {batches} batches of {expected}")
    del batch, loader  # in this order, or spdl's arena complains
    return Timing(batches, seconds, first, cpu_seconds() - cpu)


def time_epoch(
    form: str, kind: Callable[[], Any], scale: float, attributes: dict[str, Any] | None = None, step_name: str = ""
) -> Timing:
    adopt_orphans()
    build, dataset = loaders.load(form), make(kind, scale, **(attributes or {}))
    # Loaders leave some imports until they are used. grain's workers import everything anew, whatever went before.
    if form != "grain processes":
        rehearsal = make(Tiny, batches=2, workers=min(dataset.workers, 2))
        consume(lambda: build(rehearsal), rehearsal.batches)
    step = STEPS[step_name]() if step_name else None
    if step is not None:
        step()
    gc.collect()
    return consume(lambda: build(dataset), loaders.batches_due(form, dataset), step)
