"""Ruling on each finished batch of an epoch, in the order of delivery, so that rulings repeat."""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from typing import Any, Hashable, Iterator, NamedTuple, Protocol

from .._carrier import Carrier, add_note
from .._errors import RemoteError, TooManyBadSamples
from .._fetch.failures import from_error
from .._fetch.jobs import Outcome, Recipe
from .._policy.budget import Budget
from .._policy.faults import HOPELESS_KEYS, Failure
from .._policy.keys import identify
from .._policy.quarantine import Record
from .._text import count, show_key
from .ledger import Ledger, Substitutions
from .raising import final_error, fit_to_raise, original_error, outage_error
from .reporter import NO_KEY, Reporter
from .tasks import Fatal, Task

_KNOWN = ", known"  # ends the kind of a failure that is recalled, not met
_SPARE_BATCHES = 8
_FURTHEST_LOOK_AHEAD = 4096  # keys; a sampler can be endless


class Ruling(NamedTuple):
    batch: Any = None
    error: BaseException | None = None
    dropped: bool = False


class Errands(Protocol):
    """What the judge can ask of the iterator."""

    def _run_aside(self, task: Task, number: int, keys: list[Any], **job: Any) -> Task:
        """Make a batch of these keys out of turn, and wait for it."""

    def _upcoming_batches(self, task: Task) -> Iterator[list[Any]]: ...


