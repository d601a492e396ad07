"""A loader's state in one line, for `str(loader.health)` and the end of an epoch that had faults."""

from __future__ import annotations

from collections import Counter

from .._faults.quarantine import Entry
from .._text import count, one_line, show_keys
from .loader_state import LoaderState

_INCIDENTS_SHOWN = 5


def summary_of(state: LoaderState) -> str:
    entries = state.quarantine.snapshot()
    reasons = Counter(entry.reason for entry in entries)
    by_reason = ", ".join(f"{number} {reason}" for reason, number in reasons.most_common())
    return (
        f"{count(state.batches, 'batch', 'batches')}; "
        f"{count(len(entries), 'sample')} in quarantine{f' ({by_reason})' * bool(reasons)}; "
        f"{state.substituted} substituted, {state.skipped} skipped, {state.retried} cured by a retry; "
        f"{count(state.processes.restarts, 'worker restart')}{_redraws(state)}{_incidents(entries)}"
    )


def _redraws(state: LoaderState) -> str:
    rate = f" ({100 * state.redrawn / state.samples:.2g}% of {state.samples} samples)" if state.samples else ""
    return f"; {count(state.redrawn, 'random draw')} failed and got new numbers{rate}" if state.redrawn else ""


def _incidents(entries: list[Entry]) -> str:
    """The largest groups of entries that have one cause and file."""
    entries = [entry for entry in entries if not entry.accepted]
    labels = [f"{entry.cause or entry.error}\n{entry.file}" for entry in entries]
    groups: dict[str, list[Entry]] = {label: [] for label, _ in Counter(labels).most_common(_INCIDENTS_SHOWN)}
    for label, entry in zip(labels, entries):
        if label in groups:
            groups[label].append(entry)
    shown = list(map(_describe, groups.values()))
    if rest := len(entries) - sum(map(len, groups.values())):
        shown.append(f"{count(rest, 'sample')} more")
    return f". Bad: {'; '.join(shown)}" if shown else ""


def _describe(group: list[Entry]) -> str:
    first = group[0]
    keys = show_keys(entry.key if entry.dataset_key is None else entry.dataset_key for entry in group)
    whose = "" if first.dataset_key is None else " of the underlying dataset"
    error = one_line(first.summary or first.error, 120)
    place = f" in {first.file}" if first.file else ""
    return f"{'keys' if len(group) > 1 else 'key'} {keys}{whose}{place} ({error})"
