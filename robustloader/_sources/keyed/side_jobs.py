"""Extra jobs that the judge runs out of turn, for evidence or for a substitute batch."""

from __future__ import annotations

from typing import Any, Hashable

from ..._core.answers import Answer, Faults, TrialResult, faults_of
from ..._core.jobs import Purpose
from ..._core.tasks import Task
from ..._observe.reporter import Reporter
from ..judge import SideJobRunner, answer_of


class SideJobs:
    """The side jobs for one task. If `timeout` interrupts the ruling, the same label finds the same job again."""

    def __init__(self, task: Task, runner: SideJobRunner, reporter: Reporter, recovery_timeout: float) -> None:
        self.task = task
        self.runner = runner
        self._reporter = reporter
        self._recovery_timeout = recovery_timeout

    def run(self, label: Hashable, keys: list[Any], **job: Any) -> Answer:
        return self._answer_of(self.runner._run_side_job(self.task, label, keys, **job))

    def redo(self, label: Hashable, **job: Any) -> Answer:
        """Make the task's own batch again. Samples that kill workers meanwhile are convicted in the task too."""
        task = self.task
        again = self.runner._run_side_job(task, label, task.keys, **{"avoid": task.job.avoid, **job})
        task.convicted = {**task.convicted, **again.convicted}
        task.over_budget |= again.over_budget
        task.avoid(again.convicted)
        return self._answer_of(again)

    def try_keys(self, label: Hashable, keys: list[Any]) -> tuple[list[Any], Faults]:
        """Return the keys that load, and the faults found. The samples are never delivered."""
        trial = self.runner._run_side_job(self.task, label, keys, purpose=int(Purpose.TRIAL))
        answer = self._answer_of(trial)
        bad = {*faults_of(answer).bad, *trial.convicted}
        has_run = isinstance(answer, TrialResult)
        return [key for position, key in enumerate(keys) if has_run and position not in bad], faults_of(answer)

    def _answer_of(self, task: Task) -> Answer:
        return answer_of(task, self._reporter, self._recovery_timeout)
