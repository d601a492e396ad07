"""Waiting out an outage of part of the storage.

If one of two folders is unavailable, known good samples still load, so the other folder's samples are quarantined.
The sign of an outage is that they had loaded earlier in the run. The wait begins when they would exceed `max_bad`.
"""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any, Mapping

from ..._core.answers import Answer
from ..._core.jobs import Purpose
from ..._core.tasks import Fatal, Task
from ..._faults.budget import Budget
from ..._faults.keys import identify
from ..._faults.records import Failure
from ..._observe.loader_state import LoaderState
from ..._observe.reporter import Reporter
from ..._text import count, duration
from .side_jobs import SideJobs

# A wait ends at the first load that works, and storage may fail again at once. So a batch waits for a key several
# times, after pauses of these shares of `recovery_timeout`. It must stop, as a sample may load only outside its batch.
_PAUSES = (0, 1 / 128, 1 / 32, 1 / 8, 1 / 2)
_MOST_WAITS = len(_PAUSES)
_MOST_SECONDS_TO_SHARE = 120.0  # nothing is tried during a pause, so a longer `recovery_timeout` must not lengthen it


class PartialOutage:
    def __init__(self, loader_state: LoaderState, reporter: Reporter, budget: Budget, recovery_timeout: float) -> None:
        self._loader_state = loader_state
        self._reporter = reporter
        self._budget = budget
        self._limit = recovery_timeout
        self._ended_at = 0  # jobs with lower serials were made before the last outage ended
        self._reported: tuple[int, int] | None = None  # the job and `_ended_at` of the last warning
        self.waited_in_vain = 0  # how many samples were still failing when the wait timed out
        self.kept_relapsing = 0  # how many samples of the latest batch failed again after each of their waits

    def is_stale(self, task: Task) -> bool:
        """Whether the batch's failures are from an outage that has ended."""
        return max(task.job.serial, task.redone_at) < self._ended_at

    def redo(self, side_jobs: SideJobs) -> Answer:
        task, serial = side_jobs.task, side_jobs.runner._next_serial()
        task.awaits_redo = True  # `timeout` may interrupt the redo, after the failures have been forgotten
        task.known = {
            at: record for at, record in task.known.items() if self._loader_state.quarantine.holds(task.keys[at])
        }
        task.convicted, task.over_budget, task.job = {}, False, task.job._replace(avoid=set(task.known))
        task.redone = side_jobs.redo(("after an outage", self._ended_at))
        task.redone_at, task.awaits_redo = serial, False
        return task.redone

    def wait(self, side_jobs: SideJobs, failures: Mapping[int, Failure]) -> bool:
        """Wait if these failures would exceed `max_bad` and an outage may explain them.

        Returns whether the batch must be judged again.
        """
        task = side_jobs.task
        label = (self._ended_at, len(task.waited_for))
        suspects = self._suspects(task, failures)
        waits = Counter(task.waited_for)
        waits_so_far = [waits[identify(task.keys[at])] for at, each in failures.items() if each.reason != "collate"]
        if not suspects:
            self.kept_relapsing = sum(number >= _MOST_WAITS for number in waits_so_far)
            return False
        if self._reported != (task.job.serial, self._ended_at):
            self._reported = (task.job.serial, self._ended_at)
            self._reporter.report_failure(
                "outage",
                next(iter(failures.values())),
                f"{count(len(suspects), 'sample')} that loaded earlier in this run failed and would exceed max_bad, "
                f"so part of the storage may be down. Waiting for up to {duration(self._limit)} (recovery_timeout).",
                task.worker,
            )
        try:
            if number := min(max(waits_so_far, default=0), _MOST_WAITS - 1):
                pause = _PAUSES[number] * min(self._limit, _MOST_SECONDS_TO_SHARE)
                side_jobs.run(("pause", number), [], purpose=int(Purpose.PAUSE), pause=pause)
            side_jobs.run(("await", label), suspects, purpose=int(Purpose.AWAIT))
        except Fatal:
            self.waited_in_vain = len(suspects)
            return False
        good, faults = side_jobs.try_keys(("release", label), suspects)
        for key in good:
            self._budget.refund(identify(key))
            if self._loader_state.quarantine.release(key):
                self._reporter.report("release", "it loads again. Released.", task.worker, key, level=logging.INFO)
        # A sample of an odd shape collates alone, so it ends each wait at once. That must not use up the others' waits.
        misfits = [key for at, key in enumerate(suspects) if at in faults.bad and faults.bad[at].reason == "collate"]
        task.waited_for += tuple(map(identify, good or misfits or suspects))
        if good:
            self._ended_at = side_jobs.runner._next_serial()
            text = f"part of the storage is back: {count(len(good), 'sample')} that had failed can be loaded again."
            self._reporter.report("recovered", text, task.worker)
        return True

    def _suspects(self, task: Task, failures: Mapping[int, Failure]) -> list[Any]:
        budget, loader_state = self._budget, self._loader_state
        charged = {identify(task.keys[position]): task.keys[position] for position in failures}
        has_too_many = bool(charged) and (budget.spent_with(charged) > budget.allowed or task.over_budget)
        if not charged or not (has_too_many or budget.lost_draws + len(failures) > budget.allowed_draws):
            return []
        for identity, _ in budget.charges():
            if (record := loader_state.quarantine.record_by_identity(identity)) is not None:
                charged.setdefault(identity, record.key)
        has_had_an_epoch = loader_state.epochs > 1 and loader_state.samples >= (budget.epoch_size or 0) - budget.allowed
        waits = Counter(task.waited_for)
        suspects = [
            key
            for identity, key in charged.items()
            if waits[identity] < _MOST_WAITS and loader_state.loaded_keys.has(key, has_had_an_epoch)
        ]
        others = budget.spent_with(charged) - len(suspects)
        return suspects if others <= (budget.allowed if has_too_many else len(suspects)) else []
