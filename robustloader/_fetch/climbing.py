"""Taking the steps that `_faults/ladder.py` gives for a failed sample, in the process that loads it."""

from __future__ import annotations

import os
import time
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterable, Sequence, Tuple

from .._faults.backoff import Backoff
from .._faults.ladder import Attempt, Cause, Patience, Situation, Step, next_step
from .._faults.records import Failure, Phase
from .._options import Options
from .._platform import generators
from .._platform.generator_states import RngState
from .._text import duration
from .heartbeat import Heartbeat, StorageDown
from .stream_history import Setback

Outcome = Tuple[Any, "Failure | None"]

_VERDICTS = (Step.QUARANTINE, Step.SET_ASIDE, Step.SPLIT)
_DRAWS_OF_A_CONTROL, _SECONDS_OF_DRAWS = 8, 1.0
_FAILURES_WORTH_A_PAUSE = 2  # in a row; with more, pausing would only delay the verdicts


class Suspect:
    """A sample, or a whole batch, on its way up the ladder."""

    is_quarantined = is_batch = False
    may_redraw = True
    is_certain = False  # the same input always gives the same result, so a retry needs no pause
    result: Any = None
    failure: Failure | None = None  # the latest; once it has loaded, the one that was cured
    new_draw: RngState | None = None  # the generators before its latest redraw, from which any retry starts
    drawn_for: Failure | None = None  # what that redraw was to cure; None for a death
    rng_after: RngState | None = None  # after its first failure
    waited: tuple[float, float] | None = None  # the start and end of the wait for it

    def __init__(self, load: Callable[[], Outcome], start: RngState, deaths: Sequence[Attempt] = ()) -> None:
        self.load = load
        self.start = start  # the generators before its first try
        self.deaths = deaths  # the attempts of earlier processes
        self.attempts = list(deaths)

    @property
    def is_redrawn(self) -> bool:
        return self.new_draw is not None

    def note_failure(self, failure: Failure, step: Step = Step.LOAD) -> None:
        """Call this while the generators are as the failed try left them."""
        after, cause = generators.capture(), Cause.UNREACHABLE if failure.is_unreachable else Cause.OTHER
        drew = self.may_redraw and after != (self.new_draw or self.start)
        self.attempts.append(Attempt(step, cause, failure.kind, drew, time.monotonic()))
        self.failure, self.rng_after = failure, self.rng_after or after


class Controls:
    """Keys that have loaded. If they fail too, the suspect is not at fault."""

    is_final = True  # or there are later samples to go on to, if these fail and don't say that storage is unreachable

    def __init__(
        self,
        keys: Iterable[Any] = (),
        try_key: Callable[[Any], Failure | None] | None = None,
        have_passed: bool = False,
    ) -> None:
        self.keys = list(keys)
        self.try_key = try_key
        self.have_passed = have_passed  # another sample has loaded since the suspect failed, which answers for them


STORAGE_IS_UP = Controls(have_passed=True)


