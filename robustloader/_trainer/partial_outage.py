"""Waiting for part of the storage.

With one of two folders away, good samples still load, so the others are quarantined. The sign is that
they had loaded earlier in the run. It is acted on when they are about to pass `max_bad`.
"""

from __future__ import annotations

import logging
from typing import Any, Mapping

from .._fetch.jobs import Outcome, Purpose
from .._policy.budget import Budget
from .._policy.faults import Failure
from .._policy.keys import identify
from .._text import count, duration
from .asides import Asides
from .ledger import Ledger
from .reporter import Reporter
from .tasks import Fatal, Task


class PartialOutage:
    def __init__(self, ledger: Ledger, reporter: Reporter, budget: Budget, recovery_timeout: float) -> None:
        self._ledger = ledger
        self._reporter = reporter
        self._budget = budget
        self._limit = recovery_timeout
        self._ended_at = 0  # the jobs with lower serials were done before the last one ended
        self.waited_in_vain = 0  # for that many samples

    def is_stale(self, task: Task) -> bool:
        """Whether the batch's failures are from an outage that has ended."""
        return max(task.job.serial, task.redone_at) < self._ended_at

    def redo(self, asides: Asides) -> Outcome:
        task, serial = asides.task, asides.errands._next_serial()
        task.known = {at: record for at, record in task.known.items() if self._ledger.quarantine.holds(task.keys[at])}
        task.convicted, task.over_budget, task.job = {}, False, task.job._replace(avoid=set(task.known))
        task.redone = asides.redo(("after an outage", self._ended_at))
        task.redone_at = serial
        return task.redone

    def wait(self, asides: Asides, failures: Mapping[int, Failure]) -> bool:
        """If this batch's failures would pass `max_bad` and an outage may explain that. True once some load again."""
        task, label = asides.task, self._ended_at
        suspects = self._suspects(task, failures)
        if not suspects:
            return False
        if ("await", label) not in (task.asides or ()):
            self._reporter.report_failure(
                "outage",
                next(iter(failures.values())),
                f"{count(len(suspects), 'sample')} that loaded earlier in this run would pass max_bad, so part of the "
                f"storage may be down. Waiting for up to {duration(self._limit)} (recovery_timeout).",
                task.worker,
            )
        try:
            asides.run(("await", label), suspects, purpose=int(Purpose.AWAIT))
        except Fatal:
            self.waited_in_vain = len(suspects)
            return False
        good, _ = asides.those_that_load(("release", label), suspects)
        for key in good:
            self._budget.refund(identify(key))
            if self._ledger.quarantine.release(key):
                self._reporter.report("release", "it loads again. Released.", task.worker, key, level=logging.INFO)
        if good:
            task.cleared = {*task.cleared, *map(identify, good)}
            self._ended_at = asides.errands._next_serial()
            text = f"part of the storage is back: {count(len(good), 'sample')} that had failed can be loaded again."
            self._reporter.report("recovered", text, task.worker)
        return bool(good)

    def _suspects(self, task: Task, failures: Mapping[int, Failure]) -> list[Any]:
        budget, ledger = self._budget, self._ledger
        charged = {identify(task.keys[position]): task.keys[position] for position in failures}
        has_too_many = bool(charged) and (budget.spent_with(charged) > budget.allowed or task.over_budget)
        if not charged or not (has_too_many or budget.lost_draws + len(failures) > budget.allowed_draws):
            return []
        for identity, _ in budget.charges():
            if (record := ledger.quarantine.record_by_identity(identity)) is not None:
                charged.setdefault(identity, record.key)
        has_had_an_epoch = ledger.epochs > 1 and ledger.samples >= (budget.epoch_size or 0) - budget.allowed
        suspects = [
            key
            for identity, key in charged.items()
            if identity not in task.cleared and ledger.loaded_keys.has(key, has_had_an_epoch)
        ]
        others = budget.spent_with(charged) - len(suspects)
        return suspects if others <= (budget.allowed if has_too_many else len(suspects)) else []
