"""A map-style dataset as a source."""

from __future__ import annotations

from collections import deque
from typing import Any

from ..._faults.blame import Blame, Verdict
from ..._faults.budget import Budget, length_of
from ..._faults.keys import identify
from ..._faults.records import WHOLE_BATCH, Phase
from ..._observe import messages
from ..._observe.loader_state import LoaderState
from ..._observe.reporter import NO_KEY, Reporter
from ..._text import count
from ..answers import Batch, BatchError, Faults, NoGoodSample, Undecided, faults_of
from ..assembly import Packaging
from ..heartbeat import Heartbeat
from ..sampling import EpochSize
from ..source import Circumstances, Source, WorkerPosition
from ..tasks import Task
from .fetcher import KeyFetcher
from .judge import KeyedJudge


class KeyedSource(Source):
    may_wait_for_data = False
    workers_hold_data = False
    has_keys = True

    def make_fetcher(self, heartbeat: Heartbeat, packaging: Packaging) -> KeyFetcher:
        heartbeat.follow(self.spec, has_state_to_lose=False)
        return KeyFetcher(self.spec, heartbeat, packaging)

    def make_judge(self, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any) -> KeyedJudge:
        return KeyedJudge(self.spec, loader_state, reporter, budget, sampler)

    def make_position(self, worker: int, loader_state: LoaderState, reporter: Reporter) -> KeyedPosition:
        return KeyedPosition(self.spec, worker, loader_state, reporter)

    def make_blame(self, loader_state: LoaderState, forked: bool) -> Blame:
        return Blame(loader_state.convictions, loader_state.has_loaded, forked, has_keys=True)

    def epoch_size(self, sampler: Any) -> EpochSize:
        return EpochSize(sampler, self.spec.batched)

    def batches_in_epoch(self, sampler: Any) -> int | None:
        return length_of(sampler)


# A worker's place in a map-style dataset is only its RNG state, since its jobs carry their keys.
#
# So a death costs nothing but the time to redo those jobs, and the question is whether a sample caused it.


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
            task.redrawn = {**task.redrawn, suspect: messages.failure_of(circumstances.death, again=False)}
        elif task is not None and evidence is not None and verdict is Verdict.CONVICT:
            is_again = len(evidence.deaths[suspect]) > 1
            failure = messages.failure_of(evidence.typical_death(suspect), is_again, circumstances.is_forked)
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
                    answer.faults.bad.setdefault(position, messages.failure_of(death, False, is_forked))
        elif not state.good_batch and isinstance(answer, Batch):  # controls for a death before the first delivery
            bad = {*faults_of(answer).bad, *task.job.avoid}
            state.good_batch = [key for position, key in enumerate(task.keys) if position not in bad]


def _suspect_in(circumstances: Circumstances) -> int:
    death = circumstances.death
    return WHOLE_BATCH if death.phase is Phase.BATCH else death.position
