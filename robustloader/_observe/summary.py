"""A loader's state in one line, for `str(loader.health)` and the end of an epoch that had faults."""

from __future__ import annotations

from collections import Counter

from .._faults.quarantine import Entry
from .._text import count, one_line, show_keys
from .loader_state import LoaderState

_INCIDENTS_SHOWN = 5


def summary_of(state: LoaderState) -> str:
    reasons = Counter(record.reason for record in state.quarantine)
    by_reason = ", ".join(f"{number} {reason}" for reason, number in reasons.most_common())
    return (
        f"{count(state.batches, 'batch', 'batches')}; "
        f"{count(len(state.quarantine), 'sample')} in quarantine{f' ({by_reason})' * bool(reasons)}; "
        f"{state.substituted} substituted, {state.skipped} skipped, {state.retried} cured by a retry; "
        f"{count(state.processes.restarts, 'worker restart')}{_redraws(state)}{_incidents(state)}"
    )


def _redraws(state: LoaderState) -> str:
    rate = f" ({100 * state.redrawn / state.samples:.2g}% of {state.samples} samples)" if state.samples else ""
    return f"; {count(state.redrawn, 'random draw')} failed and got new numbers{rate}" if state.redrawn else ""


def _incidents(state: LoaderState) -> str:
    groups = state.quarantine.incidents()
    shown = [_describe(group) for group in groups[:_INCIDENTS_SHOWN]]
    if rest := groups[_INCIDENTS_SHOWN:]:
        shown.append(f"{count(sum(map(len, rest)), 'sample')} more")
    return f". Bad: {'; '.join(shown)}" if shown else ""


def _describe(group: list[Entry]) -> str:
    first = group[0]
    keys = show_keys(entry.record.key if entry.dataset_key is None else entry.dataset_key for entry in group)
    whose = "" if first.dataset_key is None else " of the underlying dataset"
    error = one_line(first.summary or first.record.error, 120)
    place = f" in {first.file}" if first.file else ""
    return f"{'keys' if len(group) > 1 else 'key'} {keys}{whose}{place} ({error})"
