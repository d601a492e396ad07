"""Draws the speed section's results. The background is opaque, so that the chart reads on light and dark pages."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLUMNS = 3
INK, FAINT, OURS, PEER = "#1f2328", "#59636e", "#0969da", "#a8b1bb"
ORDER = ("robustloader", "torch", "torchdata", "grain", "spdl", "limit")
TITLES = {
    "images": "Decoded images, 38 MB",
    "replay": "RL transitions, 33 MB",
    "nested": "30 small arrays in dicts",
    "tiny": "32 table rows",
    "jpeg": "JPEGs to decode",
    "padded": "Own collate_fn, padding",
    "ready": "Ready-made numpy batches",
    "inline": "32 table rows, no workers",
    "stream": "An IterableDataset, 4 MB",
    "remote": "Network storage, 10 ms a sample",
    "stragglers": "A few slow samples, 4 workers",
}
FEEDING_NAMES = {
    "autotune": "with autotune",
    "look-ahead": "with look-ahead",
    "torch": "torch",
    "tuned by hand": "torch, tuned",
    "limit": "the limit",
}


class Bar(NamedTuple):
    name: str
    ratio: float
    note: str


def draw_bars(axes: Axes, title: str, bars: list[Bar]) -> None:
    for row, (name, ratio, note) in enumerate(bars):
        ours = name.startswith(("robustloader", "with"))
        colour = OURS if ours else PEER
        drawn = axes.barh(row, ratio, 0.72, facecolor="white" if name == "the limit" else colour, edgecolor=colour)
        label = note if name == "torch" else f"{ratio:.{2 if ratio < 2 else 1}f}\N{MULTIPLICATION SIGN}{note}"
        axes.bar_label(drawn, [label], padding=3, color=INK if ours else FAINT, weight="bold" if ours else "normal")
    axes.set_yticks(range(len(bars)), [bar.name for bar in bars])
    axes.set_ylim(len(ORDER) - 0.4, -0.6)
    axes.set_xlim(0, max(1.6 * max(bar.ratio for bar in bars), 2.6))
    axes.set_title(title, loc="left", fontsize=10.5, weight="bold", color=INK)
    axes.set_xticks([])
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[:].set_visible(False)


def rate_of(result: dict[str, Any]) -> float:
    return statistics.median(result["batches_per_second"])


def speed_bars(results: dict[str, Any]) -> list[Bar]:
    def note(loader: str) -> str:
        threads = " in threads" * results[loader]["form"].endswith("threads")
        return f"{rate_of(results[loader]):,.0f} batches/s" if loader == "torch" else threads

    names = {loader: "the limit" if loader == "limit" else loader for loader in ORDER if loader in results}
    return [Bar(name, results[loader]["times_torch"], note(loader)) for loader, name in names.items()]


def feeding_bars(results: dict[str, Any]) -> list[Bar]:
    torch = rate_of(results["torch"])
    return [
        Bar(name, rate_of(results[key]) / torch, f"{torch:,.0f} batches/s" if key == "torch" else "")
        for key, name in FEEDING_NAMES.items()
        if key in results
    ]


def draw(saved: dict[str, Any], path: Path) -> None:
    section, feeding = saved["speed"], saved.get("feeding", {}).get("figures", {})
    hardware = section["hardware"]
    panels = {name: speed_bars(results) for name, results in section["figures"].items()}
    panels.update({name: feeding_bars(results) for name, results in feeding.items() if "torch" in results})
    rows = -(-len(panels) // COLUMNS)
    figure = Figure(figsize=(10.5, 0.9 + 1.65 * rows), facecolor="white", layout="constrained")
    grid = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    for axes, (name, bars) in zip(grid, panels.items()):
        draw_bars(axes, TITLES[name], bars)
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    figure.suptitle("Speed over torch's DataLoader, whole epochs", fontsize=13, weight="bold", color=INK)
    figure.supxlabel(
        f"2 workers on {hardware['cores']} cores, torch {section['versions']['torch']}. "
        "Each peer in its fastest form.\nThe limit does the same work and delivers nothing; in the last row it is "
        "the training step alone.",
        fontsize=9,
        color=FAINT,
    )
    with matplotlib.rc_context({"svg.hashsalt": "speed"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
