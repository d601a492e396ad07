"""Ruling on a stream's batches. Its samples have no keys but their positions, or those given to `guarded`."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._errors import StreamBroken
from .._fetch.jobs import Outcome
from .._fetch.resumption import USE_GUARDED
from .._policy.faults import HOPELESS_KEYS, Failure
from .._policy.keys import identify
from .._policy.trail import Grudge
from .incidents import NEIGHBOUR
from .judge import Errands, Judge, Ruling, recalled
from .ledger import Ledger
from .raising import original_error
from .tasks import Fatal, Task

_RESTARTS_AN_EPOCH = 3


def grudges_in(ledger: Ledger) -> list[Grudge]:
    """The quarantine, as `guarded` needs it."""
    is_accepted = ledger.quarantine.is_accepted
    return [
        Grudge(record.key, dataclasses.replace(recalled(record), after=after), not is_accepted(record.key), known=True)
        for record, after, _ in ledger.quarantine.entries()
        if after is not None
    ]


class StreamJudge(Judge):
    _restarts = 0
    _held: tuple[tuple[Task, dict[int, Failure]], ...] = ()  # bad batches from before anything loaded

    def rule(self, task: Task, errands: Errands) -> Ruling:
        outcome = self._outcome_of(task)
        for cause in outcome.restarts:
            self._count_restart(task, cause)
        if outcome.barren is not None:
            raise Fatal(self._barren_error(task, outcome.barren))
        if outcome.error is not None:
            return Ruling(error=self._error_of(task, Outcome(error=outcome.error)))
        if outcome.witnesses:
            self._ledger.latest_good = [*outcome.witnesses, *self._ledger.latest_good][:8]
        has_batch = outcome.loaded and not outcome.ended
        if has_batch:
            self._ledger.proven = True
        self._budget.seen += outcome.size
        self._ledger.samples += outcome.size
        if outcome.failures or outcome.incidents or outcome.cured or outcome.redrawn or outcome.stand_ins or self._held:
            self._settle_faults(task, outcome)
        return self._deliver(outcome.batch, []) if has_batch else Ruling(dropped=True)

    def finish(self) -> None:
        if self._held:
            raise Fatal(self._hopeless())

    def _count_restart(self, task: Task, cause: Failure) -> None:
        self._restarts += 1
        if self._restarts > _RESTARTS_AN_EPOCH and self._options.stream_recovery != "restart":
            error = StreamBroken(
                f"{self._reporter.origin(task.worker)}: {cause.summary}. The stream doesn't repeat itself, so each "
                f"recovery starts it over, and this epoch has had {_RESTARTS_AN_EPOCH} of those. "
                f'stream_recovery="restart" allows any number. {USE_GUARDED}'
            )
            error.__cause__ = cause.error.open()
            raise Fatal(error)
        action = "Its stream was restarted with a new seed: its state is lost, and items may repeat or be missed."
        self._reporter.report_failure("stream", cause, action, task.worker)

    def _barren_error(self, task: Task, failure: Failure) -> BaseException:
        origin = self._reporter.origin(task.worker)
        if not self._ledger.proven:
            return original_error(failure, f"Raised in {origin}, whose stream has never yielded.")
        error = StreamBroken(f"{origin}: its stream fails before its first item: {failure.summary}. {USE_GUARDED}")
        error.__cause__ = failure.error.open()
        return error

    def _settle_faults(self, task: Task, outcome: Outcome) -> None:
        first = outcome.step[0] - outcome.size if outcome.step else 0
        task.keys = [(task.worker or 0, first + position) for position in range(outcome.size)]
        failures = dict(outcome.failures)
        stand_ins: dict[int, Any] = dict.fromkeys(outcome.stand_ins, NEIGHBOUR)
        stand_ins.update((position, task.keys[source]) for position, source in outcome.substitutes.items())
        self._substitutions.add(self._delivered, stand_ins)
        self._record_cures(task, outcome, failures)
        for incident in outcome.incidents:
            if incident.kind == "cured":
                self._incidents.record_cure(task, incident.key, incident.failure)
            elif incident.kind == "redrawn":
                self._incidents.record_redraw(task, incident.key, incident.failure)
            elif incident.kind == "healed":
                self._incidents.record_healing(task, incident.key)
            else:  # after the batch's own positions
                failures[len(task.keys)] = incident.failure
                if incident.replaced:
                    stand_ins[len(task.keys)] = NEIGHBOUR
                task.keys.append(incident.key)
        if not self._ledger.proven:
            self._held += ((task, failures),) if failures else ()
            failed = {identify(each.keys[at]) for each, its in self._held for at in its}
            if len(failed) >= HOPELESS_KEYS or outcome.exhausted:
                raise Fatal(self._hopeless())
            return
        held, self._held = self._held, ()
        for earlier, its in held:
            self._charge(earlier, its)
            self._record(earlier, its, {})
        task.over_budget = outcome.exhausted
        self._charge(task, failures)
        self._record(task, failures, stand_ins)

    def _hopeless(self) -> BaseException:
        task, failures = self._held[0]
        position, failure = next(iter(failures.items()))
        origin = self._reporter.origin(task.worker, task.keys[position])
        return original_error(failure, f"Raised in {origin}. Nothing has loaded, so nothing is quarantined.")
