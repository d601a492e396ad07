"""Real pipelines with and without `cached`, what the cache costs, and the wait between epochs. It needs torchvision."""

from __future__ import annotations

import multiprocessing
import statistics
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any, Iterable

import loaders
import numpy as np
import torch
from loaders.common import arguments, one_thread
from monai import data as monai_data
from monai import transforms as monai_transforms
from pipelines import PICTURES, PIPELINES, make_files
from processes import isolated
from report import Options, Report, medians, progress, with_range
from timm.data.loader import MultiEpochsDataLoader
from workloads import touch

from robustloader import DataLoader, cached

THREADS = ("torchdata threads", "grain threads", "spdl threads")
WARM_TARGETS = {"crop v1": 2.2, "crop v2": 2.2, "resized": 7, "video": 10}
SHORT_EPOCH, STEPS, STEP = 8, 16, 0.06


def rate_of(loader: Iterable, epochs: int = 1, step: float = 0.0) -> float:
    began, batches = time.perf_counter(), 0
    for _ in range(epochs):
        for batch in loader:
            touch(batch)
            batches += 1
            time.sleep(step)
    return batches / (time.perf_counter() - began)


def uncached(form: str, name: str, root: Path, batches: int | None = None) -> float:
    dataset, build = PIPELINES[name](root), loaders.load(form)
    whole, dataset.batches = dataset.batches, 2
    rate_of(build(dataset))  # loaders leave some imports until they are used
    dataset.batches = batches or whole
    return rate_of(build(dataset), 4 if batches else 1)


def with_the_cache(name: str, root: Path) -> tuple[float, float]:
    uncached("robustloader", name, root, 1)
    loader = DataLoader(**arguments(PIPELINES[name](root, cached)))
    return rate_of(loader), rate_of(loader, 2)


def with_monai(name: str, root: Path) -> float:
    """Its cache is filled before the clock starts. It holds all that comes before the first random transform."""
    one_thread()
    dataset = PIPELINES[name](root)

    class Augment(monai_transforms.Randomizable, monai_transforms.Transform):
        def __call__(self, sample: Any) -> Any:
            return dataset.augment(sample)

    class Read(monai_transforms.Transform):
        def __call__(self, source: dict) -> Any:
            return dataset.read(*source["source"])

    steps = monai_transforms.Compose([Read(), Augment()])
    kept = monai_data.CacheDataset([{"source": each} for each in dataset.sources], steps, num_workers=2, progress=False)
    return rate_of(monai_data.DataLoader(kept, batch_size=dataset.batch_size, shuffle=True, num_workers=2), 2)


def are_the_same(name: str, root: Path) -> bool:
    def digests(kind: Any, *keep: Any) -> list[int]:
        dataset = PIPELINES[name](root, *keep)
        dataset.batches = 4
        torch.manual_seed(0)
        loader = kind(**arguments(dataset))
        return [zlib.crc32(batch.contiguous().numpy()) for _ in range(3) for batch, _ in loader]

    return digests(DataLoader, cached) == digests(torch.utils.data.DataLoader)


def one_round(name: str, root: Path) -> dict[str, float]:
    rates = {form: isolated(uncached, form, name, root) for form in ("torch", "robustloader", *THREADS)}
    rates["filling"], rates["warm"] = isolated(with_the_cache, name, root)
    rates.update(
        {f"{form}, short": isolated(uncached, form, name, root, SHORT_EPOCH) for form in ("torch", "robustloader")}
    )
    return {**rates, "MONAI": isolated(with_monai, name, root)}


def measure_pipelines(report: Report, options: Options, root: Path) -> None:
    plain = report.table(
        "With no cache, batches a second",
        ["Pipeline", "torch", "Best with threads", "robustloader", "Over torch's", "In epochs of 8 batches", "Target"],
    )
    warm = report.table(
        "With the cache, batches a second",
        ["Pipeline", "Filling / no cache", "Target", "Warm", "Over torch's", "Target", "Over MONAI's", "Target"],
    )
    for name in PIPELINES:
        progress(name)
        rounds = [one_round(name, root) for _ in range(options.rounds)]
        rates = report.data[name] = medians(rounds)
        report.check(name, isolated(are_the_same, name, root), "the batches are torch's with no cache")

        def ratio(ours: str, theirs: str, target: float | None, name: str = name, rounds: Any = rounds) -> list[Any]:
            ratios = [each[ours] / each[theirs] for each in rounds]
            subject = f"{name}: {ours} over {theirs}"
            return [with_range(ratios), target and report.at_least(subject, statistics.median(ratios), target)]

        whole, short = ratio("robustloader", "torch", 1.05), ratio("robustloader, short", "torch, short", 1.05)
        best, verdict = max(map(rates.get, THREADS)), min(whole[1], short[1])  # a miss sorts first
        plain.append([f"`{name}`", rates["torch"], best, rates["robustloader"], whole[0], short[0], verdict])
        gains = *ratio("warm", "torch", WARM_TARGETS.get(name)), *ratio("warm", "MONAI", 2 if name == "resized" else 1)
        warm.append([f"`{name}`", *ratio("filling", "robustloader", 0.9), rates["warm"], *gains])


