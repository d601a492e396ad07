"""Times whole epochs with `pin_memory=True` through to the GPU, beside torch. `make test-gpu` runs it."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
from loaders.common import arguments
from report import Report, with_range
from workloads import WORKLOADS, make

import robustloader

ROUNDS = 3


def copy_to_device(batch: Any) -> None:
    if isinstance(batch, torch.Tensor):
        batch.cuda(non_blocking=True)
    else:
        for part in batch.values() if isinstance(batch, dict) else batch:
            copy_to_device(part)


def rate(loader: Any, dataset: Any) -> float:
    began, batches = time.perf_counter(), 0
    for batch in loader(**arguments(dataset), pin_memory=True):
        copy_to_device(batch)
        batches += 1
    torch.cuda.synchronize()
    return batches / (time.perf_counter() - began)


def main() -> None:
    report = Report()
    title = f"Batches a second, through to the {torch.cuda.get_device_name()}"
    table = report.table(title, ["Workload", "torch", "robustloader", "Ratio (range)"])
    loaders = torch.utils.data.DataLoader, robustloader.DataLoader
    for name, kind in WORKLOADS.items():
        dataset = make(kind)
        # The first round fills torch's cache of pinned memory.
        _, *rounds = [[rate(loader, dataset) for loader in loaders] for _ in range(1 + ROUNDS)]
        medians = map(statistics.median, zip(*rounds))
        table.append([f"`{name}`", *medians, with_range([ours / theirs for theirs, ours in rounds])])
    print(report.markdown())


if __name__ == "__main__":
    main()
