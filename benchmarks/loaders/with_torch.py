"""torch's own loader. Its `timeout` is what it offers against a hang."""

from __future__ import annotations

from typing import Iterable

from torch.utils.data import DataLoader
from workloads import Workload

from .common import arguments


def batches(dataset: Workload, timeout: float | None = None) -> Iterable:
    return DataLoader(**arguments(dataset), timeout=timeout or 0)
