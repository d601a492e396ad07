"""`loader.health`: a user's view of the ledger."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any, Iterator

from ._policy.quarantine import Record
from ._text import count, show_key
from ._trainer.ledger import Ledger


class Quarantine:
    """The bad samples, as records with `key`, `reason`, `error` and `traceback`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._roll = ledger.quarantine

    def __len__(self) -> int:
        return len(self._roll)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._roll)

    def __repr__(self) -> str:
        shown = ", ".join(f"{show_key(record.key)}: {record.reason}" for record in list(self)[:10])
        return f"<quarantine of {len(self)}: {shown}{', ...' * (len(self) > 10)}>" if shown else "<empty quarantine>"

    def release(self, key: Any) -> bool:
        """Give the sample another chance. Returns whether it was in quarantine."""
        was_held = self._roll.release(key)
        if (logbook := self._ledger.logbook) is not None:
            logbook.archive.save(logging.getLogger("robustloader").warning)
        return was_held


class Health:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @property
    def quarantine(self) -> Quarantine:
        return Quarantine(self._ledger)

    @property
    def restarts(self) -> int:
        """The workers started in place of another, over the loader's life."""
        return self._ledger.vitals.restarts

    @property
    def worker_pids(self) -> list[int]:
        """By worker id. Empty while no workers are running."""
        return self._ledger.vitals.worker_pids

    @property
    def supervisor_pid(self) -> int | None:
        return self._ledger.vitals.supervisor_pid

    def substituted(self, batch_index: int) -> list[int]:
        """The positions that hold substitutes in that batch of this epoch, counting from 0."""
        return self._ledger.substitutions.of(batch_index)

    def as_dict(self) -> dict[str, float]:
        """Flat numbers for a metrics logger, over the loader's life."""
        ledger = self._ledger
        return {
            "batches": ledger.batches,
            "quarantined": len(ledger.quarantine),
            "substituted": ledger.substituted,
            "skipped": ledger.skipped,
            "retried": ledger.retried,
            "restarts": self.restarts,
            "wait_seconds": ledger.wait_seconds,
            "worker_memory_bytes": ledger.vitals.worker_memory(),
        }

    def __str__(self) -> str:
        ledger = self._ledger
        reasons = Counter(record.reason for record in ledger.quarantine)
        by_reason = ", ".join(f"{number} {reason}" for reason, number in reasons.most_common())
        return (
            f"{count(ledger.batches, 'batch', 'batches')}; "
            f"{count(len(ledger.quarantine), 'sample')} in quarantine{f' ({by_reason})' * bool(reasons)}; "
            f"{ledger.substituted} substituted, {ledger.skipped} skipped, {ledger.retried} cured by a retry; "
            f"{count(self.restarts, 'worker restart')}"
        )

    def __repr__(self) -> str:
        return f"<health: {self}>"
