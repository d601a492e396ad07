"""What a section of the benchmarks is given, and what it gives back: figures, Markdown tables and missed targets."""

from __future__ import annotations

import operator
import statistics
import sys
from dataclasses import dataclass, field
from typing import Any

from shortfalls import GUARDS


@dataclass
class Options:
    workloads: list[str] | None
    loaders: list[str]
    rounds: int
    scale: float
    saved: dict[str, Any]


@dataclass
class Report:
    data: dict[str, Any] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)
    short: list[str] = field(default_factory=list)  # of a target that has a guard
    tables: dict[str, list[list[Any]]] = field(default_factory=dict)

    def table(self, title: str, header: list[str]) -> list[list[Any]]:
        """A new table, for the caller to add rows to."""
        return self.tables.setdefault(title, [header])

    def check(self, subject: str, met: bool, text: str) -> str:
        """The text for a table's cell, marked and recorded if the target was not met."""
        if not met:
            self.missed.append(f"{subject}: {text}")
        return text if met else f"**Missed:** {text}"

    def at_least(self, subject: str, value: float, target: float) -> str:
        return self._against(subject, value, target, "≥", operator.ge)

    def at_most(self, subject: str, value: float, target: float) -> str:
        return self._against(subject, value, target, "≤", operator.le)

    def _against(self, subject: str, value: float, target: float, sign: str, meets: Any) -> str:
        text = f"{sign} {target:.3g}"
        if subject in GUARDS and not meets(value, target):
            self.short.append(f"{subject} is {cell(value)}: {text}")
            target, text = GUARDS[subject], f"**Short** of {target:.3g}; guard {sign} {GUARDS[subject]:.3g}"
        return self.check(f"{subject} is {cell(value)}", meets(value, target), text)

    def markdown(self) -> str:
        lines = []
        for title, (header, *rows) in self.tables.items():
            if rows:
                lines += [f"### {title}", "", line(header), "|---" * len(header) + "|", *map(line, rows), ""]
        return "\n".join(lines)


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {field: statistics.median(run[field] for run in runs) for field in runs[0]}


def with_range(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else str(value)


def line(row: list[Any]) -> str:
    return f"| {' | '.join(map(cell, row))} |"


def progress(text: str) -> None:
    """On stderr, so that stdout holds only the tables."""
    print(text, file=sys.stderr, flush=True)