class Climber:
    def __init__(self, heartbeat: Heartbeat, options: Options, redraws_held: bool = True) -> None:
        """`redraws_held` says whether a new draw also changes the generators that the dataset holds."""
        self._heartbeat = heartbeat
        self._options = options
        self._redraws_held = redraws_held
        self._convictions: Counter[str] = Counter()
        self._cured_by_redraws: Counter[str] = Counter()
        self._failures_in_a_row = 0
        self._is_searching = False
        self._patience = Patience()
        self._outage: Backoff | None = None
        self.longest_outage = options.recovery_timeout  # to wait out in this process
        self.reports_outages = self.waits_for_samples = True

    def follow(self, patience: Patience) -> None:
        """Take up what the trainer knows of all the workers' waits."""
        if patience.as_of > self._patience.as_of:
            self._patience = patience

    @property
    def next_wait(self) -> float:
        return self._patience.next_wait(self._options.recovery_timeout) if self.waits_for_samples else 0.0

    def note_verdict(self, failure: Failure, setback: Setback | None, is_cured: bool = False) -> Failure:
        """For a stream's item, whose tries may have been in other processes. Adds any wait to its failure."""
        attempts = setback.attempts if setback is not None else ()
        if not any(each.step is Step.WAIT_FOR_SAMPLE for each in attempts):
            return failure
        waited = attempts[0].ended, time.monotonic()
        self._patience = Patience(0.0, waited[1]) if is_cured else self._patience.after_failed_wait(*waited)
        return replace(failure, waited=waited)

    def climb(self, suspect: Suspect, controls: Controls) -> Step | None:
        """None once it has loaded. Raises StorageDown. After SET_ASIDE or SPLIT, a later call goes on from there."""
        are_of_use = bool(controls.keys)
        wait = self.next_wait
        outage: Failure | None = None
        while True:
            is_answered = controls.have_passed or (self._has_only_died(suspect) and self._heartbeat.has_passed)
            situation = self._situation(suspect, is_answered or are_of_use, wait)
            step, pause = next_step(suspect.attempts, situation, time.monotonic())
            if step in _VERDICTS:
                return self._conclude(suspect, step)
            if step is Step.CONTROLS:
                failures = [] if is_answered else self._failures_of(controls)
                outage = _outage_behind(
                    suspect.failure, [each for each in failures if controls.is_final or each.is_unreachable]
                )
                if failures and outage is None:
                    are_of_use = False
                else:
                    suspect.attempts.append(Attempt(step, None if outage is None else Cause.OTHER))
            elif step is Step.WAIT_FOR_STORAGE:
                assert outage is not None
                self._wait_out(suspect.failure or outage)
                suspect.attempts = list(suspect.deaths)
                suspect.failure = suspect.rng_after = suspect.new_draw = None
            elif self._try(suspect, step, pause, wait):
                return self._conclude(suspect, step)

    def await_storage(self, controls: Controls, like: Failure | None = None) -> None:
        """Return once a control loads, or fails in a way that says nothing of `like`. Raises StorageDown."""
        while (outage := _outage_behind(like, self._failures_of(controls))) is not None:
            self._wait_out(outage)
        self._end_outage()

    def prepare(self, deaths: Sequence[Attempt]) -> None:
        """Before a step of the whole batch that has killed workers: take new random numbers, if it is time for them."""
        is_redraw = next_step(deaths, Situation()).step is Step.REDRAW
        if is_redraw:
            generators.branch(len(deaths), self._redraws_held)
        self._heartbeat.show_has_hung(is_redraw and deaths[-1].cause is Cause.HANG)

    @staticmethod
    def _has_only_died(suspect: Suspect) -> bool:
        return bool(suspect.deaths) and suspect.failure is None

    def _situation(self, suspect: Suspect, has_controls: bool, wait: float) -> Situation:
        kind = "" if suspect.failure is None else suspect.failure.kind
        return Situation(
            retries=0 if suspect.is_certain else self._options.retries,
            has_controls=has_controls,
            is_quarantined=suspect.is_quarantined,
            is_batch=suspect.is_batch,
            is_searching=self._is_searching,
            is_hurried=suspect.is_certain or self._failures_in_a_row >= _FAILURES_WORTH_A_PAUSE,
            convictions=self._convictions[kind],
            cured_by_redraws=self._cured_by_redraws[kind],
            wait=wait,
        )

    def _try(self, suspect: Suspect, step: Step, pause: float, wait: float) -> bool:
        heartbeat = self._heartbeat
        if step is Step.WAIT_FOR_SAMPLE and suspect.waited is None:
            suspect.waited = (suspect.attempts[-1].ended, 0.0)
            text = f"Its storage seems to be out of reach, so the sample is waited for, for up to {duration(wait)}."
            heartbeat.notify("outage", text, suspect.failure)
        heartbeat.pause(pause)
        if step is not Step.REDRAW or self._has_only_died(suspect):
            generators.restore(suspect.new_draw or suspect.start)
        if step is Step.REDRAW:
            if suspect.deaths:
                generators.branch(len(suspect.deaths), self._redraws_held)
            suspect.new_draw, suspect.drawn_for = generators.capture(), suspect.failure
        has_hung = suspect.is_redrawn and any(each.cause is Cause.HANG for each in suspect.deaths)
        if has_hung:
            heartbeat.show_has_hung(True)
        suspect.result, failure = suspect.load()
        if has_hung:
            heartbeat.show_has_hung(False)
        if step is Step.WAIT_FOR_SAMPLE and suspect.waited is not None:
            suspect.waited = (suspect.waited[0], time.monotonic())
        if failure is not None:
            suspect.note_failure(failure, step)
        return failure is None

    def _conclude(self, suspect: Suspect, last_step: Step) -> Step | None:
        verdict = last_step if last_step in _VERDICTS else None
        if verdict is None and suspect.is_redrawn:
            suspect.failure = suspect.drawn_for
        failure = suspect.failure
        self._end_outage()
        if failure is not None and suspect.waited is not None:
            suspect.failure = replace(failure, waited=suspect.waited)
        if verdict is None:
            self.note_load()
            if failure is not None and suspect.is_redrawn:
                self._cured_by_redraws[failure.kind] += 1
            if suspect.waited is not None and last_step is not Step.REDRAW:
                self._patience = Patience(0.0, suspect.waited[1])
                return None
        else:
            generators.restore(suspect.rng_after or suspect.start)  # as a single try leaves them
            self._is_searching |= verdict is Step.SET_ASIDE
            if verdict is Step.QUARANTINE and failure is not None and not suspect.is_quarantined:
                self._convictions[failure.kind] += 1
                self._failures_in_a_row += 1
        if suspect.waited is not None and verdict is not Step.SET_ASIDE:
            self._patience = self._patience.after_failed_wait(*suspect.waited)
        return verdict

    def note_load(self) -> None:
        self._failures_in_a_row, self._is_searching = 0, False

    # The controls

    def _failures_of(self, controls: Controls) -> list[Failure]:
        """Empty if one of them loads."""
        failures = []
        with generators.preserved():
            for key in controls.keys:
                if (failure := self._try_control(controls, key)) is None:
                    self._heartbeat.show_passed(1)
                    return []
                failures.append(failure)
        return failures

    def _try_control(self, controls: Controls, key: Any) -> Failure | None:
        """With new random numbers, and several sets of them, since a draw may be unlucky."""
        assert controls.try_key is not None
        began = time.monotonic()
        generators.seed(int.from_bytes(os.urandom(8), "big"))
        for _ in range(_DRAWS_OF_A_CONTROL):
            self._heartbeat.beat(Phase.CONTROL)
            before = generators.capture()
            failure = controls.try_key(key)
            has_drawn = generators.capture() != before
            self._heartbeat.show_draws(has_drawn)
            if failure is None or not has_drawn or time.monotonic() - began > _SECONDS_OF_DRAWS:
                break
        if failure is None:  # the supervisor needs a good sample's time before it shortens its hang limit
            self._heartbeat.show_duration(time.monotonic() - began)
        return failure

    def _wait_out(self, failure: Failure) -> None:
        self._outage = self._outage or Backoff(self.longest_outage)
        if not self._heartbeat.wait_out(failure, self._outage, quiet=not self.reports_outages):
            self._outage = None
            raise StorageDown(failure)

    def _end_outage(self) -> None:
        outage, self._outage = self._outage, None
        if outage is not None and self.reports_outages:
            self._heartbeat.notify_recovery(time.monotonic() - (outage.since or 0.0))


def _outage_behind(own: Failure | None, of_controls: Sequence[Failure]) -> Failure | None:
    """The failure of a control that shows an outage."""
    return next((each for each in of_controls if each.is_unreachable or not _is_only_gone(each, own)), None)


def _is_only_gone(control: Failure, own: Failure | None) -> bool:
    """Whether the dataset may just no longer have the control's key. `own` is None after a death."""
    error = control.error.open()
    if own is None:
        return isinstance(error, LookupError)
    return isinstance(error, (LookupError, FileNotFoundError)) and type(own.error.open()) is not type(error)
