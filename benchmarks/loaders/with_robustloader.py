"""robustloader with every default on. Left alone, it would give a hung sample minutes."""

from __future__ import annotations

from typing import Iterable

from workloads import Workload

from robustloader import DataLoader

from .common import arguments


def batches(dataset: Workload, timeout: float | None = None) -> Iterable:
    return DataLoader(**arguments(dataset), sample_timeout=timeout or "auto")
