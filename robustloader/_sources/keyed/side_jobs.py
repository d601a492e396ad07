"""Jobs that the judge has done out of turn, for evidence or for a batch to stand in for another."""

from __future__ import annotations

from typing import Any, Hashable, Iterator, Protocol

from ..._core.jobs import Outcome, Purpose
from ..._core.tasks import Fatal, Task
from ..._observe.error_notes import final_error, outage_error
from ..._observe.reporter import Reporter


class SideJobRunner(Protocol):
    """What the judge can ask of the iterator."""

    def _run_side_job(self, task: Task, label: Hashable, keys: list[Any], **job: Any) -> Task:
        """Do a job for these keys out of turn, and wait for it. The same label gives the same job."""

    def _upcoming_batches(self, task: Task) -> Iterator[list[Any]]: ...

    def _next_serial(self) -> int:
        """Every job so far has a lower one."""


def outcome_of(task: Task, reporter: Reporter, recovery_timeout: float) -> Outcome:
    """Raises Fatal if the epoch can't go on."""
    assert task.outcome is not None
    if task.fatal is not None:
        raise Fatal(task.fatal)
    if task.outcome.broken is not None:
        raise Fatal(final_error(task.outcome.broken, reporter.origin(task.worker)))
    if task.outcome.outage is not None:
        raise Fatal(outage_error(task.outcome.outage, reporter.origin(task.worker), recovery_timeout))
    return task.outcome


class SideJobs:
    """For one batch. `timeout` may cut any of them short, and then the ruling on that batch starts again."""

    def __init__(self, task: Task, runner: SideJobRunner, reporter: Reporter, recovery_timeout: float) -> None:
        self.task = task
        self.runner = runner
        self._reporter = reporter
        self._recovery_timeout = recovery_timeout

    def run(self, label: Hashable, keys: list[Any], **job: Any) -> Outcome:
        return self._outcome_of(self.runner._run_side_job(self.task, label, keys, **job))

    def redo(self, label: Hashable, **job: Any) -> Outcome:
        """Make the same batch again. What its samples do to workers meanwhile counts as well."""
        task = self.task
        again = self.runner._run_side_job(task, label, task.keys, **{"avoid": task.job.avoid, **job})
        task.convicted = {**task.convicted, **again.convicted}
        task.over_budget |= again.over_budget
        task.avoid(again.convicted)
        return self._outcome_of(again)

    def those_that_load(self, label: Hashable, keys: list[Any]) -> tuple[list[Any], Outcome]:
        """Of a trial, whose samples are never delivered."""
        trial = self.runner._run_side_job(self.task, label, keys, purpose=int(Purpose.TRIAL))
        outcome = self._outcome_of(trial)
        bad = {*outcome.failures, *trial.convicted}
        has_run = outcome.loaded and outcome.error is None
        return [key for position, key in enumerate(keys) if has_run and position not in bad], outcome

    def _outcome_of(self, task: Task) -> Outcome:
        return outcome_of(task, self._reporter, self._recovery_timeout)
