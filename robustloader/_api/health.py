"""`loader.health`: a user's view of the ledger."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any, Iterator

from .._core.quarantine import Entry, Record
from .._core.text import count, one_line, show_key, show_keys
from .._observe.loader_state import LoaderState

_INCIDENTS_SHOWN = 5


class Quarantine:
    """The bad samples, as records with `key`, `reason`, `error` and `traceback`."""

    def __init__(self, loader_state: LoaderState) -> None:
        self._loader_state = loader_state
        self._quarantine = loader_state.quarantine

    def __len__(self) -> int:
        return len(self._quarantine)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._quarantine)

    def __repr__(self) -> str:
        shown = ", ".join(f"{show_key(record.key)}: {record.reason}" for record in list(self)[:10])
        return f"<quarantine of {len(self)}: {shown}{', ...' * (len(self) > 10)}>" if shown else "<empty quarantine>"

    def release(self, key: Any) -> bool:
        """Give the sample another chance. Returns whether it was in quarantine."""
        was_held = self._quarantine.release(key)
        if (event_log := self._loader_state.event_log) is not None:
            event_log.store.save(logging.getLogger("robustloader").warning)
        return was_held


class Health:
    def __init__(self, loader_state: LoaderState) -> None:
        self._loader_state = loader_state

    @property
    def quarantine(self) -> Quarantine:
        return Quarantine(self._loader_state)

    @property
    def restarts(self) -> int:
        """The workers started in place of another, over the loader's life."""
        return self._loader_state.vitals.restarts

    @property
    def worker_pids(self) -> list[int]:
        """By worker id. Empty while no workers are running."""
        return self._loader_state.vitals.worker_pids

    @property
    def supervisor_pid(self) -> int | None:
        return self._loader_state.vitals.supervisor_pid

    def substituted(self, batch_index: int) -> list[int]:
        """The positions that hold substitutes in that batch of this epoch, counting from 0."""
        return self._loader_state.substitutions.of(batch_index)

    def as_dict(self) -> dict[str, float]:
        """Flat numbers for a metrics logger, over the loader's life."""
        loader_state = self._loader_state
        return {
            "batches": loader_state.batches,
            "quarantined": len(loader_state.quarantine),
            "substituted": loader_state.substituted,
            "skipped": loader_state.skipped,
            "retried": loader_state.retried,
            "restarts": self.restarts,
            "wait_seconds": loader_state.wait_seconds,
            "worker_memory_bytes": loader_state.vitals.worker_memory(),
        }

    def __str__(self) -> str:
        loader_state = self._loader_state
        reasons = Counter(record.reason for record in loader_state.quarantine)
        by_reason = ", ".join(f"{number} {reason}" for reason, number in reasons.most_common())
        return (
            f"{count(loader_state.batches, 'batch', 'batches')}; "
            f"{count(len(loader_state.quarantine), 'sample')} in quarantine{f' ({by_reason})' * bool(reasons)}; "
            f"{loader_state.substituted} substituted, {loader_state.skipped} skipped, "
            f"{loader_state.retried} cured by a retry; "
            f"{count(self.restarts, 'worker restart')}{self._redraws()}{self._incidents()}"
        )

    def _redraws(self) -> str:
        redrawn, samples = self._loader_state.redrawn, self._loader_state.samples
        rate = f" ({100 * redrawn / samples:.2g}% of {samples} samples)" if samples else ""
        return f"; {count(redrawn, 'random draw')} failed and got new numbers{rate}" if redrawn else ""

    def _incidents(self) -> str:
        groups = self._loader_state.quarantine.incidents()
        shown = [_describe(group) for group in groups[:_INCIDENTS_SHOWN]]
        if rest := groups[_INCIDENTS_SHOWN:]:
            shown.append(f"{count(sum(map(len, rest)), 'sample')} more")
        return f". Bad: {'; '.join(shown)}" if shown else ""

    def __repr__(self) -> str:
        return f"<health: {self}>"


def _describe(group: list[Entry]) -> str:
    first = group[0]
    keys = show_keys(entry.record.key if entry.dataset_key is None else entry.dataset_key for entry in group)
    whose = "" if first.dataset_key is None else " of the underlying dataset"
    error = one_line(first.summary or first.record.error, 120)
    place = f" in {first.file}" if first.file else ""
    return f"{'keys' if len(group) > 1 else 'key'} {keys}{whose}{place} ({error})"
