"""Ruling on a stream's batches. Its samples have no keys but their positions, or those given to `guarded`."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Hashable

from ..._core.errors import StreamBroken, TooManyBadSamples
from ..._core.faults import FAILURES_BEFORE_SEARCH, LONGEST_BAD_START, Failure
from ..._core.jobs import Outcome
from ..._core.keys import identify
from ..._core.stream_history import BadKey
from ..._core.tasks import Fatal, Task
from ..._observe.error_notes import original_error
from ..._observe.incidents import NEIGHBOUR, RESAMPLED
from ..._observe.loader_state import LoaderState
from ..judge import Judge, Ruling, SideJobRunner, recalled
from .resumption import USE_GUARDED

_RESTARTS_AN_EPOCH = 3
_SECONDS_FOR_A_BAD_START = 6.0
# A random sampler may fail in up to this share of its draws. It is far enough above a half that chance won't get there.
_MOST_FAILED_DRAWS = 0.65
_FAILED_DRAWS_TO_JUDGE = 200
_RECENT_DRAWS = 4000


def bad_keys_in(loader_state: LoaderState) -> list[BadKey]:
    """The quarantine, as `guarded` needs it."""
    is_accepted = loader_state.quarantine.is_accepted
    return [
        BadKey(record.key, dataclasses.replace(recalled(record), after=after), not is_accepted(record.key), known=True)
        for record, after, _ in loader_state.quarantine.entries()
        if after is not None
    ]


class _BadStart:
    """The bad batches from before anything loaded."""

    def __init__(self) -> None:
        self.batches: list[tuple[Task, dict[int, Failure]]] = []
        self._keys: set[Hashable] = set()
        self._began = time.monotonic()

    def add(self, task: Task, failures: dict[int, Failure]) -> None:
        self.batches.append((task, failures))
        self._keys.update(identify(task.keys[position]) for position in failures)

    @property
    def is_hopeless(self) -> bool:
        is_late = time.monotonic() - self._began > _SECONDS_FOR_A_BAD_START
        return len(self._keys) >= (FAILURES_BEFORE_SEARCH if is_late else LONGEST_BAD_START)


class StreamJudge(Judge):
    _restarts = 0
    _held: _BadStart | None = None
    _good_draws = _failed_draws = 0  # of a random sampler, lately

    def rule(self, task: Task, runner: SideJobRunner) -> Ruling:
        outcome = self._outcome_of(task)
        for cause in outcome.restarts:
            self._count_restart(task, cause)
        if outcome.never_yielded is not None:
            raise Fatal(self._never_yielded_error(task, outcome.never_yielded))
        self._good_draws += outcome.size
        if outcome.failed_draws or self._good_draws > _RECENT_DRAWS:
            self._settle_redraws(task, outcome)
        if outcome.error is not None:
            return Ruling(error=self._error_of(task, Outcome(error=outcome.error)))
        if outcome.known_good_keys:
            self._loader_state.latest_good = [*outcome.known_good_keys, *self._loader_state.latest_good][:8]
        has_batch = outcome.loaded and not outcome.ended
        if has_batch:
            self._loader_state.proven = True
        self._budget.seen += outcome.size
        self._loader_state.samples += outcome.size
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

    def _settle_redraws(self, task: Task, outcome: Outcome) -> None:
        """Failures in one file are one bad sample, so `max_bad` alone would let nearly every draw fail."""
        self._failed_draws += len(outcome.failed_draws)
        if outcome.failed_draws:
            self._loader_state.proven = True  # it takes good draws to show that a stream is a random sampler
            task.keys = [
                failure.likely_file or (task.worker or 0, position) for position, failure in outcome.failed_draws
            ]
            failures = dict(enumerate(failure for _, failure in outcome.failed_draws))
            self._charge(task, failures)
            self._record(task, failures, dict.fromkeys(failures, RESAMPLED))
            failed, draws = self._failed_draws, self._failed_draws + self._good_draws
            if failed > max(_FAILED_DRAWS_TO_JUDGE, self._budget.allowed, _MOST_FAILED_DRAWS * draws):
                error = TooManyBadSamples(
                    f"{self._reporter.origin(task.worker)}: {failed} of the random sampler's last {draws} draws "
                    f"failed, the latest with {failures[len(failures) - 1].line}. Repair its files "
                    "(loader.health.quarantine lists them), or pass max_bad=None to draw again without limit."
                )
                error.__cause__ = failures[len(failures) - 1].error.open()
                raise Fatal(error)
        if self._good_draws > _RECENT_DRAWS:
            self._good_draws, self._failed_draws = self._good_draws // 2, self._failed_draws // 2

    def _never_yielded_error(self, task: Task, failure: Failure) -> BaseException:
        origin = self._reporter.origin(task.worker)
        if not self._loader_state.proven:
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
        if not self._loader_state.proven:
            if failures:
                self._held = self._held or _BadStart()
                self._held.add(task, failures)
            if self._held is not None and (self._held.is_hopeless or outcome.exhausted):
                raise Fatal(self._hopeless())
            return
        held, self._held = self._held, None
        for earlier, its in held.batches if held else ():
            self._charge(earlier, its)
            self._record(earlier, its, {})
        task.over_budget = outcome.exhausted
        self._charge(task, failures)
        self._record(task, failures, stand_ins)

    def _hopeless(self) -> BaseException:
        assert self._held is not None
        task, failures = self._held.batches[0]
        position, failure = next(iter(failures.items()))
        origin = self._reporter.origin(task.worker, task.keys[position])
        return original_error(failure, f"Raised in {origin}. Nothing has loaded, so nothing is quarantined.")
