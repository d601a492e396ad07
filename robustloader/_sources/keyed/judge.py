"""Deciding on a map-style dataset's batches, with the evidence that a single worker lacks."""

from __future__ import annotations

import time
from typing import Any

from ..._core import shapes
from ..._core.answers import (
    Answer,
    Batch,
    BatchError,
    NoGoodSample,
    Unreadable,
    as_flawed,
    faults_of,
)
from ..._core.batch_rules import Ruling
from ..._core.tasks import Fatal, Task
from ..._faults.budget import Budget
from ..._faults.errors import TooManyBadSamples
from ..._faults.records import DEADLY_REASONS, FAILURES_BEFORE_SEARCH, WHOLE_BATCH, Failure
from ..._observe.error_notes import original_error
from ..._observe.loader_state import LoaderState, RecentKeys
from ..._observe.reporter import Reporter
from ..._text import duration, show_key
from ..failures import from_error
from ..judge import Judge, SideJobRunner, recalled
from ..spec import LoaderSpec
from .partial_outage import PartialOutage
from .side_jobs import SideJobs
from .spares import NoSpares, Spares
from .spread import spread_keys

_SAMPLES_OF_THE_USUAL_FORM = 16


class KeyedJudge(Judge):
    def __init__(
        self, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any
    ) -> None:
        super().__init__(spec, loader_state, reporter, budget, sampler)
        self._dataset = spec.dataset
        self._has_workers = spec.workers > 0
        self._spares = Spares(spec.dataset, loader_state)
        self._outage = PartialOutage(loader_state, reporter, budget, spec.options.recovery_timeout)
        self._recent_keys = loader_state.recent_keys = RecentKeys()
        self._usual_form: dict[str, str] | None = None

    def resume(self, delivered: int, recent_keys: list[list[Any]]) -> None:
        super().resume(delivered, recent_keys)
        self._spares.recent.extend(recent_keys)
        if recent_keys:
            state = self._loader_state
            state.first_good, state.latest_good = recent_keys[0][:1], recent_keys[-1][-1:]
            state.good_batch = recent_keys[-1]

    def prepare(self, task: Task) -> None:
        quarantine = self._loader_state.quarantine
        if quarantine and not self._rules.raises:
            known, once = quarantine.screen(task.keys, self.epoch, time.monotonic(), self._has_workers)
            if known or once:
                task.known, task.job = known, task.job._replace(avoid=set(known), once=once)

    def rule(self, task: Task, runner: SideJobRunner) -> Ruling:
        answer = task.answer
        if type(answer) is Batch and not (task.job.once or task.redrawn):
            self._budget.seen += len(task.keys)
            return self._deliver_keys(answer.content, task.keys, task.keys)
        answer = self._answer_of(task)
        side_jobs = SideJobs(task, runner, self._reporter, self._options.recovery_timeout)
        try:
            if task.keys and not self._rules.raises:  # with no keys, the sampler itself has raised
                answer = self._settle(side_jobs, answer)
            if isinstance(answer, BatchError):
                return Ruling(error=self._error_of(task, answer))
            return self._rule_on_faults(side_jobs, answer)
        except NoSpares as lack:
            raise Fatal(self._nothing_loads(task, answer, lack)) from None

    def _error_of(self, task: Task, answer: BatchError) -> BaseException:
        if answer.position is not None:
            return self._to_raise(answer, self._reporter.origin(task.worker, task.keys[answer.position]))
        samples = f", for samples {show_key(task.keys)}" if task.keys else ""
        return self._to_raise(answer, self._reporter.origin(task.worker) + samples)

    def _deliver_keys(self, batch: Any, keys: list[Any], good_keys: list[Any]) -> Ruling:
        """`keys` are those of the samples in the batch, substitutes included."""
        state = self._loader_state
        state.recent_keys = self._recent_keys  # another iterator may have been made since
        self._recent_keys.add(self._delivered, keys)
        if good_keys:
            state.latest_good, state.good_batch = good_keys[-1:], good_keys
            if not self._spares.recent:
                state.first_good = good_keys[:1]
            self._spares.recent.append(good_keys)
            state.loaded_keys.add(good_keys)
            state.samples += len(good_keys)
        return self._deliver(batch)

    # Gathering evidence

    def _settle(self, side_jobs: SideJobs, answer: Answer) -> Answer:
        """The final answer, after redoing the batch wherever that could change it."""
        task = side_jobs.task
        answer = task.redone or self._check_again(side_jobs, answer)
        while True:
            has_failures = faults_of(answer).bad or task.job.avoid or isinstance(answer, BatchError)
            if task.awaits_redo or (has_failures and self._outage.is_stale(task)):
                answer = self._outage.redo(side_jobs)
            if faults_of(answer).forms:
                answer = self._judge_by_usual_form(side_jobs, answer)
            if not self._outage.wait(side_jobs, self._charged(task, _failures_of(task, answer))):
                return answer

    def _check_again(self, side_jobs: SideJobs, answer: Answer) -> Answer:
        """Redo the batch if the worker could not be sure of its answer."""
        task, state = side_jobs.task, self._loader_state
        if isinstance(answer, Unreadable):
            failure = from_error("error", answer.error.open())
            answer = side_jobs.redo("round trip", round_trip=True)
            if isinstance(answer, Batch) and not faults_of(answer).bad:
                answer = as_flawed(answer)
                answer.faults.cured = [(WHOLE_BATCH, failure)]
        if isinstance(answer, (NoGoodSample, BatchError)) and answer.unchecked and state.known_good_keys:
            second = side_jobs.redo("checked", once=set(range(len(task.keys))), check_first=True, after_outage=True)
            answer = second if isinstance(second, Batch) else answer
        if (
            isinstance(answer, NoGoodSample)
            and not task.over_budget
            and (task.job.is_first_batch or not state.has_loaded)
        ):
            if not state.has_loaded and (len(task.keys) >= FAILURES_BEFORE_SEARCH or not task.job.is_first_batch):
                self._spares.check_that_something_loads(side_jobs)
            if len(_failures_of(task, answer)) < len(task.keys):  # the worker gave up early
                answer = side_jobs.redo("whole", once=set(answer.faults.bad))
        return answer

    def _judge_by_usual_form(self, side_jobs: SideJobs, answer: Answer) -> Answer:
        """The worker blamed the batch's minority, but the majority may be what differs from the rest of the dataset."""
        task, faults = side_jobs.task, faults_of(answer)
        odd = shapes.unusual_ones(faults.forms, self._find_usual_form(side_jobs))
        accused = faults.forms.keys() & {*faults.bad, *dict(faults.redrawn)}
        if not odd or (not isinstance(answer, BatchError) and accused <= odd.keys()):
            return answer
        second = side_jobs.redo(("by the usual form", task.redone_at), usual_form=self._usual_form)
        return second if isinstance(second, Batch) else answer

    def _find_usual_form(self, side_jobs: SideJobs) -> dict[str, str]:
        if self._usual_form is None:
            recent = [key for batch in self._spares.recent for key in batch]
            keys = spread_keys(self._dataset, side_jobs.task.keys[0], _SAMPLES_OF_THE_USUAL_FORM)
            keys = keys or recent[:: len(recent) // _SAMPLES_OF_THE_USUAL_FORM + 1]
            keys = [key for key in keys if not self._loader_state.quarantine.holds(key)]
            forms = side_jobs.try_keys("usual form", keys)[1].forms if keys else {}
            self._usual_form = shapes.usual_form(list(forms.values()))
        return self._usual_form

    # Acting on the evidence

    def _rule_on_faults(self, side_jobs: SideJobs, answer: Answer) -> Ruling:
        task, has_loaded = side_jobs.task, self._loader_state.has_loaded
        failures, seen = _failures_of(task, answer), self._budget.seen + len(task.keys)
        if (error := self._refusal(task, failures)) is not None:
            return Ruling(error=error)
        batch, good_keys, stand_ins = None, [], {}
        if has_loaded or isinstance(answer, Batch) or task.over_budget:
            self._charge(task, failures, seen)
        if isinstance(answer, Batch):
            batch = answer.content
            good_keys = [key for position, key in enumerate(task.keys) if position not in failures]
            stand_ins = {position: task.keys[source] for position, source in as_flawed(answer).substitutes.items()}
        elif self._rules.needs_spares(has_loaded):
            is_deadly = any(failure.reason in DEADLY_REASONS for failure in failures.values())
            batch, spare_keys = self._spares.make_batch(side_jobs, self._delivered, self._budget.epoch_size, is_deadly)
            self._charge(task, failures, seen)
            stand_ins = dict(enumerate(spare_keys)) if self._rules.replaces else {}
        self._budget.seen = seen
        self._record(task, failures, stand_ins)
        self._record_cures(task, faults_of(answer), failures)
        if not isinstance(answer, Batch) and not stand_ins:
            return Ruling(dropped=True)
        self._substitutions.add(self._delivered, stand_ins)
        keys = [stand_ins.get(at, key) for at, key in enumerate(task.keys) if at in stand_ins or at not in failures]
        return self._deliver_keys(batch, keys, good_keys)

    def _too_many(self, text: str) -> TooManyBadSamples:
        if self._outage.waited_in_vain:
            text += (
                f". {self._outage.waited_in_vain} of them had loaded earlier in this run, and did not again in "
                f"{duration(self._options.recovery_timeout)} (recovery_timeout), so part of the storage may be down"
            )
        elif self._outage.kept_relapsing:
            text += (
                f". {self._outage.kept_relapsing} of them had loaded earlier in this run and now fail on and off, "
                "so part of the storage may be unreliable"
            )
        return super()._too_many(text)

    def _nothing_loads(self, task: Task, answer: Answer, lack: NoSpares) -> BaseException:
        if lack.error is not None:
            return self._error_of(task, BatchError(lack.error))
        position, failure = next(iter(_failures_of(task, answer).items()))
        return original_error(
            failure,
            f"Raised in {self._reporter.origin(task.worker, task.keys[position])}. All {lack.tried} of the "
            "samples that were tried failed, so none is quarantined: the fault is in the code or the storage.",
        )


def _failures_of(task: Task, answer: Answer) -> dict[int, Failure]:
    known = {position: recalled(record) for position, record in task.known.items()}
    return dict(sorted({**known, **faults_of(answer).bad, **task.convicted}.items()))
