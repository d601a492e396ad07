"""The report's content, as `--json` gives it. The text and the page are made from the same."""

from __future__ import annotations

import os
from typing import Any, Hashable

from ..._faults.keys import identify
from ..._observe.event_file import NO_KEY, Entry, storable, text_in
from ..._text import one_line, show_file, show_key, show_keys, users_frames
from .diagnosis import diagnose, summary_of, title_of
from .slowness import headline, slow_rank, slowness_of
from .tally import Group, Quarantined, Tally

_TOTALS = {
    "quarantine": "times a sample was found bad",
    "substitute": "quarantined samples replaced",
    "skip": "quarantined samples skipped",
    "resample": "quarantined samples drawn again",
    "release": "healed",
    "retry": "errors cured by a retry",
    "redraw": "cured by a new random draw",
    "inexact": "inexact recoveries",
    "restart": "workers died",
    "recycle": "workers recycled",
    "supervisor": "supervisors died",
}


def account_of(tally: Tally) -> dict[str, Any]:
    """The report as a dict. All text in it is escaped, and safe to print."""
    diagnosis, runs = diagnose(tally), tally.processes.runs()
    processes = [process for run in runs for process in run]
    latest_start = min((process.first for process in runs[-1]), default=0) if runs else 0
    slowness = slowness_of(entry for entry in tally.diagnoses.values() if entry.time >= latest_start)
    slowest = slow_rank(slowness)
    return {
        "findings": [_finding(group) for group in tally.findings],
        "outcome": diagnosis.outcome,
        "likely_cause": diagnosis.cause,
        "advice": diagnosis.advice,
        "traceback": users_frames(diagnosis.traceback),
        "slowness": slowness,
        "slow_rank": slowest and slowest["rank"],
        "slowness_summary": headline(slowness),
        "folder": one_line(tally.folder),
        "events": tally.events,
        "runs": len(runs),
        "ranks": sorted({process.rank for process in processes}),
        "first": min((process.first for process in processes), default=None),
        "last": max((process.last for process in processes), default=None),
        "totals": {kind: tally.totals[kind] for kind in _TOTALS},
        "incidents": [_incident(group) for group in tally.groups],
        "loaders": [
            {
                "name": name,
                "seconds": round(vitals.seconds, 3),
                "wait_seconds": round(vitals.waited, 3),
                "peak_worker_memory": int(vitals.memory),
                "memory_available": int(vitals.ceiling) or None,
            }
            for name, vitals in sorted(tally.waits.items(), key=lambda item: (len(item[0]), item[0]))
        ],
        "quarantine": [_quarantine(each) for each in tally.quarantines],
        "problems": [{"file": one_line(path), "line": line, "problem": text} for path, line, text in tally.problems],
        "problem_count": tally.problem_count,
        "parts_rotated_away": tally.rotated_away,
    }


def totals_in(account: dict[str, Any]) -> list[tuple[str, int]]:
    return [(_TOTALS[kind], number) for kind, number in account["totals"].items() if number]


def _finding(group: Group) -> dict[str, Any]:
    entry = group.example
    return {
        "check": one_line(text_in(entry.details, "check"), 40),
        "loader": one_line(entry.loader, 60),
        "message": one_line(text_in(entry.details, "finding") or entry.message, 1500),
        "ranks": sorted(group.ranks),
        "first": entry.time,
    }


def _incident(group: Group) -> dict[str, Any]:
    return {
        "kind": one_line(group.kind, 40),
        "title": title_of(group),
        "loader": one_line(group.example.loader, 60) if group.is_of_samples else None,
        "count": group.count,
        "ranks": sorted(group.ranks),
        "first": group.example.time,
        "last": group.last,
        "example": summary_of(group),
        "samples": [{"key": key, "file": file or None} for key, file in group.keys.items()],
        "files": [
            {"file": file or None, "count": len(keys), "keys": show_keys(keys)}
            for file, keys in sorted(group.keys_by_file.items(), key=lambda item: -len(item[1]))
        ],
        "traceback": users_frames(group.traceback),
    }


def _quarantine(found: Quarantined) -> dict[str, Any]:
    return {
        "file": one_line(found.path),
        "dataset": one_line(found.dataset, 100),
        "count": sum(found.reasons.values()),
        "reasons": dict(found.reasons.most_common()),
        "samples": [
            {
                "key": storable(record.key),
                "shown_as": show_key(record.key),
                "reason": record.reason,
                "error": one_line(record.error),
                "traceback": users_frames(record.traceback),
            }
            for record in found.records
        ],
    }


# The files behind the samples that are still bad, for `report --bad-files`.


class BadFiles:
    """The list may be used to delete files, so it has none that is only a candidate."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, Hashable], tuple[float, str | None]] = {}  # None once it is released

    def add(self, entry: Entry) -> None:
        if entry.kind in ("quarantine", "release") and entry.key is not NO_KEY:
            sample = entry.loader, identify(entry.key)
            is_a_path = isinstance(entry.key, (str, os.PathLike)) and os.path.isfile(entry.key)
            file = text_in(entry.details, "file") or (os.fspath(entry.key) if is_a_path else "")
            if sample not in self._latest or self._latest[sample][0] <= entry.time:
                self._latest[sample] = entry.time, file if entry.kind == "quarantine" else None

    @property
    def paths(self) -> list[str]:
        return sorted({show_file(file) for _, file in self._latest.values() if file})

    @property
    def samples_with_no_file(self) -> int:
        return sum(file == "" for _, file in self._latest.values())
