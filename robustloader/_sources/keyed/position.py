"""A worker's place in a map-style dataset is only its RNG state, since its jobs carry their keys.

So a death costs nothing but the time to redo those jobs, and the question is whether a sample caused it.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from ..._core.answers import Batch, BatchError, Faults, NoGoodSample, TrialResult, faults_of
from ..._core.blame import Blame, Evidence, Verdict
from ..._core.jobs import Job, Purpose
from ..._core.tasks import Task
from ..._faults.keys import identify
from ..._faults.records import WHOLE_BATCH, Death, Failure, Phase
from ..._observe import death_messages
from ..._observe.reporter import NO_KEY
from ..._text import count
from ..failures import chain_of
from ..interface import Circumstances, WorkerPosition
from .spread import keys_elsewhere


class KeyedPosition(WorkerPosition):
    def key_at(self, task: Task, position: int) -> Any:
        return task.keys[position]

    def weigh(self, circumstances: Circumstances, blame: Blame) -> Verdict:
        death, task, key, _ = circumstances
        # `passed` is stale if it exceeds `position`: it was written for the previous batch.
        if task is not None and death.phase is Phase.LOADING and 0 < death.passed <= death.position:
            self._note_good_key(task.keys[death.passed - 1])
        can_try_elsewhere = task is not None and not blame.any_batch_done and bool(self._keys_elsewhere(task, blame))
        return blame.judge(death, circumstances.evidence, None if key is NO_KEY else identify(key), can_try_elsewhere)

    def act_on(self, verdict: Verdict, circumstances: Circumstances, pending: deque[Task], blame: Blame) -> str:
        death, task = circumstances.cause_of(verdict), circumstances.task
        if task is not None and verdict is Verdict.CONVICT:
            self._convict(task, death, blame)
        elif task is not None and verdict is Verdict.REDRAW:
            position = WHOLE_BATCH if death.phase is Phase.BATCH else death.position
            task.redrawn = {**task.redrawn, position: death_messages.failure_of(death, again=False)}
        elif task is not None and verdict is Verdict.TRY_ELSEWHERE:
            if _is_trial(task):
                pending.popleft()
            if keys := self._keys_elsewhere(task, blame):
                pending.appendleft(_trial_of(keys, task, blame, Evidence(is_trial=True, check_first=True)))
        redone = sum(each.job.serial >= 0 and each.answer is None for each in pending)
        return f"Restarted; {count(redone, 'batch', 'batches')} redone, none lost."

    def _convict(self, task: Task, death: Death, blame: Blame) -> None:
        failure = death_messages.failure_of(death)
        if self._spec.options.rules.raises:
            task.answer = BatchError(failure.error, death.position)
            return
        task.convicted = {**task.convicted, death.position: failure}
        task.avoid([death.position])
        task.redrawn = {at: each for at, each in task.redrawn.items() if at != death.position}
        has_loaded = self._loader_state.has_loaded or blame.anything_loaded
        if has_loaded and len(task.convicted) > task.budget.allowed:  # each further one would cost more workers
            task.over_budget, task.answer = True, NoGoodSample(Faults())

    def _keys_elsewhere(self, task: Task, blame: Blame) -> list[Any]:
        return keys_elsewhere(self._spec.dataset, task.keys[0], blame.trials, len(task.keys)) if task.keys else []

    def note_answer(self, task: Task) -> None:
        """Note good keys early, so that one is known before the first batch is delivered."""
        state, answer = self._loader_state, task.answer
        if state.good_batch or not isinstance(answer, (Batch, TrialResult)) or task.job.purpose == Purpose.AWAIT:
            return
        bad = {*faults_of(answer).bad, *task.job.avoid}
        if good := [key for position, key in enumerate(task.keys) if position not in bad]:
            self._note_good_key(good[0])
            if task.job.purpose == Purpose.BATCH:
                state.good_batch = good
            state.has_loaded |= _is_trial(task)

    def _note_good_key(self, key: Any) -> None:
        self._loader_state.latest_good = self._loader_state.latest_good or [key]

    def second_opinion(self, task: Task, failure: Failure, blame: Blame) -> Task | None:
        """No trial for an OSError: the other worker might succeed only because it has the files open already."""
        if failure.reason != "error" or any(isinstance(each, OSError) for each in chain_of(failure.error.open())):
            return None
        return _trial_of(task.keys[:2], task, blame, None)


def _is_trial(task: Task) -> bool:
    return task.evidence is not None and task.evidence.is_trial


def _trial_of(keys: list[Any], like: Task, blame: Blame, evidence: Evidence | None) -> Task:
    """A task that the iterator doesn't wait for. Its serial is negative, so as not to collide with the iterator's."""
    blame.trials += 1
    serial = -1 - blame.trials
    trial = Task(Job(serial, like.job.epoch, side_seed=serial, purpose=int(Purpose.TRIAL)), keys, keys, like.budget)
    trial.evidence = evidence
    return trial
