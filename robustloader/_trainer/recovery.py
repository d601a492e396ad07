"""Acting on bad news about a worker: asking the policy, updating its lane, and telling the user."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import time
from typing import Any

from .._carrier import add_note
from .._errors import StreamDied
from .._fetch.attempts import describe_outage
from .._fetch.jobs import Outcome, Recipe
from .._fetch.resumption import USE_GUARDED
from .._policy.blame import DEATHS_WITHOUT_PROGRESS, Blame, Case, Verdict
from .._policy.faults import ON_A_SAMPLE, Death, Failure, Phase
from .._policy.keys import identify
from .._policy.trail import Grudge
from .._text import count, duration
from .._transport.messages import Stalled
from . import obituaries
from .lane import Lane
from .ledger import Ledger
from .raising import final_error, fit_to_raise, original_error, outage_error
from .reporter import NO_KEY, Reporter
from .tasks import Task

_DORMANT_INTERVAL = 2.0


class Recovery:
    def __init__(self, recipe: Recipe, ledger: Ledger, reporter: Reporter, forked: bool) -> None:
        self.blame = Blame()
        self.waited = 0.0  # the clock of recoveries: they are tried only while the trainer waits
        self._ledger = ledger
        self._options = recipe.options
        self._is_stream = recipe.is_stream
        self._reporter = reporter
        self._forked = forked

    def after_death(self, lane: Lane, death: Death, had_work: bool) -> None:
        task = lane.pending[0] if lane.pending and had_work else None
        if task is not None and task.case is None:
            task.case = Case()
        key = self._key_at(lane, death.job, death.position if death.phase in ON_A_SAMPLE else None)
        if death.note:
            with contextlib.suppress(Exception):
                key = pickle.loads(death.note)
        if task is not None and task.job.serial != death.job and death.phase is not Phase.STARTING:
            death = death.between_jobs()
        # A count beyond the position is left from the batch before.
        if task is not None and death.phase is Phase.LOADING and 0 < death.passed <= death.position:
            self.note_good_key(task, death.passed - 1)
        verdict = self.blame.judge(death, task.case if task else None, None if key is NO_KEY else identify(key))
        lane.start_at = 0.0
        if self._is_stream:
            lane.cause = obituaries.failure_of(death, again=False)
        if verdict is Verdict.OUTAGE:
            self.after_outage(lane, obituaries.failure_of(death, again=False))
        elif verdict in (Verdict.REDO, Verdict.CONVICT) and self._is_stream:
            self._after_stream_death(lane, death, key, verdict is Verdict.CONVICT, had_work)
        elif verdict in (Verdict.REDO, Verdict.CONVICT):
            if verdict is Verdict.CONVICT and task is not None:
                self._convict(lane, task, death)
            redone = count(len(lane.pending), "batch", "batches")
            self.report_death(death, f"Restarted; {redone} redone, none lost.", key)
        else:
            lane.give_up(obituaries.final_error(self._reporter.origin(lane.worker, key), death, verdict, self._forked))

    def note_good_key(self, task: Task, position: int) -> None:
        """So that there is a witness before the first batch is delivered."""
        if not self._ledger.latest_good and not self._is_stream:
            self._ledger.latest_good = task.keys[position : position + 1]

    def _after_stream_death(self, lane: Lane, death: Death, key: Any, convicted: bool, had_work: bool) -> None:
        if convicted and key is not NO_KEY and self._options.on_error != "raise":
            lane.convicted.append(Grudge(key, dataclasses.replace(obituaries.failure_of(death), after=death.items)))
        elif convicted:
            lane.deadly += 1
        if had_work and self._options.stream_recovery == "raise":
            why = 'stream_recovery="raise" recovers nothing.'
        elif lane.deadly >= DEATHS_WITHOUT_PROGRESS:
            why = f"{lane.deadly} items of one batch have done that. {USE_GUARDED}"
        else:
            self.report_death(
                death, "Restarted; what it had read and not sent is lost unless it can be read again.", key
            )
            return
        text = f"{self._reporter.origin(lane.worker, key)}: {obituaries.describe(death)}. {why}\n{death.stack}"
        lane.give_up(StreamDied(text.rstrip()))

    def after_recycling(self, lane: Lane, why: str) -> None:
        if self._is_stream:
            lane.cause = obituaries.interruption(why)
        self._reporter.report("recycle", f"{why}. Recycled.", lane.worker, cause="memory")

    def after_waking(self, lane: Lane, outcome: Outcome, others_deliver: bool) -> None:
        """A stream's replacement has answered."""
        origin = self._reporter.origin(lane.worker)
        if outcome.dormant is not None:
            self._after_dormancy(lane, outcome.dormant, others_deliver)
        elif outcome.broken is not None:
            lane.give_up(final_error(outcome.broken, origin))
        elif outcome.outage is not None:
            lane.give_up(outage_error(outcome.outage, origin, self._options.recovery_timeout))
        elif outcome.exhausted:
            lane.give_up(original_error(outcome.incidents[0].failure, f"Raised in {origin}, as for the keys after it."))
        elif lane.parked:
            lane.parked = False
            lane.patience.reset()
            self._reporter.report("recovered", "its stream is producing again.", lane.worker)

    def _after_dormancy(self, lane: Lane, failure: Failure, others_deliver: bool) -> None:
        now, limit = time.monotonic(), self._options.recovery_timeout
        if not lane.parked:
            action = "The new worker can't produce yet. The others carry on, and it is tried again every few seconds."
            self._reporter.report_failure("stream", failure, action, lane.worker)
        lane.parked = True
        if others_deliver:
            lane.patience.reset()
        wait = _DORMANT_INTERVAL if others_deliver else lane.patience.next_wait(self.waited)
        if wait is not None:
            lane.start_at = now + wait
            return
        note = (
            f"Raised in {self._reporter.origin(lane.worker)}, which has been unable to produce since it was restarted. "
            f"No other worker has delivered for {duration(limit)} (recovery_timeout)."
        )
        lane.give_up(original_error(failure, note))

    def report_death(self, death: Death, action: str, key: Any = NO_KEY) -> None:
        self._reporter.report(
            "restart",
            f"{obituaries.describe(death)}. {action}",
            death.worker,
            key,
            cause=death.place,
            traceback=death.stack,
            pid=death.pid,
            reason=death.reason,
        )

    def _convict(self, lane: Lane, task: Task, death: Death) -> None:
        failure = obituaries.failure_of(death)
        if self._options.on_error == "raise":
            task.outcome = Outcome(error=failure.error, error_at=death.position)
        else:
            task.convicted = {**task.convicted, death.position: failure}
            task.avoid([death.position])
            has_loaded = self._ledger.proven or self.blame.anything_loaded
            if has_loaded and len(task.convicted) > task.budget.allowed:  # each further one would cost two workers
                task.over_budget, task.outcome = True, Outcome(loaded=False)
        lane.catch_up()

    def after_outage(self, lane: Lane, failure: Failure) -> None:
        limit, now = self._options.recovery_timeout, time.monotonic()
        wait = lane.patience.next_wait(self.waited)
        if wait is None:
            lane.give_up(outage_error(failure, self._reporter.origin(lane.worker), limit))
            return
        lane.start_at = now + wait
        if lane.pending:
            task = lane.pending[0]
            task.case = task.case or Case()
            task.case.check_first = task.case.after_outage = True
        if text := describe_outage(lane.patience, self.waited):
            self._reporter.report_failure("outage", failure, text, lane.worker)

    def after_failed_start(self, lane: Lane, error: BaseException) -> None:
        now = time.monotonic()
        if lane.patience.since is not None and (wait := lane.patience.next_wait(self.waited)) is not None:
            lane.start_at = now + wait  # worker_init_fn may need the storage that is down
            return
        error = fit_to_raise(error)
        add_note(error, f"Raised while starting {self._reporter.origin(lane.worker)}.")
        lane.give_up(error)

    def after_refusal(self, lane: Lane, refusal: OSError) -> None:
        now = time.monotonic()
        wait = lane.patience.next_wait(self.waited) if obituaries.is_passing(refusal) else None
        if wait is None:
            origin = self._reporter.origin(lane.worker)
            lane.give_up(obituaries.refusal_error(origin, refusal, self._options.recovery_timeout))
            return
        lane.start_at = now + wait
        if lane.patience.tries == 1:
            self.report_refusal(refusal, lane.worker)

    def report_refusal(self, refusal: OSError, worker: int | None) -> None:
        text = f"the system refused a new process: {obituaries.name_limit(refusal)}. Trying again."
        self._reporter.report("refused", text, worker, errno=refusal.errno)

    def report_stall(self, lane: Lane, stall: Stalled) -> None:
        key = self._key_at(lane, stall.job, stall.position)
        text = obituaries.describe_stall(stall, self._forked)
        self._reporter.report("stall", text, lane.worker, key, traceback=stall.stack, seconds=stall.seconds)

    def _key_at(self, lane: Lane, job: int, position: int | None) -> Any:
        if position is None or self._is_stream or not lane.pending or lane.pending[0].job.serial != job:
            return NO_KEY
        return lane.pending[0].keys[position]
