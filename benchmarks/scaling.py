"""Checks that cost grows no faster than the work. Cost is the CPU time of the whole process tree.

Caches and the sampler make some larger runs dearer for any loader, so growing as fast as torch passes too.
"""

from __future__ import annotations

import logging
import statistics
from typing import Any, Callable, NamedTuple

from epoch import consume, time_epoch
from loaders.common import arguments
from processes import adopt_orphans, isolated
from report import Options, Report, medians, progress
from workloads import Replay, Tiny, Workload, make

import robustloader

NOISE = 1.15
REPEATS = 3  # of a short run in each round, since two such runs differ by more than the noise allowed


class Keys(Workload):
    """Samples that cost nothing, so that only the loader's own cost is left."""

    batch_size, batches = 32, 1000

    def __getitem__(self, index: int) -> tuple:
        return (index,)


class Spoilt(Keys):
    """Bad samples, evenly spread."""

    batches, bad = 3125, 0

    def is_bad(self, index: int) -> bool:
        return bool(self.bad) and index % (len(self) // self.bad) == 0

    def __getitem__(self, index: int) -> tuple:
        if self.is_bad(index):
            raise ValueError("a bad sample")
        return (index,)


class Step(NamedTuple):
    name: str
    kind: Callable[[], Workload]
    both: dict[str, Any]
    less: dict[str, int]
    more: dict[str, int]
    work: int = 10
    long: bool = False  # enough for one round to be steady


STEPS = (
    Step("500 to 5,000 batches", Keys, {}, {"batches": 500}, {"batches": 5000}),
    Step("Batches of 320 to 3,200 table rows", Tiny, {"batches": 100}, {"batch_size": 320}, {"batch_size": 3200}),
    Step("Batches of 4 to 40 MB", Replay, {"batches": 40}, {"batch_size": 32}, {"batch_size": 320}),
    Step(
        "1 to 10 million shuffled keys",
        Keys,
        {"batch_size": 10_000, "shuffle": True},
        {"batches": 100},
        {"batches": 1000},
        long=True,
    ),
    Step(
        "2 to 16 workers, 150 batches each",
        Tiny,
        {},
        {"workers": 2, "batches": 300},
        {"workers": 16, "batches": 2400},
        work=8,
    ),
)
QUARANTINES = (0, 1000, 10_000)


def costs(step: Step, options: Options) -> dict[str, list[dict[str, float]]]:
    """For each loader, the median timing of the lesser run and of the greater."""
    runs: dict[str, tuple[list, list]] = {"torch": ([], []), "robustloader": ([], [])}
    for _ in range(1 if step.long else REPEATS * options.rounds):
        for loader, sides in runs.items():
            for side, size in zip(sides, (step.less, step.more)):
                side.append(isolated(time_epoch, loader, step.kind, options.scale, {**step.both, **size})._asdict())
    return {loader: [medians(side) for side in sides] for loader, sides in runs.items()}


def cpu_a_batch(loader: robustloader.DataLoader) -> float:
    return consume(lambda: loader, len(loader)).cpu_seconds / len(loader)


def quarantine_costs(scale: float, rounds: int) -> dict[str, list[float]]:
    """For each size of quarantine: the epoch that finds the bad samples, one that meets them again, and one without."""
    adopt_orphans()
    logging.getLogger("robustloader").setLevel(logging.ERROR)
    loaders = [
        robustloader.DataLoader(**arguments(dataset), sampler=list(range(len(dataset))), retries=0, max_bad=None)
        for dataset in (make(Spoilt, scale, bad=round(bad * scale)) for bad in QUARANTINES)
    ]
    results = {name: list(map(cpu_a_batch, loaders)) for name in ("finding", "meeting")}
    for loader in loaders:
        if len(loader.health.quarantine) != sum(map(loader.dataset.is_bad, loader.sampler)):
            raise SystemExit(f"not every bad sample is in quarantine: {loader.health}")
        loader.sampler[:] = [key + loader.dataset.is_bad(key) for key in loader.sampler]
        loader.dataset.bad = 0  # its own test of each key would count as the quarantine's cost
    avoiding = [list(map(cpu_a_batch, loaders)) for _ in range(rounds)]
    return {**results, "avoiding": list(map(statistics.median, zip(*avoiding)))}


def measure_steps(report: Report, options: Options) -> None:
    table = report.table(
        "CPU time of an epoch as the work grows",
        ["From, to", "Work", "torch", "robustloader", "Target", "torch, ms a batch", "robustloader, ms a batch"],
    )
    for step in STEPS:
        progress(step.name)
        results = report.data[step.name] = costs(step, options)
        theirs, ours = (more["cpu_seconds"] / less["cpu_seconds"] for less, more in results.values())
        each = [[f"{1e3 * run['cpu_seconds'] / run['batches']:.3g}" for run in runs] for runs in results.values()]
        target = report.at_most(f"the growth from {step.name}", ours, NOISE * max(step.work, theirs))
        table.append([step.name, step.work, theirs, ours, target, *map(" to ".join, each)])


def measure_quarantine(report: Report, options: Options) -> None:
    progress("Quarantine")
    results = isolated(quarantine_costs, options.scale, REPEATS * options.rounds)
    report.data["quarantine"] = {"bad_samples": QUARANTINES, "cpu_seconds_per_batch": results}
    table = report.table(
        "CPU ms a batch with bad samples among 100,000",
        ["The epoch that", *(f"{bad:,} bad" for bad in QUARANTINES), "Growth", "Target"],
    )
    for label, name, base, work in (
        ("Finds them (growth from 1,000)", "finding", 1, 10),
        ("Meets them again (growth from 1,000)", "meeting", 1, 10),
        ("Only has them in quarantine (growth from none)", "avoiding", 0, 1),
    ):
        growth = results[name][-1] / results[name][base]
        target = report.at_most(f"the growth in {name} bad samples", growth, NOISE * work)
        table.append([label, *(1e3 * each for each in results[name]), growth, target])


def measure(options: Options) -> Report:
    report = Report()
    measure_steps(report, options)
    measure_quarantine(report, options)
    return report
