"""A profile as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import pages
from .text import conclusion_of, place_of, savings_of, summary_of


def as_html(target: str, result: dict[str, Any]) -> str:
    lines, trials = result["lines"], result["settings"]
    shares = {
        "computing": [100 * line["computing"] for line in lines],
        "waiting": [100 * (line["share"] - line["computing"]) for line in lines],
    }
    rates = {
        name: [trial["batches_per_second"] * ((trial["arguments"] == result["best"]) == is_best) for trial in trials]
        for name, is_best in (("the best", True), ("others", False))
    }
    plots = {
        "lines": pages.stacked_bars("lines", list(map(place_of, lines)), shares, "% of a sample's time"),
        "settings": pages.stacked_bars("settings", [each["arguments"] for each in trials], rates, "batches a second"),
    }
    words = {
        "target": target,
        "summary": " ".join([summary_of(result), *savings_of(result)]),
        "conclusion": conclusion_of(result),
    }
    return pages.render(Path(__file__).with_suffix(".html"), {"place": place_of}, **result, **words, plots=plots)
