"""`loader.health`: the public view of a `LoaderState`."""

from __future__ import annotations

import itertools
import logging
import time
from typing import Any, Iterator, Mapping

from .._faults.quarantine import Record
from .._observe.loader_state import LoaderState, summary_of
from .._observe.reporter import logger
from .._text import show_key
from .._tuning.diagnosis import Diagnosis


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
        shown = ", ".join(f"{show_key(record.key)}: {record.reason}" for record in itertools.islice(self, 10))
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
        """How many workers have been restarted over the loader's life."""
        return self._loader_state.processes.restarts

    @property
    def worker_pids(self) -> list[int]:
        """The workers' pids, indexed by worker id. Empty while no workers are running."""
        return self._loader_state.processes.worker_pids

    @property
    def supervisor_pid(self) -> int | None:
        return self._loader_state.processes.supervisor_pid

    def substituted(self, batch_index: int) -> list[int]:
        """The positions that hold substitutes in that batch of this epoch, counting from 0."""
        return self._loader_state.substitutions.of(batch_index)

    def keys(self, batch_index: int) -> list[Any]:
        """The keys of the samples in a recent batch of a map-style dataset, counting from 0 in this epoch.

        -1 is the latest batch. A substitute's key stands in place of the bad sample's. Raises IndexError for a batch
        that is no longer on record.
        """
        return self._loader_state.recent_keys.of(batch_index)

    def diagnose(self) -> Diagnosis:
        """Whether and why the trainer waits for data, over the loader's life. Print it to read what to change."""
        return self._loader_state.diagnosis()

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
            "inexact_recoveries": loader_state.inexact_recoveries,
            "wait_seconds": loader_state.wait_seconds,
            "outage_seconds": loader_state.outage_seconds,
            "seconds_since_batch": time.monotonic() - loader_state.delivered_at,
            "worker_memory_bytes": loader_state.processes.worker_memory(),
        }

    def __str__(self) -> str:
        return summary_of(self._loader_state)

    def __repr__(self) -> str:
        return f"<health: {self}>"


class HealthMetrics:
    """The health of a framework's training loaders, as metrics for its logger."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._has_warned = False

    def of(self, loaders: Any) -> dict[str, float]:
        """`loaders` is one loader, or lists and dicts of them."""
        found = list(_healths_in(loaders, self._prefix))
        if not found and not self._has_warned:
            self._has_warned = True
            logger.warning("HealthCallback has nothing to log: no training loader is robustloader's, or patched.")
        return {f"{prefix}{name}": float(value) for prefix, health in found for name, value in health.as_dict().items()}


def _healths_in(loaders: Any, prefix: str) -> Iterator[tuple[str, Health]]:
    if isinstance(health := getattr(loaders, "health", None), Health):
        yield prefix, health
    elif isinstance(loaders, (Mapping, list, tuple)):
        for name, each in loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders):
            yield from _healths_in(each, f"{prefix}{name}/")
