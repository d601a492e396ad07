"""Times what a killed worker costs, beside torch starting its workers, giving one batch and stopping.

The cost is the time that an epoch with kills takes beyond one without, for each kill.
"""

from __future__ import annotations

import logging
import os
import signal
import statistics
import time

import torch
from loaders.common import arguments
from report import Options, Report
from workloads import WORKLOADS, Workload, make, touch

import robustloader

TARGET, KILLS = 1.5, 5


def torch_restart(dataset: Workload) -> float:
    began = time.perf_counter()
    touch(next(iter(torch.utils.data.DataLoader(**arguments(dataset)))))
    return time.perf_counter() - began


def epoch(dataset: Workload, kills: int) -> float:
    moments = [dataset.batches * turn // (kills + 1) for turn in range(1, kills + 1)]
    began = time.perf_counter()
    loader = robustloader.DataLoader(**arguments(dataset))
    for index, batch in enumerate(loader):
        touch(batch)
        if index in moments:
            os.kill(loader.health.worker_pids[moments.index(index) % 2], signal.SIGKILL)
    elapsed = time.perf_counter() - began
    if (loader.health.restarts, index + 1) != (kills, dataset.batches):
        raise SystemExit(f"expected {kills} restarts and a whole epoch: {loader.health}")
    return elapsed


def measure(options: Options) -> Report:
    logging.getLogger("robustloader").setLevel(logging.ERROR)
    report = Report()
    table = report.table(
        f"Time lost for each of {KILLS} killed workers, beside torch's time to start, give one batch and stop",
        ["Workload", "torch, ms", "A kill, ms", "Ratio", "Target"],
    )
    for name in options.workloads or WORKLOADS:
        dataset = make(WORKLOADS[name], options.scale)
        if isinstance(dataset, torch.utils.data.IterableDataset) or not dataset.workers:
            continue  # a stream's replay costs as much as its position is far
        dataset.batches = max(dataset.batches, 6 * (KILLS + 1))  # a worker must be replaced before it is killed again
        runs = [
            (torch_restart(dataset), (epoch(dataset, KILLS) - epoch(dataset, 0)) / KILLS) for _ in range(options.rounds)
        ]
        theirs, ours = (statistics.median(side) for side in zip(*runs))
        report.data[name] = {"torch_restart_seconds": theirs, "kill_seconds": ours}
        target = report.at_most(f"a kill in {name}", ours / theirs, TARGET)
        table.append([f"`{name}`", theirs * 1e3, ours * 1e3, ours / theirs, target])
    return report
