"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

from .account import totals_in
from .diagnosis import moment
from .plots import plots_of
from .tally import Tally
from .text import describe_loader, name_ranks, overview, title_of_finding


def as_html(tally: Tally, account: dict[str, Any]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(moment=moment, ranks=name_ranks, describe=describe_loader, finding=title_of_finding)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    plots = plots_of(tally, account["first"] or 0, account["last"] or 0)
    return template.render(account, plots=plots, overview=overview(account), counts=totals_in(account))
