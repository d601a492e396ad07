"""Deciding what `next()` does with each answer. Decisions are made in delivery order, so that runs are repeatable.

This is the part that both kinds of dataset share: delivering, counting against `max_bad`, and recording.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Hashable, Iterator, Mapping, Protocol

from .._faults.batch_rules import Ruling
from .._faults.blame import Evidence
from .._faults.budget import Budget
from .._faults.errors import RemoteError, TooManyBadSamples
from .._faults.keys import identify
from .._faults.pickled_error import PickledError, add_note
from .._faults.quarantine import Record
from .._faults.records import Failure
from .._observe.loader_state import LoaderState, Substitutions
from .._observe.messages import final_error, fit_to_raise, outage_error
from .._observe.reporter import NO_KEY, Reporter
from .._text import count
from .answers import Answer, BatchError, FatalError, Faults, OutageTimedOut, WorkerFailed
from .incidents import KNOWN, Incidents
from .inference import is_unshuffled, refusal, sign_of_inference
from .spec import LoaderSpec
from .tasks import Fatal, Task


class SideJobRunner(Protocol):
    """What a judge can ask of the iterator."""

    def _run_side_job(
        self, task: Task, label: Hashable, keys: list[Any], evidence: Evidence | None, **job: Any
    ) -> Task:
        """Run a side job for these keys, and wait for it. A repeated label returns the earlier job."""

    def _later_tasks(self, task: Task) -> Iterator[Task]:
        """The tasks after this one, each once it has its answer. They are drawn from the sampler as they are needed."""

    def _copy_of_batch(self, task: Task) -> Any:
        """For a later task that has been answered with a batch."""


def answer_of(task: Task, reporter: Reporter, recovery_timeout: float) -> Answer:
    """Raises Fatal if the answer ends the epoch."""
    answer = task.answer
    assert answer is not None
    if isinstance(answer, WorkerFailed):
        raise Fatal(answer.error)
    if isinstance(answer, FatalError):
        raise Fatal(final_error(answer.error, reporter.origin(task.worker)))
    if isinstance(answer, OutageTimedOut):
        raise Fatal(outage_error(answer.failure, reporter.origin(task.worker), recovery_timeout))
    return answer


class Judge(ABC):
    """Rules on the answers of one epoch."""

    def __init__(
        self, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter, budget: Budget, sampler: Any
    ) -> None:
        self._options = spec.options
        self._rules = spec.options.rules
        self._loader_state = loader_state
        self._reporter = reporter
        self._budget = budget
        self._dataset, self._sampler = spec.dataset, sampler
        self._delivered = 0
        self._redrawn: Failure | None = None  # the latest that a new draw cured
        self._substitutions = loader_state.substitutions = Substitutions()
        loader_state.epochs += 1
        self.epoch = loader_state.epochs
        self._incidents = Incidents(loader_state, reporter, self.epoch, is_unshuffled(sampler))

    @property
    def side_job_seed(self) -> int:
        return self.epoch << 32 | self._delivered

    def resume(self, delivered: int, recent_keys: list[list[Any]]) -> None:
        """Go on from a saved state. `recent_keys` has the good keys of the last few batches."""
        self._delivered = delivered

    def prepare(self, task: Task) -> None:  # noqa: B027
        """Called before the task goes to a worker."""

    @abstractmethod
    def rule(self, task: Task, runner: SideJobRunner) -> Ruling:
        """Raises Fatal if the epoch can't go on. If `timeout` interrupts this method, it is called again."""

    def finish(self) -> None:  # noqa: B027
        """The epoch has no more batches. May raise Fatal."""

    def _answer_of(self, task: Task) -> Answer:
        return answer_of(task, self._reporter, self._options.recovery_timeout)

    def _to_raise(self, answer: BatchError, origin: str) -> BaseException:
        error = fit_to_raise(answer.error.open(), may_stop=self._rules.raises)
        add_note(error, f"Raised in {origin}.")
        return error

    def _refusal(
        self, task: Task, failures: Mapping[int, Failure], has_stand_ins: bool = False
    ) -> BaseException | None:
        """The error to raise in place of this batch, if it is for inference and would have substitutes."""
        if not (self._rules.raises_in_inference and (failures or has_stand_ins)):
            return None
        sign = sign_of_inference(self._dataset, self._sampler, self._loader_state.recent_keys, task.keys)
        bad = [(task.keys[position], failure) for position, failure in sorted(failures.items())]
        return refusal(self._reporter.origin(task.worker, bad[0][0] if bad else NO_KEY), bad, sign) if sign else None

    def _deliver(self, batch: Any) -> Ruling:
        state = self._loader_state
        state.has_loaded, state.substitutions = True, self._substitutions  # another iterator may have been made since
        if not state.batches:
            LoaderState.any_has_delivered = True
        self._delivered += 1
        state.batches += 1
        return Ruling(batch)

    def _charged(self, task: Task, failures: Mapping[int, Failure]) -> dict[int, Failure]:
        """The failures that count against `max_bad`."""
        is_accepted = self._loader_state.quarantine.is_accepted
        return {position: failure for position, failure in failures.items() if not is_accepted(task.keys[position])}

    def _charge(self, task: Task, failures: Mapping[int, Failure], seen: int) -> None:
        """Count the failures, and raise Fatal if they exceed `max_bad`. `seen` includes this task's samples."""
        budget, charged = self._budget, self._charged(task, failures)
        for position, failure in charged.items():
            budget.charge(identify(task.keys[position]), failure)
        if charged and (task.over_budget or budget.spent > budget.allowed):
            self._record(task, failures, None)
            text = (
                f"{count(budget.spent, 'bad sample')} among the {seen} of this epoch so far, "
                f"and max_bad={self._options.max_bad!r} allows {budget.allowed}"
            )
            raise Fatal(self._too_many(text))

    def _is_keyed_by_position(self, failure: Failure) -> bool:
        """Whether the sample's key is a stream position, which means nothing in another epoch and so isn't saved."""
        return False

    def _record(self, task: Task, failures: Mapping[int, Failure], stand_ins: dict[int, Any] | None) -> None:
        """`stand_ins` is None if the batch isn't delivered. Raises Fatal if too many draws were of bad samples."""
        budget, state = self._budget, self._loader_state
        for failure in failures.values():
            if failure.waited is not None:
                state.patience = state.patience.after_failed_wait(*failure.waited)
        budget.lost_draws += self._incidents.record(
            task, self._delivered, failures, stand_ins, self._is_keyed_by_position
        )
        if stand_ins is not None and failures:
            self._check_lost_draws()

    def _check_lost_draws(self) -> None:
        budget = self._budget
        if budget.lost_draws + budget.redraws <= budget.allowed_draws:
            return
        allowed = f"max_bad={self._options.max_bad!r} allows {budget.allowed_draws}"
        if budget.lost_draws > budget.redraws or self._redrawn is None:
            text = (
                f"{budget.lost_draws + budget.redraws} of the {budget.seen} draws of this epoch so far were of bad "
                f"samples, and {allowed}. The sampler keeps drawing the same {count(budget.spent, 'bad sample')}"
            )
            raise Fatal(self._too_many(text))
        error = TooManyBadSamples(
            f"{self._reporter.origin()}: {budget.redraws} of the {budget.seen} samples of this epoch so far loaded "
            f"only with new random numbers, and {allowed}. That skews the augmentation, so repair the random "
            f"transform, or raise max_bad; None is no limit. The latest failure: {self._redrawn.summary}"
        )
        error.__cause__ = self._redrawn.error.open()
        raise Fatal(error)

    def _record_redraw(self, task: Task, key: Any, failure: Failure) -> None:
        self._incidents.record_redraw(task, key, failure)
        self._budget.redraws, self._redrawn = self._budget.redraws + 1, failure
        self._check_lost_draws()

    def _record_cures(self, task: Task, faults: Faults, failures: Mapping[int, Failure]) -> None:
        for position, failure in faults.cured:
            self._incidents.record_cure(task, task.keys[position] if position >= 0 else NO_KEY, failure)
        for position, failure in (*faults.redrawn, *task.redrawn.items()):
            if position not in failures:
                self._record_redraw(task, task.keys[position] if position >= 0 else NO_KEY, failure)
        for position in sorted(task.job.once):
            if position not in failures:
                self._incidents.record_healing(task, task.keys[position])
        if faults.inexact:
            self._incidents.record_inexact(task, faults.inexact)

    def _too_many(self, text: str) -> TooManyBadSamples:
        causes = self._budget.causes()
        listed = "".join(f"\n  {number} x {failure.line} {failure.hint}".rstrip() for failure, number in causes[:5])
        error = TooManyBadSamples(
            f"{self._reporter.origin()}: {text}. Repair them (loader.health.quarantine lists them), or raise "
            f"max_bad; None is no limit. The commonest causes:{listed}"
        )
        error.__cause__ = causes[0][0].error.open() if causes else None
        return error


def recalled(record: Record) -> Failure:
    """The failure of a quarantined sample that was not loaded this time."""
    error = RemoteError(f"{record.error}\n{record.traceback}")
    return Failure(record.reason, record.error, record.traceback, record.reason + KNOWN, PickledError(error))
