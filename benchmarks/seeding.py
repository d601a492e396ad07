"""What `seeding="sample"` adds to the CPU time of a sample."""

from __future__ import annotations

import random
import statistics
from typing import Any

import numpy as np
import torch
from processes import adopt_orphans, cpu_seconds, isolated
from report import Options, Report

from robustloader import DataLoader

SAMPLES, BATCH_SIZE, PAIRS_PER_ROUND = 64_000, 32, 2


class Rows(torch.utils.data.Dataset):
    def __init__(self, length: int, draws: bool, held: Any) -> None:
        self.length, self.draws, self.held = length, draws, held

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> float:
        value = random.random() + np.random.random() + float(torch.rand(())) if self.draws else 0.0
        return value if self.held is None else value + self.held.random()


CASES = {
    "Draws nothing": lambda length: Rows(length, False, None),
    "Draws from the three global generators": lambda length: Rows(length, True, None),
    "And from a numpy `Generator` of its own": lambda length: Rows(length, True, np.random.default_rng(0)),
}


def microseconds(case: str, workers: int, options: Options) -> tuple[float, float]:
    """A sample's CPU time in all processes under torch's seeding, and what seeding each sample adds."""
    adopt_orphans()
    dataset = CASES[case](int(SAMPLES * options.scale))

    def timed(seeding: str) -> float:
        began = cpu_seconds()
        for _ in DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers, seeding=seeding, checks=None):
            pass
        return 1e6 * (cpu_seconds() - began) / len(dataset)

    pairs = [(timed("worker"), timed("sample")) for _ in range(PAIRS_PER_ROUND * options.rounds)]
    return statistics.median(base for base, _ in pairs), statistics.median(ours - base for base, ours in pairs)


def measure(options: Options) -> Report:
    figures = {(case, workers): isolated(microseconds, case, workers, options) for case in CASES for workers in (2, 0)}
    report = Report({f"{case}, {workers} workers": pair for (case, workers), pair in figures.items()})
    table = report.table("CPU µs a sample", ["The dataset", "Workers", '`"worker"`', '`"sample"` adds', "Target"])
    for (case, workers), (base, added) in figures.items():
        table.append([case, workers, base, added, report.at_most(f"{case}, {workers} workers", added, 25)])
    return report
