"""Ruling on each finished batch of an epoch, in the order of delivery, so that rulings repeat."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from .._core import shapes
from .._core.budget import Budget
from .._core.errors import RemoteError, TooManyBadSamples
from .._core.faults import DEADLY_REASONS, FAILURES_BEFORE_SEARCH, Failure
from .._core.jobs import LoaderSpec, Outcome
from .._core.keys import identify
from .._core.pickled_error import PickledError, add_note
from .._core.quarantine import Record
from .._core.tasks import Fatal, Task
from .._core.text import count, duration, show_key
from .._observe.error_notes import fit_to_raise, original_error
from .._observe.incidents import KNOWN, Incidents
from .._observe.loader_state import LoaderState, Substitutions
from .._observe.reporter import NO_KEY, Reporter
from .failures import from_error
from .keyed.partial_outage import PartialOutage
from .keyed.side_jobs import SideJobRunner as SideJobRunner
from .keyed.side_jobs import SideJobs, outcome_of
from .keyed.spares import NoSpares, Spares
from .sampling import spread_keys

_SAMPLES_OF_THE_USUAL_FORM = 16


class Ruling(NamedTuple):
    batch: Any = None
    error: BaseException | None = None
    dropped: bool = False


class Judge:
    def __init__(
        self, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter, budget: Budget, unshuffled: bool
    ) -> None:
        self._options = spec.options
        self._is_stream = spec.is_stream
        self._dataset = spec.dataset
        self._loader_state = loader_state
        self._reporter = reporter
        self._budget = budget
        self._delivered = 0
        self._substitutions = loader_state.substitutions = Substitutions()
        loader_state.epochs += 1
        self.epoch = loader_state.epochs
        self._incidents = Incidents(loader_state, reporter, self.epoch, spec.is_stream, unshuffled)
        self._spares = Spares(spec.dataset, loader_state)
        self._outage = PartialOutage(loader_state, reporter, budget, spec.options.recovery_timeout)
        self._usual_form: dict[str, str] | None = None

    @property
    def side_job_seed(self) -> int:
        return self.epoch << 32 | self._delivered

    def resume(self, delivered: int, spares: list[list[Any]]) -> None:
        self._delivered = delivered
        self._spares.recent.extend(spares)
        if spares:
            self._loader_state.first_good, self._loader_state.latest_good = spares[0][:1], spares[-1][-1:]
            self._loader_state.good_batch = spares[-1]

    def rule(self, task: Task, runner: SideJobRunner) -> Ruling:
        outcome = self._outcome_of(task)
        is_clean = outcome.loaded and not (outcome.error or outcome.failures or outcome.cured or outcome.redrawn)
        if is_clean and not (task.job.avoid or task.job.once or task.redrawn):
            self._budget.seen += len(task.keys)
            return self._deliver(outcome.batch, task.keys)
        side_jobs = SideJobs(task, runner, self._reporter, self._options.recovery_timeout)
        try:
            outcome = self._settle(side_jobs, outcome)
            if outcome.error is not None:
                return Ruling(error=self._error_of(task, outcome))
            return self._rule_on_faults(side_jobs, outcome)
        except NoSpares as lack:
            raise Fatal(self._nothing_loads(task, outcome, lack)) from None

    def finish(self) -> None:
        """The epoch has no more batches."""

    def _outcome_of(self, task: Task) -> Outcome:
        return outcome_of(task, self._reporter, self._options.recovery_timeout)

    def _error_of(self, task: Task, outcome: Outcome) -> BaseException:
        assert outcome.error is not None
        error = fit_to_raise(outcome.error.open(), may_stop=self._options.on_error == "raise")
        if outcome.error_at is not None:
            add_note(error, f"Raised in {self._reporter.origin(task.worker, task.keys[outcome.error_at])}.")
        elif task.keys and not self._is_stream:
            add_note(error, f"Raised in {self._reporter.origin(task.worker)}, for samples {show_key(task.keys)}.")
        else:
            add_note(error, f"Raised in {self._reporter.origin(task.worker)}.")
        return error

    def _deliver(self, batch: Any, good_keys: list[Any]) -> Ruling:
        loader_state = self._loader_state
        loader_state.proven, loader_state.substitutions = (
            True,
            self._substitutions,
        )  # another iterator may have been made
        if good_keys:
            loader_state.latest_good, loader_state.good_batch = good_keys[-1:], good_keys
            if not self._spares.recent:
                loader_state.first_good = good_keys[:1]
            self._spares.recent.append(good_keys)
            loader_state.loaded_keys.add(good_keys)
            loader_state.samples += len(good_keys)
        self._delivered += 1
        loader_state.batches += 1
        return Ruling(batch)

    # Gathering the evidence that a worker lacks

    def _settle(self, side_jobs: SideJobs, outcome: Outcome) -> Outcome:
        """The outcome that stands, once the batch has been made again wherever that could change it."""
        task = side_jobs.task
        if self._options.on_error == "raise" or not task.keys:  # the sampler itself may have raised
            return outcome
        outcome = task.redone or self._second_look(side_jobs, outcome)
        while True:
            if self._outage.is_stale(task) and (outcome.failures or task.job.avoid or outcome.error):
                outcome = self._outage.redo(side_jobs)
            if outcome.forms:
                outcome = self._judge_by_usual_form(side_jobs, outcome)
            if not self._outage.wait(side_jobs, self._charged(task, _failures_of(task, outcome))):
                return outcome

    def _second_look(self, side_jobs: SideJobs, outcome: Outcome) -> Outcome:
        task = side_jobs.task
        if outcome.garbled:
            assert outcome.error is not None
            failure = from_error("error", outcome.error.open())
            outcome = side_jobs.redo("round trip", round_trip=True)
            if not outcome.failures:
                outcome.cured = [(-1, failure)]
        if (
            outcome.unchecked and self._loader_state.known_good_keys
        ):  # an outage, perhaps, before its worker had a witness
            once = set(range(len(task.keys)))
            second = side_jobs.redo("checked", once=once, check_first=True, after_outage=True)
            outcome = second if second.loaded and second.error is None else outcome
        if not outcome.loaded and not task.over_budget and (task.job.unproven or not self._loader_state.proven):
            if not self._loader_state.proven and (len(task.keys) >= FAILURES_BEFORE_SEARCH or not task.job.unproven):
                self._spares.check_that_something_loads(side_jobs)
            if len(_failures_of(task, outcome)) < len(task.keys):  # its worker gave up early
                outcome = side_jobs.redo("whole", once=set(outcome.failures))
        return outcome

    def _judge_by_usual_form(self, side_jobs: SideJobs, outcome: Outcome) -> Outcome:
        """The worker went by the majority of the batch, which may be the odd ones."""
        task = side_jobs.task
        if self._usual_form is None:
            recent = [key for batch in self._spares.recent for key in batch]
            keys = spread_keys(self._dataset, task.keys[0], _SAMPLES_OF_THE_USUAL_FORM)
            keys = keys or recent[:: len(recent) // _SAMPLES_OF_THE_USUAL_FORM + 1]
            keys = [key for key in keys if not self._loader_state.quarantine.holds(key)]
            forms = side_jobs.those_that_load("usual form", keys)[1].forms if keys else {}
            self._usual_form = shapes.usual_form(list(forms.values()))
        odd = shapes.unusual_ones(outcome.forms, self._usual_form)
        accused = outcome.forms.keys() & {*outcome.failures, *dict(outcome.redrawn)}
        if not odd or (outcome.error is None and accused <= odd.keys()):
            return outcome
        second = side_jobs.redo(("by the usual form", task.redone_at), usual_form=self._usual_form)
        return second if second.error is None and second.loaded else outcome

    # Acting on it

    def _rule_on_faults(self, side_jobs: SideJobs, outcome: Outcome) -> Ruling:
        task = side_jobs.task
        failures = _failures_of(task, outcome)
        good_keys = [key for position, key in enumerate(task.keys) if position not in failures]
        stand_ins = {position: task.keys[source] for position, source in outcome.substitutes.items()}
        batch = outcome.batch
        if self._loader_state.proven or outcome.loaded or task.over_budget:
            self._charge(task, failures)
        if not outcome.loaded and (self._options.on_error == "replace" or not self._loader_state.proven):
            is_deadly = any(failure.reason in DEADLY_REASONS for failure in failures.values())
            batch, spare_keys = self._spares.make_batch(side_jobs, self._delivered, self._budget.epoch_size, is_deadly)
            self._charge(task, failures)
            stand_ins = dict(enumerate(spare_keys)) if self._options.on_error == "replace" else {}
        self._budget.seen += len(task.keys)
        self._record(task, failures, stand_ins)
        self._record_cures(task, outcome, failures)
        if not outcome.loaded and not stand_ins:
            return Ruling(dropped=True)
        self._substitutions.add(self._delivered, stand_ins)
        return self._deliver(batch, good_keys if outcome.loaded else [])

    def _charged(self, task: Task, failures: Mapping[int, Failure]) -> dict[int, Failure]:
        """Those that count against `max_bad`."""
        is_accepted = self._loader_state.quarantine.is_accepted
        return {position: failure for position, failure in failures.items() if not is_accepted(task.keys[position])}

    def _charge(self, task: Task, failures: Mapping[int, Failure]) -> None:
        budget, charged = self._budget, self._charged(task, failures)
        self._loader_state.proven |= not task.over_budget
        for position, failure in charged.items():
            budget.charge(identify(task.keys[position]), failure)
        if charged and (task.over_budget or budget.spent > budget.allowed):
            self._record(task, failures, None)
            seen = budget.seen + len(task.keys) * (not self._is_stream)
            raise Fatal(
                self._too_many(
                    f"{count(budget.spent, 'bad sample')} among the {seen} of this epoch so far, "
                    f"and max_bad={self._options.max_bad!r} allows {budget.allowed}"
                )
            )

    def _record(self, task: Task, failures: Mapping[int, Failure], stand_ins: dict[int, Any] | None) -> None:
        """With no `stand_ins`, the batch isn't delivered."""
        budget, loader_state = self._budget, self._loader_state
        lost_before = loader_state.substituted + loader_state.skipped
        self._incidents.record(task, self._delivered, failures, stand_ins)
        accepted = len(failures) - len(self._charged(task, failures))
        budget.lost_draws += max(0, loader_state.substituted + loader_state.skipped - lost_before - accepted)
        if stand_ins is not None and failures and budget.lost_draws > budget.allowed_draws:
            raise Fatal(
                self._too_many(
                    f"{budget.lost_draws} of the {budget.seen} draws of this epoch so far were of bad samples, and "
                    f"max_bad={self._options.max_bad!r} allows {budget.allowed_draws}. The sampler keeps drawing "
                    f"the same {count(budget.spent, 'bad sample')}"
                )
            )

    def _record_cures(self, task: Task, outcome: Outcome, failures: Mapping[int, Failure]) -> None:
        for position, failure in outcome.cured:
            self._incidents.record_cure(task, task.keys[position] if position >= 0 else NO_KEY, failure)
        for position, failure in (*outcome.redrawn, *task.redrawn.items()):
            if position not in failures:
                self._incidents.record_redraw(task, task.keys[position] if position >= 0 else NO_KEY, failure)
        for position in sorted(task.job.once):
            if position not in failures:
                self._incidents.record_healing(task, task.keys[position])

    def _too_many(self, text: str) -> TooManyBadSamples:
        causes = self._budget.causes()
        listed = "".join(f"\n  {number} x {failure.line} {failure.hint}".rstrip() for failure, number in causes[:5])
        if self._outage.waited_in_vain:
            text += (
                f". {self._outage.waited_in_vain} of them had loaded earlier in this run, and did not again in "
                f"{duration(self._options.recovery_timeout)} (recovery_timeout), so part of the storage may be down"
            )
        error = TooManyBadSamples(
            f"{self._reporter.origin()}: {text}. Repair them (loader.health.quarantine lists them), or raise "
            f"max_bad; None is no limit. The commonest causes:{listed}"
        )
        error.__cause__ = causes[0][0].error.open() if causes else None
        return error

    def _nothing_loads(self, task: Task, outcome: Outcome, lack: NoSpares) -> BaseException:
        if lack.error is not None:
            return self._error_of(task, Outcome(error=lack.error))
        position, failure = next(iter(_failures_of(task, outcome).items()))
        return original_error(
            failure,
            f"Raised in {self._reporter.origin(task.worker, task.keys[position])}. All {lack.tried} of the "
            "samples that were tried failed, so none is quarantined: the fault is in the code or the storage.",
        )


def _failures_of(task: Task, outcome: Outcome) -> dict[int, Failure]:
    known = {position: recalled(record) for position, record in task.known.items()}
    return dict(sorted({**known, **outcome.failures, **task.convicted}.items()))


def recalled(record: Record) -> Failure:
    error = RemoteError(f"{record.error}\n{record.traceback}")
    return Failure(record.reason, record.error, record.traceback, record.reason + KNOWN, PickledError(error))