def cost_of_a_hit(entries: int) -> float:
    """Microseconds above a copy of the result."""
    value = np.ones(64, np.float32)
    read = cached(lambda _: value)
    for key in range(entries):
        read(key)
    keys, began = np.random.default_rng(0).integers(entries, size=20_000).tolist(), time.perf_counter()
    for key in keys:
        read(key)
    middle = time.perf_counter()
    for _ in keys:
        value.copy()
    return 1e6 * (2 * middle - began - time.perf_counter()) / len(keys)


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir())


def copies_and_hits(root: Path) -> tuple[float, float]:
    """What 2 ranks of 8 workers keep in one folder, over one copy; and the share of hits with room for half."""

    def train(keep: Any, epochs: int, rank: int = 0, ranks: int = 1, workers: int = 2) -> None:
        dataset = PIPELINES["resized"](root, keep)
        sampler = torch.utils.data.DistributedSampler(dataset, ranks, rank)
        loader = DataLoader(dataset, dataset.batch_size, sampler=sampler, num_workers=workers)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            rate_of(loader)

    fork, alone, shared = multiprocessing.get_context("fork"), root / "alone", root / "shared"
    train(cached(folder=alone), 1)
    ranks = [fork.Process(target=train, args=(cached(folder=shared), 2, rank, 2, 8)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        raise SystemExit("a rank failed")
    read = cached(PIPELINES["resized"].read, limit=bytes_in(alone) // 2)
    train(lambda _: read, 1)
    train(lambda _: read, 2)
    return bytes_in(shared) / bytes_in(alone), read.cache_info().hits / (2 * PICTURES)


def share_of_the_limit(form: str, root: Path) -> float:
    dataset = PIPELINES["crop v1"](root)
    dataset.batches = STEPS
    loader = {
        "torch, persistent workers": lambda: torch.utils.data.DataLoader(**arguments(dataset), persistent_workers=True),
        "timm's `MultiEpochsDataLoader`": lambda: MultiEpochsDataLoader(**arguments(dataset)),
        "`overlap_epochs=True`": lambda: DataLoader(**arguments(dataset), overlap_epochs=True),
    }[form]()
    rate_of(loader, 1, STEP)
    return rate_of(loader, 4, STEP) * STEP


def gap_between_epochs(form: str, root: Path) -> float:
    """Milliseconds from an epoch's last batch to the next one's first, in a trainer that holds 3 GB."""
    held, dataset = [bytearray(b"x") * 100_000 for _ in range(30_000)], PIPELINES["resized"](root)
    dataset.batch_size, dataset.batches = 2, STEPS
    loader = loaders.load(form)(dataset)
    times = [time.perf_counter() for _ in range(6) for _ in loader if held]
    return 1e3 * statistics.median(times[at] - times[at - 1] for at in range(STEPS, len(times), STEPS))


def measure_costs(report: Report, root: Path) -> None:
    table = report.table("The cache's cost, and the wait between epochs", ["Measure", "Result", "Target"])

    def row(subject: str, value: float, judge: Any = None, target: float = 0) -> float:
        report.data[subject] = value
        table.append([subject, value, judge and judge(subject, value, target)])
        return value

    for entries in (1000, 1_000_000):
        row(f"A hit above its copy, µs, with {entries:,} entries", isolated(cost_of_a_hit, entries), report.at_most, 30)
    copies, hits = isolated(copies_and_hits, root)
    row("Copies that 2 ranks of 8 workers keep in one folder", copies, report.at_most, 1.1)
    row("Share of reads that hit, with room for half", hits, report.at_least, 0.45)
    for form in ("torch, persistent workers", "timm's `MultiEpochsDataLoader`", "`overlap_epochs=True`"):
        subject, judge = f"Share of the trainer's limit: {form}", report.at_least if "overlap" in form else None
        row(subject, isolated(share_of_the_limit, form, root), judge, 0.95)
    torchs = row("ms between epochs with 3 GB held: torch", isolated(gap_between_epochs, "torch", root))
    ours = isolated(gap_between_epochs, "robustloader", root)
    row("The same for robustloader, with its defaults, over torch's", ours / torchs, report.at_most, 0.5)


def measure(options: Options) -> Report:
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        isolated(make_files, root := Path(folder))
        measure_pipelines(report, options, root)
        measure_costs(report, root)
    return report
