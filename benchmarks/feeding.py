"""Looking ahead and `autotune=True`, beside settings that were tuned by hand.

The first round tries every fixed setting, and the later ones repeat the best.
"""

from __future__ import annotations

import functools
import gc
import itertools
import statistics
import threading
import time
import zlib
from typing import Any, Callable, NamedTuple

import psutil
import torch
from epoch import consume
from loaders.common import arguments
from processes import adopt_orphans, descendants, isolated
from report import Options, Report, progress, with_range
from workloads import Heavy, Images, Jpeg, Remote, Slowing, Stragglers, Tiny, make

import robustloader

MIB = 1 << 20
BUDGET = 1500 * MIB
SHARE_FOR_SLOW_SETTINGS = 0.05  # of the epoch: torch needs two minutes for `Remote` with 2 workers


class Setting(NamedTuple):
    loader: str
    options: dict[str, Any]
    share: float = 1.0

    def __str__(self) -> str:
        return ", ".join(f"`{name}={value}`" for name, value in self.options.items() if name != "seeding")


def grid(loader: str, workers: tuple[int, ...], depths: tuple[int, ...], **more: Any) -> list[Setting]:
    pairs = itertools.product(workers, depths)
    return [Setting(loader, {"num_workers": count, "prefetch_factor": depth, **more}) for count, depth in pairs]


TORCH, TUNED = Setting("torch", {}), Setting("ours", {"autotune": True})
AHEAD = Setting("ours", {"prefetch_factor": "auto"})
LIMIT = Setting("limit", {})


def rate(kind: Callable[[], Any], setting: Setting, scale: float) -> float:
    adopt_orphans()
    dataset = make(kind, scale * setting.share)
    loader = robustloader.DataLoader if setting.loader == "ours" else torch.utils.data.DataLoader
    list(loader(range(2), num_workers=1))  # for the imports that a loader puts off
    gc.collect()

    def build() -> Any:
        return [()] * dataset.batches if setting is LIMIT else loader(**{**arguments(dataset), **setting.options})

    timing = consume(build, dataset.batches, (lambda: time.sleep(dataset.step)) if dataset.step else None)
    return timing.batches / timing.seconds


def race(kind: Callable[[], Any], entrants: dict[str, list[Setting]], options: Options) -> dict[str, Any]:
    def timed(setting: Setting) -> float:
        result = isolated(rate, kind, setting, options.scale)
        progress(f"{kind.__name__:11}{setting.loader:6}{setting!s:50}{result:9.1f} batches/s")
        return result

    heats = {name: [timed(setting) for setting in settings] for name, settings in entrants.items()}
    best = {name: entrants[name][heat.index(max(heat))] for name, heat in heats.items()}
    # A winner's first figure owes something to luck, so it is timed again.
    runs = {name: heat if len(heat) == 1 else [timed(best[name])] for name, heat in heats.items()}
    for _ in range(options.rounds - 1):
        for name, setting in best.items():
            runs[name].append(timed(setting))
    return {name: {"setting": str(best[name]), "batches_per_second": runs[name]} for name in entrants}


def has_torchs_batches(scale: float) -> bool:
    class Augmented(Stragglers):
        def __getitem__(self, index: int) -> torch.Tensor:
            return super().__getitem__(index) + torch.rand(())

    def checksums(loader: Any) -> list[int]:
        torch.manual_seed(0)
        return [zlib.crc32(batch.numpy()) for batch in loader(**arguments(make(Augmented, scale / 2)))]

    return checksums(functools.partial(robustloader.DataLoader, **AHEAD.options)) == checksums(
        torch.utils.data.DataLoader
    )


def peak_under_budget(scale: float) -> tuple[float, int]:
    """The workers' greatest private memory together, as a share of the budget, and the most that there were."""
    adopt_orphans()
    dataset, done, peaks = make(Heavy, scale), threading.Event(), [(0, 0)]
    loader = robustloader.DataLoader(**arguments(dataset), autotune=True, memory_budget=BUDGET)
    batches = iter(loader)

    def watch() -> None:
        while not done.wait(0.1):
            try:
                workers = [each for each in descendants() if each.name() == "robust-worker"]
                peaks.append((sum(each.memory_full_info().uss for each in workers), len(workers)))
            except psutil.Error:
                continue

    threading.Thread(target=watch, daemon=True).start()
    for _ in batches:
        time.sleep(dataset.step)
    done.set()
    return max(peaks)[0] / BUDGET, max(workers for _, workers in peaks)


def measure(options: Options) -> Report:
    slow_torch = TORCH._replace(share=SHARE_FOR_SLOW_SETTINGS)
    many = grid("torch", (16, 32, 48, 64), (2, 8))
    entrants: dict[Any, dict[str, list[Setting]]] = {
        Remote: {"torch": [slow_torch], "tuned by hand": many, "autotune": [TUNED], "limit": [LIMIT]},
        Slowing: {"tuned by hand": many[2:], "autotune": [TUNED]},
        Stragglers: {
            "torch": [TORCH],
            "tuned by hand": grid("torch", (4, 8), (8, 32)),
            "look-ahead": [AHEAD],
            "autotune": [TUNED],
            "limit": [LIMIT],
        },
    }
    fixed = grid("ours", (1, 2, 3, 4), (2,), seeding="sample")
    entrants.update({kind: {"tuned by hand": fixed, "autotune": [TUNED]} for kind in (Jpeg, Images, Tiny)})
    report = Report({kind.__name__.lower(): race(kind, each, options) for kind, each in entrants.items()})
    table = report.table(
        "Batches a second", ["Workload", "robustloader with", "Rate", "Beside", "Rate", "Ratio (range)", "Target"]
    )
    for name, ours, other, target in (
        ("remote", "autotune", "torch", 12),
        ("remote", "autotune", "tuned by hand", 1),
        ("slowing", "autotune", "tuned by hand", 1),
        ("stragglers", "look-ahead", "torch", 1.6),
        ("stragglers", "autotune", "limit", 0.85),
        *((name, "autotune", "tuned by hand", 0.95) for name in ("jpeg", "images", "tiny")),
    ):
        mine, theirs = (report.data[name][each]["batches_per_second"] for each in (ours, other))
        ratios = [one / another for one, another in zip(mine, theirs)]
        owner = "robustloader" if name in ("jpeg", "images", "tiny") else "torch"
        beside = {"limit": "The step alone", "torch": "torch"}.get(
            other, f"{owner}, {report.data[name][other]['setting']}"
        )
        verdict = report.at_least(f"{name} with {ours} over {other}", statistics.median(ratios), target)
        rates = statistics.median(mine), statistics.median(theirs)
        table.append([f"`{name}`", ours, rates[0], beside, rates[1], with_range(ratios), verdict])

    is_same, (peak, workers) = isolated(has_torchs_batches, options.scale), isolated(peak_under_budget, options.scale)
    report.data["heavy"] = {"peak_over_budget": peak, "workers": workers}
    table = report.table("Other promises", ["Measure", "Result", "Target"])
    table.append(
        [
            "`stragglers` with random augmentation has torch's batches",
            is_same,
            report.check("stragglers' batches", is_same, "True"),
        ]
    )
    label = f"`heavy` with autotune: the peak of {workers} workers / a budget of {BUDGET // MIB} MiB"
    table.append([label, peak, report.at_most("heavy's peak over its budget", peak, 1)])
    return report
