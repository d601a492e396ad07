"""A worker's place in a map-style dataset is only its RNG state, since its jobs carry their keys.

So a death costs nothing but the time to redo those jobs, and the question is whether a sample caused it.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from ..._core.answers import Batch, BatchError, Faults, NoGoodSample, Undecided, faults_of
from ..._core.blame import Blame, Verdict
from ..._core.tasks import Task
from ..._faults.keys import identify
from ..._faults.records import WHOLE_BATCH, Phase
from ..._observe import death_messages
from ..._observe.reporter import NO_KEY
from ..._text import count
from ..interface import Circumstances, WorkerPosition


class KeyedPosition(WorkerPosition):
    def key_at(self, task: Task, position: int) -> Any:
        return task.keys[position]

    def known(self) -> dict[str, Any]:
        return {"good_batch": self._loader_state.good_batch, "landmark": self.saved.landmark}

    def weigh(self, circumstances: Circumstances, blame: Blame) -> Verdict:
        death, task, key, _, _ = circumstances
        if death.phase is Phase.CONTROL and death.reason == "crash":
            self.saved.landmark = None  # that sample may be the one that now crashes
        suspect = _suspect_in(circumstances)
        is_quarantined = task is not None and suspect in task.job.once
        return blame.judge(
            death, circumstances.evidence, suspect, None if key is NO_KEY else identify(key), is_quarantined
        )

    def act_on(self, verdict: Verdict, circumstances: Circumstances, pending: deque[Task]) -> str:
        task, evidence, suspect = circumstances.task, circumstances.evidence, _suspect_in(circumstances)
        if task is not None and verdict is Verdict.REDRAW:
            task.redrawn = {**task.redrawn, suspect: death_messages.failure_of(circumstances.death, again=False)}
        elif task is not None and evidence is not None and verdict is Verdict.CONVICT:
            is_again = len(evidence.deaths[suspect]) > 1
            failure = death_messages.failure_of(evidence.typical_death(suspect), is_again, circumstances.is_forked)
            task.redrawn = {at: each for at, each in task.redrawn.items() if at != suspect}
            if self._spec.options.rules.raises or suspect == WHOLE_BATCH:
                task.answer = BatchError(failure.error, None if suspect == WHOLE_BATCH else suspect)
            else:
                task.convicted = {**task.convicted, suspect: failure}
                task.avoid([suspect])
                if len(task.convicted) > task.budget.allowed:  # each further one would cost more workers
                    task.over_budget, task.answer = True, NoGoodSample(Faults())
        redone = sum(each.answer is None for each in pending)
        return f"Restarted; {count(redone, 'batch', 'batches')} redone, none lost."

    def note_answer(self, task: Task, is_forked: bool) -> None:
        state, answer = self._loader_state, task.answer
        if type(answer) is Undecided and task.evidence is not None:
            for position in range(len(task.keys)):
                if position in task.evidence.deaths:
                    death = task.evidence.typical_death(position)
                    answer.faults.bad.setdefault(position, death_messages.failure_of(death, False, is_forked))
        elif not state.good_batch and isinstance(answer, Batch):  # controls for a death before the first delivery
            bad = {*faults_of(answer).bad, *task.job.avoid}
            state.good_batch = [key for position, key in enumerate(task.keys) if position not in bad]


def _suspect_in(circumstances: Circumstances) -> int:
    death = circumstances.death
    return WHOLE_BATCH if death.phase is Phase.BATCH else death.position
