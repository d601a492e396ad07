"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import pages
from .account import totals_in
from .diagnosis import moment
from .plots import plots_of
from .slowness import STAGES
from .tally import Tally
from .text import describe_loader, has_advice, name_ranks, overview, title_of_finding, title_of_slowness

_MOST_BARS = 32


def as_html(tally: Tally, account: dict[str, Any]) -> str:
    filters: dict[str, Any] = {"moment": moment, "ranks": name_ranks, "describe": describe_loader}
    filters.update(finding=title_of_finding, speed=title_of_slowness)
    plots = {
        **plots_of(tally, account["first"] or 0, account["last"] or 0),
        "speed": _where_time_goes(account["slowness"]),
    }
    words = {"overview": overview(account), "counts": totals_in(account), "has_advice": has_advice(account)}
    return pages.render(Path(__file__).with_suffix(".html"), filters, **account, **words, plots=plots)


def _where_time_goes(slowness: list[dict[str, Any]]) -> str | None:
    least = sorted((each["waiting"] for each in slowness), reverse=True)[:_MOST_BARS][-1:]
    shown = [each for each in slowness if each["waiting"] >= least[0]][:_MOST_BARS]
    parts = {stage: [100 * each["waiting_for"][stage] for each in shown] for stage in STAGES}
    parts["not waiting"] = [100 * (1 - each["waiting"]) for each in shown]
    return pages.stacked_bars("speed", list(map(title_of_slowness, shown)), parts, "% of the trainer's time")
