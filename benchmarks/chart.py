"""Draws the speed section's results. The background is opaque, so that the chart reads on light and dark pages."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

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
    "padded": "Own collate_fn, ragged shapes",
    "ready": "Ready-made numpy batches",
    "inline": "32 table rows, no workers",
    "stream": "An IterableDataset, 4 MB",
}


def panel(axes: Axes, name: str, results: dict[str, Any]) -> None:
    for row, loader in enumerate(ORDER):
        if loader not in results:
            continue
        ratio, ours = results[loader]["times_torch"], loader == "robustloader"
        colour = OURS if ours else PEER
        bars = axes.barh(row, ratio, 0.72, facecolor="white" if loader == "limit" else colour, edgecolor=colour)
        label = f"{ratio:.{2 if ratio < 2 else 1}f}\N{MULTIPLICATION SIGN}"
        label += " in threads" * results[loader]["form"].endswith("threads")
        if loader == "torch":
            label = f"{statistics.median(results[loader]['batches_per_second']):,.0f} batches/s"
        axes.bar_label(bars, [label], padding=3, color=INK if ours else FAINT, weight="bold" if ours else "normal")
    widest = max(each["times_torch"] for each in results.values())
    axes.set_xlim(0, max(1.45 * widest, 2.4))
    axes.set_title(TITLES[name], loc="left", fontsize=10.5, weight="bold", color=INK)
    axes.set_xticks([])
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[:].set_visible(False)


def draw(section: dict[str, Any], path: Path) -> None:
    figures, hardware = section["figures"], section["hardware"]
    rows = -(-len(figures) // COLUMNS)
    figure = Figure(figsize=(9.5, 0.9 + 1.65 * rows), facecolor="white", layout="constrained")
    grid = figure.subplots(rows, COLUMNS, sharey=True, squeeze=False).ravel()
    for axes, (name, results) in zip(grid, figures.items()):
        panel(axes, name, results)
    for axes in grid[len(figures) :]:
        axes.set_visible(False)
    grid[0].set_yticks(range(len(ORDER)), [*ORDER[:-1], "the limit"])
    grid[0].set_ylim(len(ORDER) - 0.4, -0.6)
    figure.suptitle("Speed over torch's DataLoader, whole epochs", fontsize=13, weight="bold", color=INK)
    figure.supxlabel(
        f"2 workers on {hardware['cores']} cores, torch {section['versions']['torch']}. "
        "Each peer in its fastest form. The limit does the same work and delivers nothing.",
        fontsize=9,
        color=FAINT,
    )
    with matplotlib.rc_context({"svg.hashsalt": "speed"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
