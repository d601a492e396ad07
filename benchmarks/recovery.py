"""Times what a killed worker costs, beside torch starting its workers, giving one batch and stopping.

The cost is the time that an epoch with kills takes beyond one without, for each kill.
"""

from __future__ import annotations

import logging
import os
import signal
import statistics
import sys
import time
from typing import Any

import torch
from workloads import WORKLOADS, touch

import robustloader

TARGET, KILLS, PAIRS = 1.5, 5, 5


def torch_restart(dataset: Any) -> float:
    began = time.perf_counter()
    touch(next(iter(torch.utils.data.DataLoader(dataset, batch_size=dataset.batch_size, num_workers=2))))
    return time.perf_counter() - began


def epoch(dataset: Any, kills: int) -> float:
    moments = [dataset.batches * turn // (kills + 1) for turn in range(1, kills + 1)]
    began = time.perf_counter()
    loader = robustloader.DataLoader(dataset, batch_size=dataset.batch_size, num_workers=2)
    for index, batch in enumerate(loader):
        touch(batch)
        if index in moments:
            os.kill(loader.health.worker_pids[moments.index(index) % 2], signal.SIGKILL)
    elapsed = time.perf_counter() - began
    if (loader.health.restarts, index + 1) != (kills, dataset.batches):
        raise SystemExit(f"expected {kills} restarts and a whole epoch: {loader.health}")
    return elapsed


def main() -> int:
    logging.getLogger("robustloader").setLevel(logging.ERROR)
    missed = False
    print(f"2 workers, {KILLS} kills an epoch, median of {PAIRS}")
    print(f"{'workload':10}{'torch ms':>10}{'kill ms':>10}{'ratio':>8}{'at most':>9}")
    for name, kind in WORKLOADS.items():
        if issubclass(kind, torch.utils.data.IterableDataset):
            continue  # a replay costs as much as the position is far
        dataset = kind()
        runs = [(torch_restart(dataset), (epoch(dataset, KILLS) - epoch(dataset, 0)) / KILLS) for _ in range(PAIRS)]
        theirs, ours = (statistics.median(side) for side in zip(*runs))
        missed |= (miss := ours > TARGET * theirs)
        print(f"{name:10}{theirs * 1e3:10.0f}{ours * 1e3:10.0f}{ours / theirs:8.2f}{TARGET:9.2f}{'  MISSED' * miss}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
