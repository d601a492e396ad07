"""Acting on bad news about a worker: asking the policy, updating its lane, and telling the user."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import time
from typing import Any

from .._carrier import add_note
from .._errors import StreamDied
from .._fetch.failures import chain_of
from .._fetch.heart import describe_outage
from .._fetch.jobs import Job, Outcome, Purpose, Recipe
from .._fetch.resumption import USE_GUARDED
from .._policy.blame import DEATHS_WITHOUT_PROGRESS, Blame, Case, Verdict
from .._policy.faults import ON_A_SAMPLE, WHOLE_BATCH, Death, Failure, Phase
from .._policy.keys import identify
from .._policy.trail import Grudge
from .._text import count, duration
from .._transport import parcel
from .._transport.messages import Recycled, Stalled
from . import obituaries
from .lane import Lane
from .ledger import Ledger
from .raising import final_error, fit_to_raise, original_error, outage_error
from .reporter import NO_KEY, Reporter
from .sampling import keys_elsewhere
from .tasks import Task

_DORMANT_INTERVAL = 2.0
_RESTARTS_BEFORE_WAITING_IN_PLACE = 3
_LONGEST_WAIT_IN_PLACE = 30.0
_TIMES_OVERRULED = 3


class Recovery:
    def __init__(self, recipe: Recipe, ledger: Ledger, reporter: Reporter, lanes: list[Lane], forked: bool) -> None:
        self.blame = Blame(ledger.convictions, ledger.proven, forked, recipe.is_stream)
        self._dataset = recipe.dataset
        self._lanes = lanes
        self._trials = 0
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
        elsewhere = self._keys_elsewhere(task) if task is not None and not self.blame.any_batch_done else []
        sample = None if key is NO_KEY else identify(key)
        verdict = self.blame.judge(death, task.case if task else None, sample, bool(elsewhere))
        lane.start_at = 0.0
        if self._is_stream:
            lane.cause = obituaries.failure_of(death, again=False)
        if verdict is Verdict.OUTAGE:
            self.after_outage(lane, obituaries.failure_of(death, again=False))
        elif verdict not in (Verdict.REDO, Verdict.REDRAW, Verdict.CONVICT, Verdict.TRY_ELSEWHERE):
            origin = self._reporter.origin(lane.worker, key)
            lane.give_up(obituaries.final_error(origin, death, verdict, self._may_be_the_fork))
        elif self._is_stream:
            if verdict is Verdict.REDRAW and task is not None and task.case is not None:
                failure = dataclasses.replace(obituaries.failure_of(death, again=False), after=death.items)
                lane.convicted.append(Grudge(key, failure, redraw=task.case.redraws[death.position][0]))
            self._after_stream_death(lane, death, key, verdict is Verdict.CONVICT, had_work)
        else:
            if task is not None:
                self._act(verdict, lane, task, death, elsewhere)
            redone = count(sum(each.job.serial >= 0 for each in lane.pending), "batch", "batches")
            self.report_death(death, f"Restarted; {redone} redone, none lost.", key)

    @property
    def _may_be_the_fork(self) -> bool:
        return self._forked and not self.blame.any_batch_done

    def _act(self, verdict: Verdict, lane: Lane, task: Task, death: Death, elsewhere: list[Any]) -> None:
        if verdict is Verdict.CONVICT:
            self._convict(lane, task, death)
        elif verdict is Verdict.REDRAW:
            position = WHOLE_BATCH if death.phase is Phase.BATCH else death.position
            task.redrawn = {**task.redrawn, position: obituaries.failure_of(death, again=False)}
        elif verdict is Verdict.TRY_ELSEWHERE:
            assert task.case is not None
            if task.case.is_trial:
                lane.pending.popleft()
            if elsewhere:
                lane.pending.appendleft(self._trial_of(elsewhere, task, lane, Case(is_trial=True, check_first=True)))

    def _keys_elsewhere(self, task: Task) -> list[Any]:
        if self._is_stream or not task.keys:
            return []
        return keys_elsewhere(self._dataset, task.keys[0], self._trials, len(task.keys))

    def _trial_of(self, keys: list[Any], task: Task, lane: Lane, case: Case | None = None) -> Task:
        """A task that nobody waits for. Its serial is below those of the iterator's."""
        self._trials += 1
        serial = -1 - self._trials
        trial = Task(Job(serial, task.job.epoch, aside=serial, purpose=int(Purpose.TRIAL)), keys, keys, task.budget)
        trial.worker, trial.encoded, trial.case = lane.worker, parcel.encode(keys), case
        return trial

    def after_result(self, lane: Lane, task: Task | None, outcome: Outcome) -> None:
        self.blame.note_result(lane.worker, outcome.loaded)
        if task is not None and not self._ledger.good_batch and not self._is_stream and outcome.error is None:
            self._note_first_result(task, outcome)
        if lane.patience.tries:
            waited = self.waited - (lane.patience.since or 0)
            lane.patience.reset()
            lane.wait_in_place, lane.second_opinion, lane.overruled = 0.0, None, 0
            self._reporter.report("recovered", f"loading again after {duration(waited)}.", lane.worker, waited=waited)

    def _note_first_result(self, task: Task, outcome: Outcome) -> None:
        good = [at for at in range(len(task.keys)) if at not in outcome.failures and at not in task.job.avoid]
        if outcome.loaded and good and task.job.purpose != Purpose.AWAIT:
            self.note_good_key(task, good[0])
            if task.job.purpose == Purpose.BATCH:
                self._ledger.good_batch = [task.keys[position] for position in good]
            self._ledger.proven |= task.case is not None and task.case.is_trial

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

    def after_recycling(self, lane: Lane, news: Recycled) -> None:
        if self._is_stream:
            lane.cause = obituaries.interruption(news.why)
        self._reporter.report("recycle", f"{news.why}. Recycled. {news.advice}".rstrip(), lane.worker, cause=news.cause)

    def after_waking(self, lane: Lane, outcome: Outcome, others_deliver: bool, others_are_up: bool) -> None:
        """A stream's replacement has answered."""
        origin = self._reporter.origin(lane.worker)
        if outcome.dormant is not None:
            self._after_dormancy(lane, outcome.dormant, others_deliver, others_are_up)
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

    def _after_dormancy(self, lane: Lane, failure: Failure, others_deliver: bool, others_are_up: bool) -> None:
        now, limit = time.monotonic(), self._options.recovery_timeout
        if not lane.parked:
            others = "The others carry on" if others_deliver and others_are_up else "No other worker is producing"
            action = f"The new worker can't produce yet. {others}, and it is tried again every few seconds."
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
            f"{obituaries.describe(death)}. {action}{obituaries.fork_hint(death) * self._may_be_the_fork}",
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
            task.redrawn = {at: each for at, each in task.redrawn.items() if at != death.position}
            has_loaded = self._ledger.proven or self.blame.anything_loaded
            if has_loaded and len(task.convicted) > task.budget.allowed:  # each further one would cost two workers
                task.over_budget, task.outcome = True, Outcome(loaded=False)
        lane.catch_up()

    def after_outage(self, lane: Lane, failure: Failure) -> None:
        limit, now, origin = self._options.recovery_timeout, time.monotonic(), self._reporter.origin(lane.worker)
        if self._only_new_workers_fail(lane, failure):
            lane.give_up(original_error(failure, f"Raised in {origin}. {obituaries.ONLY_NEW_WORKERS_FAIL}"))
            return
        wait = lane.patience.next_wait(self.waited)
        if wait is None:
            lane.give_up(outage_error(failure, origin, limit))
            return
        lane.start_at = now + wait
        if (
            lane.patience.tries > _RESTARTS_BEFORE_WAITING_IN_PLACE
        ):  # new workers haven't helped, and may use something up
            left = lane.patience.time_left(self.waited)
            lane.wait_in_place = min(limit - left, left - wait, _LONGEST_WAIT_IN_PLACE)
        if lane.pending:
            task = lane.pending[0]
            task.case = task.case or Case()
            task.acquit(task.case.note_outage())
            task.redrawn = {}
        if text := describe_outage(lane.patience, self.waited):
            self._reporter.report_failure("outage", failure, text, lane.worker)

    def _only_new_workers_fail(self, lane: Lane, failure: Failure) -> bool:
        """Whether a running worker has loaded the very keys that this one's replacements keep failing on.

        That clears the storage, unless the error is an OSError: the other may have the files open already.
        """
        if failure.reason != "error" or self._is_stream or not lane.pending or lane.patience.tries < 2:
            return False
        if any(isinstance(each, OSError) for each in chain_of(failure.error.open())):
            return False
        trial = lane.second_opinion
        if trial is not None and trial.outcome is None:
            return False
        if trial is not None and trial.outcome is not None:
            has_loaded = trial.fatal is None and trial.outcome.loaded and not trial.outcome.failures
            lane.overruled = lane.overruled + 1 if has_loaded else 0
        others = [other for other in self._lanes if other is not lane and not other.patience.tries and not other.fatal]
        lane.second_opinion = None
        if others and lane.overruled < _TIMES_OVERRULED:
            lane.second_opinion = self._trial_of(lane.pending[0].keys[:2], lane.pending[0], others[0])
            others[0].pending.append(lane.second_opinion)
        return lane.overruled >= _TIMES_OVERRULED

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
        text = obituaries.describe_stall(stall, self._forked and not self._ledger.batches)
        self._reporter.report("stall", text, lane.worker, key, traceback=stall.stack, seconds=stall.seconds)

    def _key_at(self, lane: Lane, job: int, position: int | None) -> Any:
        if position is None or self._is_stream or not lane.pending or lane.pending[0].job.serial != job:
            return NO_KEY
        return lane.pending[0].keys[position]
