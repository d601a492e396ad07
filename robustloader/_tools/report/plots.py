"""The page's plots over time, as SVG."""

from __future__ import annotations

import datetime
import math
from collections import defaultdict
from typing import Any

from matplotlib import dates, ticker
from matplotlib.figure import Figure

from ..pages import as_label, plot_style, svg_of
from .tally import TITLES, Tally, Vitals

_COLOURS = "#b2182b #b2182b #b2182b #d95f02 #1b9e77 #7570b3 #3b3580 #66a61e #a6761d #1f78b4 #e7298a #666666 #17becf"
_MARKS = dict(zip(TITLES, zip(_COLOURS.split(), "XP*osvDh^d<>p")))
_MOST_IN_A_LEGEND = 8
_TIMES = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S"]  # by the unit that the ticks are in
_ROUND_TIMES = ["%Y", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M:%S"]


def plots_of(tally: Tally, first: float, last: float) -> dict[str, str | None]:
    curves: dict[str, list[tuple[float, Vitals]]] = defaultdict(list)
    for name, moment, vitals in tally.curves:
        curves[as_label(name)].append((moment, vitals))
    margin = max(0.5, (last - first) / 50)
    span = (max(0, first - margin), last + margin)
    with plot_style():
        return {"timeline": _timeline(tally, span), "memory": _memory(curves, span), "waiting": _waiting(curves, span)}


def _when(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds)


def _axes(span: tuple[float, float], height: float) -> Any:
    axes: Any = Figure(figsize=(10, height)).add_axes((0.08, 0.55 / height, 0.7, 1 - 0.7 / height))
    axes.set_xlim(*map(_when, span))
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, formats=_TIMES, zero_formats=_ROUND_TIMES))
    axes.grid(axis="y", color="#e5e5e5")
    axes.set_axisbelow(True)
    return axes


def _timeline(tally: Tally, span: tuple[float, float]) -> str | None:
    by_kind: dict[str, list[tuple[float, int, int]]] = defaultdict(list)
    for (rank, kind), moment, number in tally.timeline:
        by_kind[kind].append((moment, rank, number))
    if not by_kind:
        return None
    ranks = [rank for marks in by_kind.values() for _, rank, _ in marks]
    ranks += [process.rank for run in tally.processes.runs() for process in run if process.rank < max(ranks) + 64]
    axes = _axes(span, min(max(2.2, 0.8 + 0.35 * (max(ranks) - min(ranks)), 0.8 + 0.2 * len(by_kind)), 7))
    for turn, (kind, marks) in enumerate(by_kind.items()):
        colour, marker = _MARKS.get(kind, ("#999999", "."))
        aside = 0.6 * ((turn + 0.5) / len(by_kind) - 0.5)  # so that one kind doesn't hide another
        axes.scatter(
            [_when(moment) for moment, _, _ in marks],
            [rank + aside for _, rank, _ in marks],
            s=[28 * (1 + math.log10(number)) for _, _, number in marks],
            color=colour,
            marker=marker,
            alpha=0.8,
            linewidths=0,
            label=f"{TITLES.get(kind, kind)} ({sum(number for _, _, number in marks)})",
        )
    axes.set(ylabel="rank", ylim=(max(ranks) + 0.5, min(ranks) - 0.5))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    return svg_of(axes, "timeline")


def _plot(axes: Any, points: list[tuple[float, float]], **style: Any) -> None:
    marker = "." if len(points) < 40 else ""
    axes.plot([_when(moment) for moment, _ in points], [value for _, value in points], marker=marker, **style)


def _memory(curves: dict[str, list[tuple[float, Vitals]]], span: tuple[float, float]) -> str | None:
    curves = {name: [point for point in points if point[1].memory] for name, points in curves.items()}
    curves = {name: points for name, points in curves.items() if points}
    if not curves:
        return None
    axes = _axes(span, 2.8)
    peak = max(vitals.memory for points in curves.values() for _, vitals in points)
    top = max(peak, *(vitals.ceiling for points in curves.values() for _, vitals in points))
    unit, name_of_unit = (1 << 30, "GiB") if top >= 4 << 30 else (1 << 20, "MiB")
    for name, points in curves.items():
        label = name if len(curves) <= _MOST_IN_A_LEGEND else None
        _plot(axes, [(moment, vitals.memory / unit) for moment, vitals in points], label=label)
    for turn, points in enumerate(curves.values()):
        limits = [(moment, vitals.ceiling / unit) for moment, vitals in points if vitals.ceiling]
        _plot(axes, limits, color="#b2182b", linestyle="--", linewidth=1, label=None if turn else "limit")
    if top > 20 * peak:  # or the workers' curves would lie flat on the axis
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.set_ylim(0, 1.08 * top / unit)
    axes.set_ylabel(name_of_unit)
    return svg_of(axes, "memory")


def _waiting(curves: dict[str, list[tuple[float, Vitals]]], span: tuple[float, float]) -> str | None:
    if not curves:
        return None
    axes = _axes(span, 2.4)
    for name, points in curves.items():
        _plot(axes, [(at, 100 * each.waited / each.seconds) for at, each in points if each.seconds], label=name)
    axes.set(ylabel="% of the time", ylim=(0, 105))
    return svg_of(axes, "waiting", has_legend=len(curves) <= _MOST_IN_A_LEGEND)