class Judge:
    NEIGHBOUR: Any = object()  # in place of the key of a substitute that has none

    def __init__(self, recipe: Recipe, ledger: Ledger, reporter: Reporter, budget: Budget, unshuffled: bool) -> None:
        self._options = recipe.options
        self._is_stream = recipe.is_stream
        self._ledger = ledger
        self._reporter = reporter
        self._budget = budget
        self._unshuffled = unshuffled
        self._spares: deque[list[Any]] = deque(maxlen=_SPARE_BATCHES)
        self._delivered = 0
        self._substitutions = ledger.substitutions = Substitutions()
        ledger.epochs += 1
        self.epoch = ledger.epochs

    @property
    def seed_for_aside(self) -> int:
        return self.epoch << 32 | self._delivered

    def resume(self, delivered: int, spares: list[list[Any]]) -> None:
        self._delivered = delivered
        self._spares.extend(spares)
        if spares:
            self._ledger.first_good, self._ledger.latest_good = spares[0][:1], spares[-1][-1:]

    def rule(self, task: Task, errands: Errands) -> Ruling:
        outcome = self._outcome_of(task)
        if outcome.garbled and self._options.on_error != "raise":
            assert outcome.error is not None
            failure = from_error("error", outcome.error.open())
            outcome = self._redo(task, errands, -1, round_trip=True)
            if not outcome.failures:
                outcome.cured = [(-1, failure)]
        if outcome.error is not None:
            return Ruling(error=self._error_of(task, outcome))
        if outcome.failures or outcome.cured or task.job.avoid or task.job.once:
            return self._rule_on_faults(task, outcome, errands)
        self._budget.seen += len(task.keys)
        return self._deliver(outcome.batch, task.keys)

    def finish(self) -> None:
        """The epoch has no more batches."""

    def _redo(self, task: Task, errands: Errands, number: int, **job: Any) -> Outcome:
        """Make the same batch again, out of turn. What its samples do to workers meanwhile counts as well."""
        again = errands._run_aside(task, number, task.keys, avoid=task.job.avoid, **job)
        task.convicted = {**task.convicted, **again.convicted}
        task.over_budget |= again.over_budget
        task.avoid(again.convicted)
        return self._outcome_of(again)

    def _outcome_of(self, task: Task) -> Outcome:
        assert task.outcome is not None
        if task.fatal is not None:
            raise Fatal(task.fatal)
        if task.outcome.broken is not None:
            raise Fatal(final_error(task.outcome.broken, self._reporter.origin(task.worker)))
        if task.outcome.outage is not None:
            origin = self._reporter.origin(task.worker)
            raise Fatal(outage_error(task.outcome.outage, origin, self._options.recovery_timeout))
        return task.outcome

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
            ledger.latest_good = good_keys[-1:]
            if not self._spares:
                ledger.first_good = good_keys[:1]
            self._spares.append(good_keys)
        self._delivered += 1
        ledger.batches += 1
        return Ruling(batch)

    def _rule_on_faults(self, task: Task, outcome: Outcome, errands: Errands) -> Ruling:
        if outcome.unchecked and self._ledger.witnesses:  # an outage, perhaps, before its worker had a witness
            once = set(range(len(task.keys)))
            second = self._redo(task, errands, -2, once=once, check_first=True, after_outage=True)
            outcome = second if second.loaded and second.error is None else outcome
        failures = {position: recalled(record) for position, record in task.known.items()}
        failures.update(outcome.failures)
        failures.update(task.convicted)
        failures = dict(sorted(failures.items()))
        good_keys = [key for position, key in enumerate(task.keys) if position not in failures]
        stand_ins = {position: task.keys[source] for position, source in outcome.substitutes.items()}
        batch = outcome.batch
        if self._ledger.proven or outcome.loaded or task.over_budget:
            self._charge(task, failures)
        if not outcome.loaded and (self._options.on_error == "replace" or not self._ledger.proven):
            batch, spare_keys = self._make_from_spares(task, failures, errands)
            self._charge(task, failures)
            stand_ins = dict(enumerate(spare_keys)) if self._options.on_error == "replace" else {}
        self._budget.seen += len(task.keys)
        self._record(task, failures, stand_ins)
        self._record_cures(task, outcome, failures)
        if not outcome.loaded and not stand_ins:
            return Ruling(dropped=True)
        self._substitutions.add(self._delivered, stand_ins)
        return self._deliver(batch, good_keys if outcome.loaded else [])

    def _charge(self, task: Task, failures: dict[int, Failure]) -> None:
        budget = self._budget
        self._ledger.proven |= not task.over_budget
        for position, failure in failures.items():
            budget.charge(identify(task.keys[position]), failure)
        if failures and (task.over_budget or budget.spent > budget.allowed):
            self._record(task, failures, None)
            raise Fatal(self._too_many(budget.seen + len(task.keys) * (not self._is_stream)))

    def _too_many(self, seen: int) -> TooManyBadSamples:
        budget = self._budget
        causes = budget.causes()
        listed = "".join(f"\n  {number} x {failure.summary}" for failure, number in causes[:5])
        error = TooManyBadSamples(
            f"{self._reporter.origin()}: {count(budget.spent, 'bad sample')} among the {seen} of this epoch so far, "
            f"and max_bad={self._options.max_bad!r} allows {budget.allowed}. Repair them (loader.health.quarantine "
            f"lists them), or raise max_bad; None is no limit. The commonest causes:{listed}"
        )
        error.__cause__ = causes[0][0].error.open() if causes else None
        return error

    def _make_from_spares(self, task: Task, failures: dict[int, Failure], errands: Errands) -> tuple[Any, list[Any]]:
        """A batch of other keys, and those keys, for a batch that has no good sample."""
        failed = {identify(task.keys[position]) for position in failures}
        error = None
        for number, batch in enumerate(self._other_batches(task, errands, failed)):
            if not self._ledger.proven and len(failed) >= HOPELESS_KEYS:
                break
            usable = (key for key in batch if identify(key) not in failed and not self._ledger.quarantine.holds(key))
            keys = list(itertools.islice(itertools.cycle(usable), len(task.keys)))
            if not keys:
                continue
            outcome = self._outcome_of(errands._run_aside(task, number, keys))
            if outcome.unchecked and self._ledger.witnesses:  # the spare may be the only witness of an outage
                again = errands._run_aside(task, -3 - number, keys, check_first=True, after_outage=True)
                outcome = self._outcome_of(again)
            if outcome.loaded and outcome.error is None:
                return outcome.batch, [keys[outcome.substitutes.get(at, at)] for at in range(len(keys))]
            error = error or outcome.error
            failed.update(map(identify, keys))
        if error is not None:
            raise Fatal(self._error_of(task, Outcome(error=error)))
        position, failure = next(iter(failures.items()))
        raise Fatal(
            original_error(
                failure,
                f"Raised in {self._reporter.origin(task.worker, task.keys[position])}. All {len(failed)} of the "
                "samples that were tried failed, so none is quarantined: the fault is in the code or the storage.",
            )
        )

    def _other_batches(self, task: Task, errands: Errands, failed: set[Hashable]) -> Iterator[list[Any]]:
        """Only keys that this sampler gave, since others might be validation data or another rank's.

        They stay in their batches, since samples of different buckets may not collate together.
        """
        recent = deque(self._spares)
        recent.rotate(-self._delivered)
        yield from recent
        for batch in itertools.islice(errands._upcoming_batches(task), _FURTHEST_LOOK_AHEAD // len(task.keys) + 1):
            yield batch
            if len(failed) >= HOPELESS_KEYS + len(task.keys):
                break
        yield from ([key] for key in self._ledger.witnesses)

    def _record(self, task: Task, failures: dict[int, Failure], stand_ins: dict[int, Any] | None) -> None:
        """With no `stand_ins`, the batch isn't delivered."""
        ledger = self._ledger
        details: dict[str, Any]
        for position, failure in failures.items():
            key = task.keys[position]
            positional = self._is_stream and failure.after is None
            is_news = not failure.kind.endswith(_KNOWN) and ledger.quarantine.admit(
                key, failure, self.epoch, time.monotonic(), positional
            )
            if stand_ins is None:
                kind, action, details = "quarantine", "over the limit", {}
            elif stand_ins.get(position) is self.NEIGHBOUR:
                ledger.substituted += 1
                kind, action, details = "substitute", "replaced by a neighbour", {}
            elif position in stand_ins:
                ledger.substituted += 1
                kind, action = "substitute", f"replaced by sample {show_key(stand_ins[position])}"
                details = {"substitute": stand_ins[position]}
            else:
                ledger.skipped += 1
                kind, action, details = "skip", "skipped", {}
            details.update(batch=self._delivered, position=position)
            if is_news:
                self._reporter.report_failure(
                    "quarantine", failure, f"Quarantined; {action}.", task.worker, key, **details
                )
            elif stand_ins is not None:
                text = f"still in quarantine; {action}."
                self._reporter.report(
                    kind, text, task.worker, key, level=logging.INFO, reason=failure.reason, **details
                )
        if stand_ins and self._unshuffled and self._reporter.is_first("duplicates"):
            self._reporter.report(
                "notice",
                "this loader isn't shuffled, so it may be an evaluation, whose metrics will now count duplicates. "
                'Mask them with loader.health.substituted(batch_index), or pass on_error="skip" or max_bad=0.',
            )

    def _record_cures(self, task: Task, outcome: Outcome, failures: dict[int, Failure]) -> None:
        for position, failure in outcome.cured:
            self._record_cure(task, task.keys[position] if position >= 0 else NO_KEY, failure)
        for position in sorted(task.job.once):
            if position not in failures:
                self._record_healing(task, task.keys[position])

    def _record_cure(self, task: Task, key: Any, failure: Failure) -> None:
        self._ledger.retried += 1
        self._reporter.report_failure("retry", failure, "A retry cured it.", task.worker, key)

    def _record_healing(self, task: Task, key: Any) -> None:
        if self._ledger.quarantine.release(key):
            text = "it loads again. Released from quarantine."
            self._reporter.report("release", text, task.worker, key, level=logging.INFO)


def recalled(record: Record) -> Failure:
    error = RemoteError(f"{record.error}\n{record.traceback}")
    return Failure(record.reason, record.error, record.traceback, record.reason + _KNOWN, Carrier(error))
