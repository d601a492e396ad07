"""Every loader that is measured, in each form that its docs advise.

A form is a function of a workload and a timeout in seconds, or None, that returns an iterable of batches.
"""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable, Iterable

# grain's is off by default, and no other peer's public build has any.
os.environ["ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY"] = "false"

PEERS = ("torch", "torchdata", "grain", "spdl")
FORMS = {
    "torch": ("torch",),
    "torchdata": ("torchdata stateful", "torchdata threads", "torchdata processes"),
    "grain": ("grain threads", "grain processes"),
    "spdl": ("spdl threads", "spdl subprocess", "spdl processes"),
    "robustloader": ("robustloader",),
    "limit": ("limit",),
}


def load(form: str) -> Callable[..., Iterable]:
    """Import this loader and no other."""
    loader, _, variant = form.partition(" ")
    return getattr(importlib.import_module(f"{__name__}.with_{loader}"), variant or "batches")


def batches_due(form: str, dataset: Any) -> int:
    """grain's processes each batch a share of the samples, so an odd batch comes as two halves."""
    return dataset.batches + (form == "grain processes" and dataset.batch_size is not None and dataset.batches % 2)


def rivals(loaders: list[str], workers: int) -> list[str]:
    """Having no workers is a mode of torch's loader, so the other peers sit that out."""
    return [loader for loader in loaders if workers or loader not in PEERS[1:]]
