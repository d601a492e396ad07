"""Measures the workers' peak under a budget, and what supervision itself uses.

The peak is read from outside, by a thread that polls /proc, and leaves out what the workers inherited.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import random
import resource
import threading
import time
from typing import Any, Iterator

import numpy as np
import psutil
import torch
from report import Options, Report

import robustloader

MIB = 1 << 20
BUDGET = 400 * MIB


class Leaky(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.leaked: list[Any] = []

    def __len__(self) -> int:
        return 960

    def __getitem__(self, index: int) -> int:
        self.leaked.append(np.ones(8 * MIB, np.uint8))
        return index


class Spotty(torch.utils.data.IterableDataset):
    """One draw in 200 fails, so events grow with batches."""

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            yield torch.full((8,), 1 / random.randrange(200))


def cap(_: int) -> None:
    limit = psutil.Process().memory_info().vms + 2048 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def anonymous(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared
    return 0


def peak_under_budget(batch_size: int) -> tuple[float, int]:
    loader = robustloader.DataLoader(Leaky(), batch_size, num_workers=2, memory_budget=BUDGET, worker_init_fn=cap)
    batches = iter(loader)
    inherited = anonymous(loader.health.supervisor_pid)
    peak, done = 0, threading.Event()

    def poll() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, sum(max(0, anonymous(pid) - inherited) for pid in loader.health.worker_pids))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        if torch.cat(list(batches)).tolist() != list(range(960)):
            raise SystemExit("the epoch was not whole")
    finally:
        done.set()
        thread.join()
    return peak / BUDGET, loader.health.restarts


def idle_share(budget: object, seconds: float) -> float:
    with robustloader.DataLoader(range(100), num_workers=2, persistent_workers=True, memory_budget=budget) as loader:
        list(loader)
        time.sleep(1)
        with open(f"/proc/{loader.health.supervisor_pid}/schedstat") as file:
            before = int(file.read().split()[0])
            time.sleep(seconds)
            file.seek(0)
            return (int(file.read().split()[0]) - before) / 1e9 / seconds


def growth_over_ten_times(tenth: int) -> tuple[float, float]:
    with robustloader.DataLoader(Spotty(), 32, num_workers=2) as loader:
        batches, sizes = iter(loader), []
        for number in (tenth, 9 * tenth):
            for _ in itertools.islice(batches, number):
                pass
            sizes.append([anonymous(pid) for pid in (psutil.Process().pid, loader.health.supervisor_pid)])
    return sizes[1][0] / sizes[0][0], sizes[1][1] / sizes[0][1]


def measure(options: Options) -> Report:
    logging.getLogger("robustloader").setLevel(logging.ERROR)
    rows = []
    for batch_size in (1, 4, 8, 16):
        ratio, restarts = peak_under_budget(batch_size)
        rows.append((f"Leaking workers' peak / budget, batches of {batch_size} ({restarts} recycled)", ratio, 1.1))
    for budget in ("auto", "8G"):
        share = idle_share(budget, 10 * options.scale)
        rows.append((f'An idle supervisor, % of a core, `memory_budget="{budget}"`', 100 * share, 1))
    tenth = round(10_000 * options.scale)
    for name, ratio in zip(("trainer", "supervisor"), growth_over_ten_times(tenth)):
        rows.append((f"The {name}'s memory at {10 * tenth:,} batches / at {tenth:,}", ratio, 1.05))
    report = Report({name: value for name, value, _ in rows})
    table = report.table("Memory and supervision", ["Measure", "Result", "Target"])
    table.extend([name, value, report.at_most(name, value, limit)] for name, value, limit in rows)
    return report
