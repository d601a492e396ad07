"""Ruling on each finished batch of an epoch, in the order of delivery, so that rulings repeat."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from .._carrier import Carrier, add_note
from .._errors import RemoteError, TooManyBadSamples
from .._fetch.failures import from_error
from .._fetch.jobs import Outcome, Recipe
from .._policy import majority
from .._policy.budget import Budget
from .._policy.faults import DEADLY_REASONS, HOPELESS_KEYS, Failure
from .._policy.keys import identify
from .._policy.quarantine import Record
from .._text import count, duration, show_key
from .asides import Asides, outcome_of
from .asides import Errands as Errands
from .incidents import KNOWN, Incidents
from .ledger import Ledger, Substitutions
from .partial_outage import PartialOutage
from .raising import fit_to_raise, original_error
from .reporter import NO_KEY, Reporter
from .sampling import spread_keys
from .spares import NoSpares, Spares
from .tasks import Fatal, Task

_SAMPLES_OF_THE_USUAL_FORM = 16


class Ruling(NamedTuple):
    batch: Any = None
    error: BaseException | None = None
    dropped: bool = False


class Judge:
    def __init__(self, recipe: Recipe, ledger: Ledger, reporter: Reporter, budget: Budget, unshuffled: bool) -> None:
        self._options = recipe.options
        self._is_stream = recipe.is_stream
        self._dataset = recipe.dataset
        self._ledger = ledger
        self._reporter = reporter
        self._budget = budget
        self._delivered = 0
        self._substitutions = ledger.substitutions = Substitutions()
        ledger.epochs += 1
        self.epoch = ledger.epochs
        self._incidents = Incidents(ledger, reporter, self.epoch, recipe.is_stream, unshuffled)
        self._spares = Spares(recipe.dataset, ledger)
        self._outage = PartialOutage(ledger, reporter, budget, recipe.options.recovery_timeout)
        self._usual_form: dict[str, str] | None = None

    @property
    def seed_for_aside(self) -> int:
        return self.epoch << 32 | self._delivered

    def resume(self, delivered: int, spares: list[list[Any]]) -> None:
        self._delivered = delivered
        self._spares.recent.extend(spares)
        if spares:
            self._ledger.first_good, self._ledger.latest_good = spares[0][:1], spares[-1][-1:]
            self._ledger.good_batch = spares[-1]

    def rule(self, task: Task, errands: Errands) -> Ruling:
        outcome = self._outcome_of(task)
        is_clean = outcome.loaded and not (outcome.error or outcome.failures or outcome.cured or outcome.redrawn)
        if is_clean and not (task.job.avoid or task.job.once or task.redrawn):
            self._budget.seen += len(task.keys)
            return self._deliver(outcome.batch, task.keys)
        asides = Asides(task, errands, self._reporter, self._options.recovery_timeout)
        try:
            outcome = self._settle(asides, outcome)
            if outcome.error is not None:
                return Ruling(error=self._error_of(task, outcome))
            return self._rule_on_faults(asides, outcome)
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
        ledger = self._ledger
        ledger.proven, ledger.substitutions = True, self._substitutions  # another iterator may have been made
        if good_keys:
            ledger.latest_good, ledger.good_batch = good_keys[-1:], good_keys
            if not self._spares.recent:
                ledger.first_good = good_keys[:1]
            self._spares.recent.append(good_keys)
            ledger.loaded_keys.add(good_keys)
            ledger.samples += len(good_keys)
        self._delivered += 1
        ledger.batches += 1
        return Ruling(batch)

    # Gathering the evidence that a worker lacks

    def _settle(self, asides: Asides, outcome: Outcome) -> Outcome:
        """The outcome that stands, once the batch has been made again wherever that could change it."""
        task = asides.task
        if self._options.on_error == "raise" or not task.keys:  # the sampler itself may have raised
            return outcome
        outcome = task.redone or self._second_look(asides, outcome)
        while True:
            if self._outage.is_stale(task) and (outcome.failures or task.job.avoid or outcome.error):
                outcome = self._outage.redo(asides)
            if outcome.forms:
                outcome = self._judge_by_usual_form(asides, outcome)
            if not self._outage.wait(asides, self._charged(task, _failures_of(task, outcome))):
                return outcome

    def _second_look(self, asides: Asides, outcome: Outcome) -> Outcome:
        task = asides.task
        if outcome.garbled:
            assert outcome.error is not None
            failure = from_error("error", outcome.error.open())
            outcome = asides.redo("round trip", round_trip=True)
            if not outcome.failures:
                outcome.cured = [(-1, failure)]
        if outcome.unchecked and self._ledger.witnesses:  # an outage, perhaps, before its worker had a witness
            once = set(range(len(task.keys)))
            second = asides.redo("checked", once=once, check_first=True, after_outage=True)
            outcome = second if second.loaded and second.error is None else outcome
        if not outcome.loaded and not task.over_budget and (task.job.unproven or not self._ledger.proven):
            if not self._ledger.proven and (len(task.keys) >= HOPELESS_KEYS or not task.job.unproven):
                self._spares.check_that_something_loads(asides)
            if len(_failures_of(task, outcome)) < len(task.keys):  # its worker gave up early
                outcome = asides.redo("whole", once=set(outcome.failures))
        return outcome

    def _judge_by_usual_form(self, asides: Asides, outcome: Outcome) -> Outcome:
        """The worker went by the majority of the batch, which may be the odd ones."""
        task = asides.task
        if self._usual_form is None:
            recent = [key for batch in self._spares.recent for key in batch]
            keys = spread_keys(self._dataset, task.keys[0], _SAMPLES_OF_THE_USUAL_FORM)
            keys = keys or recent[:: len(recent) // _SAMPLES_OF_THE_USUAL_FORM + 1]
            keys = [key for key in keys if not self._ledger.quarantine.holds(key)]
            forms = asides.those_that_load("usual form", keys)[1].forms if keys else {}
            self._usual_form = majority.usual_form(list(forms.values()))
        odd = majority.unusual_ones(outcome.forms, self._usual_form)
        accused = outcome.forms.keys() & {*outcome.failures, *dict(outcome.redrawn)}
        if not odd or (outcome.error is None and accused <= odd.keys()):
            return outcome
        second = asides.redo(("by the usual form", task.redone_at), usual_form=self._usual_form)
        return second if second.error is None and second.loaded else outcome

    # Acting on it

    def _rule_on_faults(self, asides: Asides, outcome: Outcome) -> Ruling:
        task = asides.task
        failures = _failures_of(task, outcome)
        good_keys = [key for position, key in enumerate(task.keys) if position not in failures]
        stand_ins = {position: task.keys[source] for position, source in outcome.substitutes.items()}
        batch = outcome.batch
        if self._ledger.proven or outcome.loaded or task.over_budget:
            self._charge(task, failures)
        if not outcome.loaded and (self._options.on_error == "replace" or not self._ledger.proven):
            is_deadly = any(failure.reason in DEADLY_REASONS for failure in failures.values())
            batch, spare_keys = self._spares.make_batch(asides, self._delivered, self._budget.epoch_size, is_deadly)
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
        is_accepted = self._ledger.quarantine.is_accepted
        return {position: failure for position, failure in failures.items() if not is_accepted(task.keys[position])}

    def _charge(self, task: Task, failures: Mapping[int, Failure]) -> None:
        budget, charged = self._budget, self._charged(task, failures)
        self._ledger.proven |= not task.over_budget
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
        budget, ledger = self._budget, self._ledger
        lost_before = ledger.substituted + ledger.skipped
        self._incidents.record(task, self._delivered, failures, stand_ins)
        accepted = len(failures) - len(self._charged(task, failures))
        budget.lost_draws += max(0, ledger.substituted + ledger.skipped - lost_before - accepted)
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
    return Failure(record.reason, record.error, record.traceback, record.reason + KNOWN, Carrier(error))
