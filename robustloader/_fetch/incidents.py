"""Records a batch's bad samples in the quarantine, the counters and the log."""

from __future__ import annotations

import logging
import time
from typing import Any, Callable, Mapping

from .._faults.ladder import Patience
from .._faults.records import Failure
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._text import duration, show_key
from .tasks import Task

KNOWN = ", known"  # suffix of `Failure.kind` when the failure comes from the quarantine, not from a new attempt
NEIGHBOUR: Any = object()  # stands for the key of a substitute that has no key
RESAMPLED: Any = object()  # likewise, for a random sampler's item that was drawn again


class Incidents:
    def __init__(self, loader_state: LoaderState, reporter: Reporter, epoch: int, unshuffled: bool) -> None:
        self._loader_state = loader_state
        self._reporter = reporter
        self._epoch = epoch
        self._unshuffled = unshuffled

    def record(
        self,
        task: Task,
        batch: int,
        failures: Mapping[int, Failure],
        stand_ins: dict[int, Any] | None,
        is_keyed_by_position: Callable[[Failure], bool],
    ) -> int:
        """Returns how many samples were substituted or skipped, not counting accepted ones.

        `stand_ins` is None if the batch isn't delivered.
        """
        has_substituted, lost = False, 0
        for position, failure in failures.items():
            key = task.keys[position]
            kind, action, details = self._count(position, stand_ins)
            details.update(batch=batch, position=position)
            if self._loader_state.quarantine.is_accepted(key):
                continue
            has_substituted |= kind == "substitute"
            lost += kind in ("substitute", "skip")
            if self._admit(key, failure, is_keyed_by_position(failure)):
                text = f"Quarantined; {action}."
                if (own_key := self._reporter.dataset_key(key)) is not None:
                    details["dataset_key"] = own_key
                self._reporter.report_failure("quarantine", failure, text, task.worker, key, **details)
            elif stand_ins is not None:
                text = f"still in quarantine; {action}."
                self._reporter.report(
                    kind, text, task.worker, key, level=logging.INFO, reason=failure.reason, **details
                )
        if has_substituted and self._unshuffled and self._reporter.is_first("duplicates"):
            self._reporter.report(
                "notice",
                "this loader isn't shuffled, so it may be for an evaluation, whose metrics will now count duplicates, "
                "or for predictions, where a bad sample's row now gets another row's result. Mask those rows with "
                "loader.health.substituted(batch_index), or pass max_bad=0 to stop at a bad sample.",
            )
        return lost

    def _admit(self, key: Any, failure: Failure, positional: bool) -> bool:
        """Quarantine the sample. Returns whether the failure is new and should be reported."""
        if failure.kind.endswith(KNOWN):
            return False
        own_key = self._reporter.dataset_key(key)
        return self._loader_state.quarantine.admit(key, failure, self._epoch, time.monotonic(), positional, own_key)

    def _count(self, position: int, stand_ins: dict[int, Any] | None) -> tuple[str, str, dict[str, Any]]:
        """The kind of event, what was done in words, and its details."""
        if stand_ins is None:
            return "quarantine", "over the limit", {}
        if stand_ins.get(position) is RESAMPLED:
            return "resample", "drawn again", {}
        if position not in stand_ins:
            self._loader_state.skipped += 1
            return "skip", "skipped", {}
        self._loader_state.substituted += 1
        if stand_ins[position] is NEIGHBOUR:
            return "substitute", "replaced by a neighbour", {}
        return "substitute", f"replaced by sample {show_key(stand_ins[position])}", {"substitute": stand_ins[position]}

    def record_cure(self, task: Task, key: Any, failure: Failure) -> None:
        self._loader_state.retried += 1
        if failure.waited is None:
            self._reporter.report_failure("retry", failure, "A retry cured it.", task.worker, key)
            return
        waited = failure.waited[1] - failure.waited[0]
        self._loader_state.patience = Patience(0.0, failure.waited[1])
        self._reporter.report(
            "recovered", f"it loaded after a wait of {duration(waited)}.", task.worker, key, waited=waited
        )

    def record_inexact(self, task: Task, why: str, cause: str = "") -> None:
        self._loader_state.inexact_recoveries += 1
        self._reporter.report("inexact", f"the recovery is not exact: {why}", task.worker, cause=cause or why)

    def record_redraw(self, task: Task, key: Any, failure: Failure) -> None:
        self._loader_state.redrawn += 1
        text = (
            "It fails with those random numbers and loads with others, so it was drawn again and nothing is "
            "quarantined. A random transform may be unable to handle one of its draws."
        )
        self._reporter.report_failure("redraw", failure.without_files(), text, task.worker, key)

    def record_healing(self, task: Task, key: Any) -> None:
        if self._loader_state.quarantine.release(key):
            self._loader_state.patience = Patience(0.0, time.monotonic())
            text = "it loads again. Released from quarantine."
            self._reporter.report("release", text, task.worker, key, level=logging.INFO)
