"""A profile in words."""

from __future__ import annotations

import os
from typing import Any, Iterator

from ..._text import count
from ..._tuning.diagnosis import short_time

_LEAST_SHARE = 0.005


def summary_of(result: dict[str, Any]) -> str:
    computing, each = result["computing"], short_time(result["sample_seconds"])
    text = f"A sample takes {each}: {computing:.0%} computing, {1 - computing:.0%} waiting."
    return text + f" {count(result['bad_samples'], 'bad sample')} left out." * bool(result["bad_samples"])


def place_of(line: dict[str, Any]) -> str:
    return f"{line['function']} ({os.path.basename(line['file'])}:{line['line']})"


def savings_of(result: dict[str, Any]) -> list[str]:
    savings = []
    if found := result["to_cache"]:
        savings.append(
            f"{place_of(found)} takes {found['share']:.0%} of a sample and draws no random numbers. If it depends only "
            "on its arguments, wrap it in robustloader.cached."
        )
    if result["has_short_epochs"]:
        savings.append("Epochs are short. overlap_epochs=True removes the wait at the start of each.")
    return savings


def conclusion_of(result: dict[str, Any]) -> str:
    caveat = "More workers help only if each takes its own share of the stream. " * result["is_stream"]
    if result["is_unsplit_stream"]:
        caveat = "Every worker gives the whole of this stream, so only one was tried. "
    if result["gain"] == 1:
        return f"{caveat}None of the others is clearly faster than the current setting:"
    gain = "" if result["gain"] is None else f", {result['gain']:.1f} times as fast as the current one"
    return f"{caveat}The best setting{gain}:"


def as_text(result: dict[str, Any]) -> Iterator[str]:
    yield summary_of(result)
    yield "\n  time   CPU  wait  line"
    for line in result["lines"]:
        if line["share"] >= _LEAST_SHARE:
            shares = line["share"], line["computing"], line["share"] - line["computing"]
            inside = f", in {line['inside']}" * bool(line["inside"])
            yield "".join(f"{share:6.0%}" for share in shares) + f"  {place_of(line)}{inside}"
            yield f"{'':22}{line['code']}"
    functions = (
        f"{each['function']} {each['share']:.0%}" for each in result["functions"] if each["share"] >= _LEAST_SHARE
    )
    yield f"\nBy function: {', '.join(functions) or 'all of the time went to the loader itself'}."
    yield from savings_of(result)
    yield "\n  batches a second, with no training step"
    for trial in result["settings"]:
        yield f"{trial['batches_per_second']:10,.1f}  {trial['arguments']}{' (current)' * trial['is_current']}"
    yield f"\n{conclusion_of(result)}\n    {result['best']}"
