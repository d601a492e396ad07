"""What the pages of `report` and `profile` have in common."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import jinja2
import matplotlib
from matplotlib.figure import Figure

from .._text import cut

_STYLE: Any = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_COLOURS = ("#1f78b4", "#d95f02", "#7570b3", "#1b9e77", "#e7298a", "#c9ced4")
_LONGEST_LABEL = 40


def render(template: Path, filters: Mapping[str, Callable[..., str]], /, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(filters)
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


@contextlib.contextmanager
def plot_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def as_label(text: str) -> str:
    """Matplotlib would typeset text between $ signs as mathematics."""
    return text.replace("$", r"\$")


def svg_of(axes: Any, name: str, has_legend: bool = True) -> str:
    if has_legend:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    file = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}):
        axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = file.getvalue()
    # Several plots share a page, so their ids would clash.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def stacked_bars(name: str, rows: Sequence[str], parts: Mapping[str, Sequence[float]], unit: str) -> str | None:
    """A bar for each row, made of the parts."""
    if not rows:
        return None
    with plot_style():
        height = max(0.8 + 0.3 * len(rows), 0.7 + 0.22 * len(parts))
        axes: Any = Figure(figsize=(10, height)).add_axes((0.29, 0.5 / height, 0.55, 1 - 0.6 / height))
        ends = [0.0] * len(rows)
        for (label, widths), colour in zip(parts.items(), _COLOURS):
            axes.barh(range(len(rows)), widths, 0.65, ends, color=colour, label=label)
            ends = [end + width for end, width in zip(ends, widths)]
        axes.set_yticks(range(len(rows)), [as_label(cut(row, _LONGEST_LABEL)) for row in rows])
        axes.set(xlabel=unit, ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.02 * max(ends) or 1))
        return svg_of(axes, name)
