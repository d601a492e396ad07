"""Each rank's latest diagnosis, and the rank that the others wait for."""

from __future__ import annotations

import statistics
from typing import Any, Iterable

from ..._observe.event_file import Entry, number_in, text_in
from ..._text import one_line

STAGES = ("samples", "collate", "transfer", "sampler", "startup")
_LEAST_LAG = 0.1  # of the time, beyond the other ranks' waiting
_WORTH_A_MENTION = 0.2
_LEAST_SECONDS = 1.0  # of waiting; a shorter run is all start-up


def slowness_of(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    return [
        {
            "rank": entry.rank,
            "loader": one_line(entry.loader, 60),
            "bottleneck": one_line(text_in(entry.details, "bottleneck"), 20),
            "seconds": number_in(entry.details, "seconds") or 0.0,
            "waiting": min(1.0, number_in(entry.details, "waiting") or 0.0),
            "waiting_for": {stage: min(1.0, number_in(entry.details, stage) or 0.0) for stage in STAGES},
            "diagnosis": [one_line(line, 600) for line in text_in(entry.details, "text").split("\n")[:5]],
        }
        for entry in sorted(entries, key=lambda entry: (entry.rank, entry.loader))
    ]


def slow_rank(slowness: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Ranks meet at every step, so the time that one waits for data is time that all the others wait for it."""
    # Of each rank's loaders, the one that it has spent longest on. Their names differ if each has its own files.
    main = {each["rank"]: each for each in sorted(slowness, key=lambda each: each["seconds"])}
    if len(main) < 2:
        return None
    slowest, *others = sorted(main.values(), key=lambda each: -each["waiting"])
    usual = statistics.median(each["waiting"] for each in others)
    stands_out = slowest["waiting"] >= max(usual + _LEAST_LAG, 1.5 * usual)
    return slowest if stands_out and _seconds_waited(slowest) >= _LEAST_SECONDS else None


def headline(slowness: list[dict[str, Any]]) -> str | None:
    """For the top of the report, if a loader is slow enough to matter."""
    if (each := slow_rank(slowness)) is not None:
        return f"The other ranks wait for rank {each['rank']} ({each['loader']}). {' '.join(each['diagnosis'])}"
    slow = [
        each for each in slowness if each["waiting"] >= _WORTH_A_MENTION and _seconds_waited(each) >= _LEAST_SECONDS
    ]
    if not slow:
        return None
    each = max(slow, key=_seconds_waited)
    return f"Loading is slow (rank {each['rank']}, {each['loader']}). {' '.join(each['diagnosis'])}"


def _seconds_waited(each: dict[str, Any]) -> float:
    return float(each["waiting"] * each["seconds"])
