"""A workload in the two shapes that loaders ask for: torch's arguments, or keys and a function of them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch.utils.data import default_collate, default_convert
from workloads import Workload


def arguments(dataset: Workload) -> dict[str, Any]:
    return {
        "dataset": dataset,
        "batch_size": dataset.batch_size,
        "shuffle": dataset.shuffle,
        "num_workers": dataset.workers,
        "collate_fn": dataset.collate_fn,
    }


def one_thread(*_: int) -> None:
    torch.set_num_threads(1)  # as torch's workers do, or they fight over the cores


def key_batches(dataset: Workload) -> list[range]:
    size = dataset.batch_size or 1
    return [range(start, start + size) for start in range(0, len(dataset), size)]


def fetch(dataset: Workload, keys: Sequence[int], collate: Callable[[list], Any] = default_collate) -> Any:
    if dataset.batch_size is None:
        return default_convert(dataset[keys[0]])
    return (dataset.collate_fn or collate)([dataset[key] for key in keys])
