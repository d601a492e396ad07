"""Acting on bad news about a worker: asking the policy, updating its lane, and telling the user."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import time
from typing import Any

from .._core.blame import DEATHS_WITHOUT_PROGRESS, Blame, Evidence, Verdict
from .._core.errors import StreamDied
from .._core.faults import ON_A_SAMPLE, WHOLE_BATCH, Death, Failure, Phase
from .._core.jobs import Job, LoaderSpec, Outcome, Purpose
from .._core.keys import identify
from .._core.pickled_error import add_note
from .._core.stream_history import BadKey
from .._core.tasks import Task
from .._core.text import count, duration
from .._observe import death_messages
from .._observe.error_notes import final_error, fit_to_raise, original_error, outage_error
from .._observe.loader_state import LoaderState
from .._observe.reporter import NO_KEY, Reporter
from .._sources.failures import chain_of
from .._sources.heartbeat import describe_outage
from .._sources.sampling import keys_elsewhere
from .._sources.stream.resumption import USE_GUARDED
from .._transport import encoding
from .._transport.messages import Recycled, Stalled
from .worker_slot import WorkerSlot

_NOT_READY_INTERVAL = 2.0
_RESTARTS_BEFORE_WAITING_IN_PLACE = 3
_LONGEST_WAIT_IN_PLACE = 30.0
_TIMES_OVERRULED = 3


class Recovery:
    def __init__(
        self, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter, slots: list[WorkerSlot], forked: bool
    ) -> None:
        self.blame = Blame(loader_state.convictions, loader_state.proven, forked, spec.is_stream)
        self._dataset = spec.dataset
        self._slots = slots
        self._trials = 0
        self.waited = 0.0  # the clock of recoveries: they are tried only while the trainer waits
        self._loader_state = loader_state
        self._options = spec.options
        self._is_stream = spec.is_stream
        self._reporter = reporter
        self._forked = forked

    def after_death(self, slot: WorkerSlot, death: Death, had_work: bool) -> None:
        task = slot.pending[0] if slot.pending and had_work else None
        if task is not None and task.evidence is None:
            task.evidence = Evidence()
        key = self._key_at(slot, death.job, death.position if death.phase in ON_A_SAMPLE else None)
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
        verdict = self.blame.judge(death, task.evidence if task else None, sample, bool(elsewhere))
        slot.start_at = 0.0
        if self._is_stream:
            slot.cause = death_messages.failure_of(death, again=False)
        if verdict is Verdict.OUTAGE:
            self.after_outage(slot, death_messages.failure_of(death, again=False))
        elif verdict not in (Verdict.REDO, Verdict.REDRAW, Verdict.CONVICT, Verdict.TRY_ELSEWHERE):
            origin = self._reporter.origin(slot.worker, key)
            slot.give_up(death_messages.final_error(origin, death, verdict, self._may_be_the_fork))
        elif self._is_stream:
            if verdict is Verdict.REDRAW and task is not None and task.evidence is not None:
                failure = dataclasses.replace(death_messages.failure_of(death, again=False), after=death.items)
                slot.convicted.append(BadKey(key, failure, redraw=task.evidence.redraws[death.position][0]))
            self._after_stream_death(slot, death, key, verdict is Verdict.CONVICT, had_work)
        else:
            if task is not None:
                self._act(verdict, slot, task, death, elsewhere)
            redone = count(sum(each.job.serial >= 0 for each in slot.pending), "batch", "batches")
            self.report_death(death, f"Restarted; {redone} redone, none lost.", key)

    @property
    def _may_be_the_fork(self) -> bool:
        return self._forked and not self.blame.any_batch_done

    def _act(self, verdict: Verdict, slot: WorkerSlot, task: Task, death: Death, elsewhere: list[Any]) -> None:
        if verdict is Verdict.CONVICT:
            self._convict(slot, task, death)
        elif verdict is Verdict.REDRAW:
            position = WHOLE_BATCH if death.phase is Phase.BATCH else death.position
            task.redrawn = {**task.redrawn, position: death_messages.failure_of(death, again=False)}
        elif verdict is Verdict.TRY_ELSEWHERE:
            assert task.evidence is not None
            if task.evidence.is_trial:
                slot.pending.popleft()
            if elsewhere:
                slot.pending.appendleft(
                    self._trial_of(elsewhere, task, slot, Evidence(is_trial=True, check_first=True))
                )

    def _keys_elsewhere(self, task: Task) -> list[Any]:
        if self._is_stream or not task.keys:
            return []
        return keys_elsewhere(self._dataset, task.keys[0], self._trials, len(task.keys))

    def _trial_of(self, keys: list[Any], task: Task, slot: WorkerSlot, evidence: Evidence | None = None) -> Task:
        """A task that nobody waits for. Its serial is below those of the iterator's."""
        self._trials += 1
        serial = -1 - self._trials
        trial = Task(Job(serial, task.job.epoch, aside=serial, purpose=int(Purpose.TRIAL)), keys, keys, task.budget)
        trial.worker, trial.encoded, trial.evidence = slot.worker, encoding.encode(keys), evidence
        return trial

    def after_result(self, slot: WorkerSlot, task: Task | None, outcome: Outcome) -> None:
        self.blame.note_result(slot.worker, outcome.loaded)
        if task is not None and not self._loader_state.good_batch and not self._is_stream and outcome.error is None:
            self._note_first_result(task, outcome)
        if slot.backoff.tries:
            waited = self.waited - (slot.backoff.since or 0)
            slot.backoff.reset()
            slot.wait_in_place, slot.second_opinion, slot.overruled = 0.0, None, 0
            self._reporter.report("recovered", f"loading again after {duration(waited)}.", slot.worker, waited=waited)

    def _note_first_result(self, task: Task, outcome: Outcome) -> None:
        good = [at for at in range(len(task.keys)) if at not in outcome.failures and at not in task.job.avoid]
        if outcome.loaded and good and task.job.purpose != Purpose.AWAIT:
            self.note_good_key(task, good[0])
            if task.job.purpose == Purpose.BATCH:
                self._loader_state.good_batch = [task.keys[position] for position in good]
            self._loader_state.proven |= task.evidence is not None and task.evidence.is_trial

    def note_good_key(self, task: Task, position: int) -> None:
        """So that there is a witness before the first batch is delivered."""
        if not self._loader_state.latest_good and not self._is_stream:
            self._loader_state.latest_good = task.keys[position : position + 1]

    def _after_stream_death(self, slot: WorkerSlot, death: Death, key: Any, convicted: bool, had_work: bool) -> None:
        if convicted and key is not NO_KEY and self._options.on_error != "raise":
            slot.convicted.append(BadKey(key, dataclasses.replace(death_messages.failure_of(death), after=death.items)))
        elif convicted:
            slot.deadly += 1
        if had_work and self._options.stream_recovery == "raise":
            why = 'stream_recovery="raise" recovers nothing.'
        elif slot.deadly >= DEATHS_WITHOUT_PROGRESS:
            why = f"{slot.deadly} items of one batch have done that. {USE_GUARDED}"
        else:
            self.report_death(
                death, "Restarted; what it had read and not sent is lost unless it can be read again.", key
            )
            return
        text = f"{self._reporter.origin(slot.worker, key)}: {death_messages.describe(death)}. {why}\n{death.stack}"
        slot.give_up(StreamDied(text.rstrip()))

    def after_recycling(self, slot: WorkerSlot, news: Recycled) -> None:
        if self._is_stream:
            slot.cause = death_messages.interruption(news.why)
        self._reporter.report("recycle", f"{news.why}. Recycled. {news.advice}".rstrip(), slot.worker, cause=news.cause)

    def after_waking(self, slot: WorkerSlot, outcome: Outcome, others_deliver: bool, others_are_up: bool) -> None:
        """A stream's replacement has answered."""
        origin = self._reporter.origin(slot.worker)
        if outcome.not_ready is not None:
            self._after_dormancy(slot, outcome.not_ready, others_deliver, others_are_up)
        elif outcome.broken is not None:
            slot.give_up(final_error(outcome.broken, origin))
        elif outcome.outage is not None:
            slot.give_up(outage_error(outcome.outage, origin, self._options.recovery_timeout))
        elif outcome.exhausted:
            slot.give_up(original_error(outcome.incidents[0].failure, f"Raised in {origin}, as for the keys after it."))
        elif slot.parked:
            slot.parked = False
            slot.backoff.reset()
            self._reporter.report("recovered", "its stream is producing again.", slot.worker)

    def _after_dormancy(self, slot: WorkerSlot, failure: Failure, others_deliver: bool, others_are_up: bool) -> None:
        now, limit = time.monotonic(), self._options.recovery_timeout
        if not slot.parked:
            others = "The others carry on" if others_deliver and others_are_up else "No other worker is producing"
            action = f"The new worker can't produce yet. {others}, and it is tried again every few seconds."
            self._reporter.report_failure("stream", failure, action, slot.worker)
        slot.parked = True
        if others_deliver:
            slot.backoff.reset()
        wait = _NOT_READY_INTERVAL if others_deliver else slot.backoff.next_wait(self.waited)
        if wait is not None:
            slot.start_at = now + wait
            return
        note = (
            f"Raised in {self._reporter.origin(slot.worker)}, which has been unable to produce since it was restarted. "
            f"No other worker has delivered for {duration(limit)} (recovery_timeout)."
        )
        slot.give_up(original_error(failure, note))

    def report_death(self, death: Death, action: str, key: Any = NO_KEY) -> None:
        self._reporter.report(
            "restart",
            f"{death_messages.describe(death)}. {action}{death_messages.fork_hint(death) * self._may_be_the_fork}",
            death.worker,
            key,
            cause=death.place,
            traceback=death.stack,
            pid=death.pid,
            reason=death.reason,
        )

    def _convict(self, slot: WorkerSlot, task: Task, death: Death) -> None:
        failure = death_messages.failure_of(death)
        if self._options.on_error == "raise":
            task.outcome = Outcome(error=failure.error, error_at=death.position)
        else:
            task.convicted = {**task.convicted, death.position: failure}
            task.avoid([death.position])
            task.redrawn = {at: each for at, each in task.redrawn.items() if at != death.position}
            has_loaded = self._loader_state.proven or self.blame.anything_loaded
            if has_loaded and len(task.convicted) > task.budget.allowed:  # each further one would cost two workers
                task.over_budget, task.outcome = True, Outcome(loaded=False)
        slot.catch_up()

    def after_outage(self, slot: WorkerSlot, failure: Failure) -> None:
        limit, now, origin = self._options.recovery_timeout, time.monotonic(), self._reporter.origin(slot.worker)
        if self._only_new_workers_fail(slot, failure):
            slot.give_up(original_error(failure, f"Raised in {origin}. {death_messages.ONLY_NEW_WORKERS_FAIL}"))
            return
        wait = slot.backoff.next_wait(self.waited)
        if wait is None:
            slot.give_up(outage_error(failure, origin, limit))
            return
        slot.start_at = now + wait
        if (
            slot.backoff.tries > _RESTARTS_BEFORE_WAITING_IN_PLACE
        ):  # new workers haven't helped, and may use something up
            left = slot.backoff.time_left(self.waited)
            slot.wait_in_place = min(limit - left, left - wait, _LONGEST_WAIT_IN_PLACE)
        if slot.pending:
            task = slot.pending[0]
            task.evidence = task.evidence or Evidence()
            task.acquit(task.evidence.note_outage())
            task.redrawn = {}
        if text := describe_outage(slot.backoff, self.waited):
            self._reporter.report_failure("outage", failure, text, slot.worker)

    def _only_new_workers_fail(self, slot: WorkerSlot, failure: Failure) -> bool:
        """Whether a running worker has loaded the very keys that this one's replacements keep failing on.

        That clears the storage, unless the error is an OSError: the other may have the files open already.
        """
        if failure.reason != "error" or self._is_stream or not slot.pending or slot.backoff.tries < 2:
            return False
        if any(isinstance(each, OSError) for each in chain_of(failure.error.open())):
            return False
        trial = slot.second_opinion
        if trial is not None and trial.outcome is None:
            return False
        if trial is not None and trial.outcome is not None:
            has_loaded = trial.fatal is None and trial.outcome.loaded and not trial.outcome.failures
            slot.overruled = slot.overruled + 1 if has_loaded else 0
        others = [other for other in self._slots if other is not slot and not other.backoff.tries and not other.fatal]
        slot.second_opinion = None
        if others and slot.overruled < _TIMES_OVERRULED:
            slot.second_opinion = self._trial_of(slot.pending[0].keys[:2], slot.pending[0], others[0])
            others[0].pending.append(slot.second_opinion)
        return slot.overruled >= _TIMES_OVERRULED

    def after_failed_start(self, slot: WorkerSlot, error: BaseException) -> None:
        now = time.monotonic()
        if slot.backoff.since is not None and (wait := slot.backoff.next_wait(self.waited)) is not None:
            slot.start_at = now + wait  # worker_init_fn may need the storage that is down
            return
        error = fit_to_raise(error)
        add_note(error, f"Raised while starting {self._reporter.origin(slot.worker)}.")
        slot.give_up(error)

    def after_refusal(self, slot: WorkerSlot, refusal: OSError) -> None:
        now = time.monotonic()
        wait = slot.backoff.next_wait(self.waited) if death_messages.is_passing(refusal) else None
        if wait is None:
            origin = self._reporter.origin(slot.worker)
            slot.give_up(death_messages.refusal_error(origin, refusal, self._options.recovery_timeout))
            return
        slot.start_at = now + wait
        if slot.backoff.tries == 1:
            self.report_refusal(refusal, slot.worker)

    def report_refusal(self, refusal: OSError, worker: int | None) -> None:
        text = f"the system refused a new process: {death_messages.name_limit(refusal)}. Trying again."
        self._reporter.report("refused", text, worker, errno=refusal.errno)

    def report_stall(self, slot: WorkerSlot, stall: Stalled) -> None:
        key = self._key_at(slot, stall.job, stall.position)
        text = death_messages.describe_stall(stall, self._forked and not self._loader_state.batches)
        self._reporter.report("stall", text, slot.worker, key, traceback=stall.stack, seconds=stall.seconds)

    def _key_at(self, slot: WorkerSlot, job: int, position: int | None) -> Any:
        if position is None or self._is_stream or not slot.pending or slot.pending[0].job.serial != job:
            return NO_KEY
        return slot.pending[0].keys[position]
