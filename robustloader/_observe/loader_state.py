"""What a loader remembers over its life."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import operator
import os
import time
from array import array
from collections import Counter, deque
from typing import Any, Iterable, Sequence

from .._faults.ladder import Patience
from .._faults.quarantine import Entry, QuarantineList
from .._text import count, one_line, show_keys
from .._tuning import cpus
from .._tuning.diagnosis import Diagnosis, diagnose
from .._tuning.timings import Timings
from .event_log import EventLog
from .process_stats import ProcessStats
from .reporter import Tally

_MOST_SUBSTITUTIONS = 1 << 20
_LEAST_BATCHES_KEPT, _MOST_BATCHES_KEPT, _MOST_KEYS_KEPT = 16, 1024, 1 << 16
_INCIDENTS_SHOWN = 5


class Substitutions:
    """Where this epoch's substitutes are, in bounded memory since an epoch can be endless."""

    def __init__(self) -> None:
        self._batches = array("q")
        self._positions = array("q")
        self._known_from = 0

    def add(self, batch: int, positions: Iterable[int]) -> None:
        for position in sorted(positions):
            self._batches.append(batch)
            self._positions.append(position)
        if len(self._batches) > _MOST_SUBSTITUTIONS:
            self._known_from = self._batches[_MOST_SUBSTITUTIONS // 2]
            cut = bisect.bisect_left(self._batches, self._known_from)
            del self._batches[:cut], self._positions[:cut]

    def of(self, batch: int) -> list[int]:
        batch = operator.index(batch)
        if batch < self._known_from:
            raise IndexError(f"substitutes are on record from batch {self._known_from} on, not for batch {batch}")
        start, end = bisect.bisect_left(self._batches, batch), bisect.bisect_right(self._batches, batch)
        return self._positions[start:end].tolist()


class RecentKeys:
    """The keys of this epoch's latest batches."""

    def __init__(self) -> None:
        self._batches: deque[Sequence[Any]] = deque()
        self._end = self._keys = 0

    def add(self, batch: int, keys: Sequence[Any]) -> None:
        batches = self._batches
        batches.append(keys)
        self._end, self._keys = batch + 1, self._keys + len(keys)
        if len(batches) > _LEAST_BATCHES_KEPT and (len(batches) > _MOST_BATCHES_KEPT or self._keys > _MOST_KEYS_KEPT):
            self._keys -= len(batches.popleft())

    def of(self, batch: int) -> list[Any]:
        back = batch - self._end if (batch := operator.index(batch)) >= 0 else batch
        if not self._batches:
            raise IndexError("no keys are on record: this epoch has had no batch yet, or the dataset is a stream")
        if not -len(self._batches) <= back < 0:
            first = self._end - len(self._batches)
            raise IndexError(f"keys are on record for batches {first} to {self._end - 1} of this epoch, not {batch}")
        return list(self._batches[back])


class LoaderState:
    any_has_delivered = False  # any loader in this process

    event_log: EventLog | None = None
    comparison: Any = None  # with the other ranks' loaders
    first_seed: int | None = None  # from which `overlap_epochs` makes each epoch's
    takes_storage_for_up = False  # so a sample can be found bad before any has loaded
    recalls_saved_quarantine = True
    working_folder = ""  # the working folder when the loader was built, for a relative log_dir

    def __init__(self) -> None:
        with contextlib.suppress(OSError):
            self.working_folder = os.getcwd()
        self.quarantine = QuarantineList()
        self.substitutions = Substitutions()
        self.recent_keys = RecentKeys()
        self.processes = ProcessStats()
        self.timings = Timings()
        self.epochs = self.batches = self.substituted = self.skipped = self.retried = 0
        self.samples = self.redrawn = self.inexact_recoveries = 0
        self.wait_seconds = self.outage_seconds = self._outage_ended = 0.0
        self.delivered_at = time.monotonic()  # the latest batch; until there is one, when the loader was made
        self.first_takers: dict[int, set[int]] = {}  # the workers that have begun this epoch with each key of `guarded`
        self.workers_share_keys = False  # in this rank or across ranks
        self.has_loaded = False  # a sample has loaded
        self.latest_good: Sequence[Any] = ()  # a few keys that have loaded
        self.good_batch: Sequence[Any] = ()  # keys that have passed every step together
        self.patience = Patience()
        self.convictions: Counter[str] = Counter()  # how many samples have killed workers, by stack trace
        self.reported = Tally()
        self.recent_epochs: list[EpochRecord] = []

    def note_outage(self, seconds: float) -> None:
        """For one that has just ended. Workers wait side by side, so the same time isn't counted twice."""
        now = time.monotonic()
        self.outage_seconds += max(0.0, min(seconds, now - self._outage_ended))
        self._outage_ended = now

    def diagnosis(self) -> Diagnosis:
        return diagnose(self.timings, self.batches, cpus.cores())

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "patience": Patience(),
            "latest_good": (),
            "good_batch": (),
            "recent_keys": RecentKeys(),
            "timings": dataclasses.replace(self.timings, slowest=[]),
            "event_log": None,
            "comparison": None,
            "recent_epochs": [],
        }


# A loader's state in one line, for `str(loader.health)` and the end of an epoch that had faults.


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


class EpochRecord:
    """What the checks remember of an epoch, to compare later ones with."""

    def __init__(self, number: int) -> None:
        self.number = number  # from 1, and again from 1 after a saved state is loaded
        self.is_finished = False
        self.facts: dict[str, Any] = {}  # by the name of the check
