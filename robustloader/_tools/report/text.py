"""The report for a terminal."""

from __future__ import annotations

import itertools
import textwrap
from typing import Any, Iterator, Sequence

from ..._text import count, duration, size
from .account import totals_in
from .diagnosis import NOTHING, moment

_INCIDENTS_SHOWN = 20
_SAMPLES_SHOWN = 10
_RANKS_SHOWN = 16
_FRAMES_SHOWN = 12  # lines, from the end


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "ranks 0-3, 7"."""
    runs = ([rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0]))
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def overview(account: dict[str, Any]) -> str:
    if not account["events"]:
        return "No events."
    text = f"{count(account['runs'], 'run')} on {name_ranks(account['ranks'])}, from {moment(account['first'])}"
    text += f" for {duration(account['last'] - account['first'])}."
    if account["parts_rotated_away"]:
        text += (
            f" {count(account['parts_rotated_away'], 'older part')} of the log had been deleted, so counts are too low."
        )
    return text


def as_text(account: dict[str, Any]) -> Iterator[str]:
    label = "Likely cause: " if account["outcome"] in ("failed", "killed") else ""
    yield f"{label}{account['likely_cause']}"
    if has_advice(account):
        yield f"What to do: {account['advice']}"
    for each in account["findings"]:
        yield f"\n{title_of_finding(each)}: {each['message']}"
    if account["slowness_summary"]:
        yield f"\n{account['slowness_summary']}"
    if account["traceback"]:
        yield "\n" + textwrap.indent(account["traceback"], "    ")
    yield "\n" + overview(account)
    if totals := totals_in(account):
        yield "; ".join(f"{name}: {number}" for name, number in totals).capitalize() + "."
    yield from _incidents(account["incidents"], account["traceback"])
    for found in account["quarantine"]:
        yield f"\nIn quarantine, {count(found['count'], 'sample')} of {found['dataset']} ({found['file']}):"
        for sample in found["samples"][:_SAMPLES_SHOWN]:
            yield f"  {sample['shown_as']} ({sample['reason']}): {sample['error']}"
        if (more := found["count"] - len(found["samples"][:_SAMPLES_SHOWN])) > 0:
            yield f"  and {more} more"
    if account["loaders"]:
        yield "\nLoaders:"
    for loader in account["loaders"]:
        yield f"  {loader['name']}: {describe_loader(loader)}"
    for each in sorted(account["slowness"], key=lambda each: -each["waiting"])[:_RANKS_SHOWN]:
        yield f"\nThe speed of {title_of_slowness(each)}:"
        yield from (f"  {line}" for line in each["diagnosis"])
    if len(account["slowness"]) > _RANKS_SHOWN:
        yield f"\nThe other {len(account['slowness']) - _RANKS_SHOWN} wait less. See them with --html or --json."


def has_advice(account: dict[str, Any]) -> bool:
    return account["advice"] != NOTHING or not account["slowness_summary"]


def title_of_slowness(slowness: dict[str, Any]) -> str:
    return f"rank {slowness['rank']} {slowness['loader']}".strip()


def title_of_finding(finding: dict[str, Any]) -> str:
    return f"{finding['loader'] or 'A loader'} failed the check {finding['check']} on {name_ranks(finding['ranks'])}"


def describe_loader(loader: dict[str, Any]) -> str:
    share = loader["wait_seconds"] / loader["seconds"] if loader["seconds"] else 0
    text = f"waited for data {share:.0%} of {duration(loader['seconds'])}"
    if loader["peak_worker_memory"]:
        text += f"; peak worker memory {size(loader['peak_worker_memory'])}"
        text += f" (limit {size(loader['memory_available'])})" if loader["memory_available"] else ""
    return text


def _incidents(incidents: list[dict[str, Any]], already_shown: str) -> Iterator[str]:
    for each in incidents[:_INCIDENTS_SHOWN]:
        where = f" in {each['loader']}" * bool(each["loader"]) + f", on {name_ranks(each['ranks'])}"
        yield f"\n{each['count']} x {each['title']}{where}, first at {moment(each['first'])}"
        yield f"  {each['example']}"
        if each["count"] > 1 and each["files"]:
            for part in each["files"][:_SAMPLES_SHOWN]:
                yield f"  Keys {part['keys']}" + (f" in {part['file']}" if part["file"] else "")
        elif each["count"] > 1 and each["samples"]:
            yield "  Among the samples: " + ", ".join(sample["key"] for sample in each["samples"][:_SAMPLES_SHOWN])
        if each["traceback"] not in ("", already_shown):
            yield from (f"    {line}" for line in each["traceback"].split("\n")[-_FRAMES_SHOWN:])
    if len(incidents) > _INCIDENTS_SHOWN:
        yield f"\n{count(len(incidents) - _INCIDENTS_SHOWN, 'rarer cause')} can be seen with --html or --json."
