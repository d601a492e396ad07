"""Carrying out the table in `_engine/worker_state.py`. Each action is a method, which gets the event's data."""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any

from .._faults.blame import Evidence, Verdict
from .._faults.pickled_error import add_note
from .._faults.records import ON_A_SAMPLE, Death, Failure, Phase, Stalled
from .._fetch.answers import (
    EndOfStream,
    FatalError,
    NeverYielded,
    NotReady,
    Outage,
    OutageTimedOut,
    SetBack,
    TooManyBadKeys,
    WorkerFailed,
    shows_that_samples_load,
)
from .._fetch.heartbeat import describe_outage
from .._fetch.source import Circumstances, Source
from .._fetch.tasks import Fatal
from .._observe import messages
from .._observe.loader_state import LoaderState
from .._observe.messages import final_error, fit_to_raise, original_error, outage_error
from .._observe.reporter import NO_KEY, Reporter
from .._processes.messages import Recycled, Result, Retire, Unstartable
from .._processes.supervisor import Refused
from .._processes.workers import Connected, Workers
from .._text import duration
from .pinning import Pinner
from .round_robin import RoundRobin
from .worker_slot import OutageWait, Process, WorkerSlot
from .worker_state import TRANSITIONS, Event, State

_NOT_READY_INTERVAL = 1.0
_LONGEST_WAIT_IN_PLACE = 30.0
_FORKING_AGAIN = (
    "Other workers have deadlocked there too, so a lock may have been held at the moment of the fork. Forking once "
    "more, from the dataset as it is now."
)


class WorkerActions:
    workers: Workers  # the pool sets it at each launch

    def __init__(
        self, source: Source, loader_state: LoaderState, reporter: Reporter, pinner: Pinner | None, forked: bool
    ) -> None:
        spec = source.spec
        self._limit = spec.options.recovery_timeout
        self._loader_state = loader_state
        self._reporter = reporter
        self._pinner = pinner
        self._forked = forked
        self._blame = source.make_blame(loader_state, forked)
        self.slots = [
            WorkerSlot(worker, source.make_position(worker, loader_state, reporter), self._limit)
            for worker in range(spec.workers)
        ]
        self.turns = RoundRobin(spec.first_workers)
        self.epoch = -1
        self.must_fork_again = False  # for the pool to act on
        self.waited = 0.0  # the clock of `recovery_timeout`, which runs only while the trainer waits

    def feed(self, slot: WorkerSlot, event: Event, data: Any = None) -> None:
        slot.state, actions = TRANSITIONS[slot.state, event]
        for action in actions:
            getattr(self, action._value_)(slot, data)

    def give_up(self, slot: WorkerSlot, error: BaseException) -> None:
        slot.error = slot.error or error  # before the state changes, so that Ctrl-C can't leave FAILED without it
        self.feed(slot, Event.GAVE_UP)

    # Processes

    def ask_for_process(self, slot: WorkerSlot, _: None) -> None:
        self.workers.request(slot.worker, slot.is_retry)
        slot.is_retry = False

    def connect(self, slot: WorkerSlot, message: Connected) -> None:
        slot.process, slot.restart_at = Process(message.link), 0.0

    def disconnect(self, slot: WorkerSlot, _: object) -> None:
        slot.process = None

    def forget_if_retired(self, slot: WorkerSlot, _: object) -> None:
        if slot.process is not None and slot.process.is_retired:
            self.workers.forget(slot.worker)

    def ask_to_leave(self, slot: WorkerSlot, _: None) -> None:
        assert slot.process is not None
        slot.process.link.send(Retire())
        slot.process.is_retired = True

    def note_interruption(self, slot: WorkerSlot, why: str) -> None:
        slot.drop_finished()
        slot.position.interrupt(messages.interruption(why))

    def report_recycling(self, slot: WorkerSlot, message: Recycled) -> None:
        slot.drop_finished()
        slot.position.interrupt(messages.interruption(message.why, message.cause))
        if message.cause == "collate":
            slot.pending[0].job = slot.pending[0].job._replace(copies_first=True)
        self._reporter.report(
            "recycle", f"{message.why}. Recycled. {message.advice}".rstrip(), slot.worker, cause=message.cause
        )

    def fail_jobs(self, slot: WorkerSlot, _: object) -> None:
        """The error is raised when this worker's turn comes, after the batches that are ready."""
        assert slot.error is not None
        self.turns.skipped.discard(slot.worker)
        slot.answer_all(WorkerFailed(slot.error))

    # Answers

    def accept_answer(self, slot: WorkerSlot, result: Result) -> None:
        task = slot.accept(result, self._pinner)
        self._blame.note_result(slot.worker, shows_that_samples_load(result.answer))
        slot.position.note_answer(task, self._may_be_the_fork)
        if slot.wait.backoff.tries:
            waited = self.waited - (slot.wait.backoff.since or 0)
            slot.wait = OutageWait(self._limit)
            self._reporter.report("recovered", f"loading again after {duration(waited)}.", slot.worker, waited=waited)
        if type(result.answer) is EndOfStream and task.job.epoch == self.epoch:
            self.turns.ended.add(slot.worker)

    def check_restoration(self, slot: WorkerSlot, result: Result) -> None:
        """Handle a restore that did not end in `Ready`. A fault that isn't fatal will recur with the first job."""
        answer, origin = result.answer, self._reporter.origin(slot.worker)
        if isinstance(answer, FatalError):
            self.give_up(slot, final_error(answer.error, origin))
        elif isinstance(answer, OutageTimedOut):
            self.give_up(slot, outage_error(answer.failure, origin, self._limit))
        elif isinstance(answer, TooManyBadKeys):
            note = f"Raised in {origin}. The keys after it failed too."
            self.give_up(slot, original_error(answer.keys[0].failure, note))
        elif isinstance(answer, NeverYielded):
            self.give_up(slot, original_error(answer.failure, f"Raised in {origin}, whose stream has never yielded."))
        else:
            self.take_turns(slot, None)

    def take_turns(self, slot: WorkerSlot, _: object) -> None:
        assert slot.process is not None
        slot.process.asked_at = None
        if slot.worker in self.turns.skipped:
            self.turns.skipped.remove(slot.worker)
            slot.wait = OutageWait(self._limit)
            self._reporter.report("recovered", "its stream is producing again.", slot.worker)

    def skip_turns(self, slot: WorkerSlot, waited: float) -> None:
        """Skip this worker's turns. Its stream may be waiting for the trainer, so waiting for it could deadlock."""
        self.turns.skipped.add(slot.worker)
        text = f"the new worker has had no item for {duration(waited)}. It gives up its turns until it has one."
        self._reporter.report("stream", text, slot.worker)

    # Deaths

    def assign_blame(self, slot: WorkerSlot, death: Death) -> None:
        circumstances = self._circumstances_of(death, slot)
        death, blame = circumstances.death, self._blame
        # A death that comes with the one for which the trainer is about to fork again says nothing new.
        verdict = Verdict.REDO if self.must_fork_again else slot.position.weigh(circumstances, blame)
        stalled = min(death.stalled, self.waited - slot.died_at)
        slot.restart_at, slot.died_at = 0.0, self.waited
        slot.position.interrupt(messages.failure_of(death, again=False))
        if death.reason == "hang" and blame.is_familiar(death):
            self.workers.note_known_hang(death.trace)
        if verdict is Verdict.OUTAGE:
            self._wait_out(slot, messages.failure_of(death, again=False), stalled)
        elif verdict is Verdict.FORK_AGAIN:
            self.must_fork_again = True
            self.report_death(death, _FORKING_AGAIN, circumstances.key)
        elif verdict.ends_the_run:
            origin = self._reporter.origin(slot.worker, circumstances.key)
            self.give_up(slot, messages.death_error(origin, death, verdict, self._may_be_the_fork))
        else:
            try:
                what_was_done = slot.position.act_on(verdict, circumstances, slot.pending)
            except Fatal as fatal:
                self.give_up(slot, fatal.error)
                return
            slot.drop_finished()
            self.report_death(death, what_was_done, circumstances.key)

    def _circumstances_of(self, death: Death, slot: WorkerSlot) -> Circumstances:
        assert slot.process is not None
        had_work = slot.process.jobs > 0 or slot.process.asked_at is not None
        task = slot.pending[0] if slot.pending and had_work else None
        key = self._key_at(slot, death.job, death.position if death.phase in ON_A_SAMPLE else None)
        if death.note:
            with contextlib.suppress(Exception):
                key = pickle.loads(death.note)
        if task is not None:
            task.evidence = task.evidence or Evidence()
            if task.job.serial != death.job and death.phase is not Phase.STARTING:
                death = death.between_jobs()
        return Circumstances(death, task, key, had_work, self._may_be_the_fork)

    def _key_at(self, slot: WorkerSlot, job: int, position: int | None) -> Any:
        if position is None or not slot.pending or slot.pending[0].job.serial != job:
            return NO_KEY
        return slot.position.key_at(slot.pending[0], position)

    @property
    def _may_be_the_fork(self) -> bool:
        return self._forked and not self._blame.any_batch_done

    def report_death(self, death: Death, what_was_done: str, key: Any = NO_KEY) -> None:
        hint = messages.fork_hint(death) if self._may_be_the_fork else ""
        text = f"{messages.describe(death)}. {what_was_done}{hint}"
        details = {"cause": death.place, "traceback": death.stack, "pid": death.pid, "reason": death.reason}
        self._reporter.report("restart", text, death.worker, key, **details)  # type: ignore[arg-type]

    def report_stall(self, slot: WorkerSlot, stall: Stalled) -> None:
        key = self._key_at(slot, stall.job, stall.position)
        text = messages.describe_stall(stall, self._forked and not self._loader_state.batches)
        self._reporter.report("stall", text, slot.worker, key, traceback=stall.stack, seconds=stall.seconds)

    # Waits

    def _back_off(self, slot: WorkerSlot) -> float | None:
        """Schedule the next process, and return the wait. None if `recovery_timeout` is up."""
        wait = slot.wait.backoff.next_wait(self.waited)
        if wait is not None:
            slot.restart_at = time.monotonic() + wait
        return wait

    def wait_for_system(self, slot: WorkerSlot, message: Refused) -> None:
        if not messages.is_transient(message.error) or self._back_off(slot) is None:
            origin = self._reporter.origin(slot.worker)
            self.give_up(slot, messages.refusal_error(origin, message.error, self._limit))
        elif slot.wait.backoff.tries == 1:
            self._reporter.report(
                "refused", messages.describe_refusal(message.error), slot.worker, errno=message.error.errno
            )

    def wait_if_in_outage(self, slot: WorkerSlot, message: Unstartable) -> None:
        """During an outage, back off: `worker_init_fn` may need the storage. At any other time, raise its error."""
        if slot.wait.backoff.since is None or self._back_off(slot) is None:
            error = fit_to_raise(message.error.open())
            add_note(error, f"Raised while starting {self._reporter.origin(slot.worker)}.")
            self.give_up(slot, error)

    def wait_for_data(self, slot: WorkerSlot, result: Result) -> None:
        assert isinstance(result.answer, NotReady)
        assert slot.process is not None
        slot.process.asked_at = None
        failure, others_deliver = result.answer.failure, self.turns.others_deliver(slot.worker)
        if slot.worker not in self.turns.skipped:
            self.turns.skipped.add(slot.worker)
            are_up = others_deliver and any(other.state is State.WORKING for other in self.slots)
            others = "The others carry on" if are_up else "No other worker is producing"
            text = f"The new worker can't produce yet. {others}, and it is tried again every second."
            self._reporter.report_failure("stream", failure, text, slot.worker)
        if others_deliver:
            slot.wait, slot.restart_at = OutageWait(self._limit), time.monotonic() + _NOT_READY_INTERVAL
        elif self._back_off(slot) is None:
            note = (
                f"Raised in {self._reporter.origin(slot.worker)}, which has been unable to produce since it was "
                f"restarted. No other worker has delivered for {duration(self._limit)} (recovery_timeout)."
            )
            self.give_up(slot, original_error(failure, note))

    def note_setback(self, slot: WorkerSlot, result: Result) -> None:
        assert isinstance(result.answer, SetBack)
        slot.position.set_back(result.answer.setback)
        slot.restart_at, slot.is_retry = 0.0, True

    def wait_for_storage(self, slot: WorkerSlot, result: Result) -> None:
        assert isinstance(result.answer, Outage) and slot.process is not None
        slot.is_retry = slot.process.asked_at is not None  # it failed to seek
        self._wait_out(slot, result.answer.failure)

    def _wait_out(self, slot: WorkerSlot, failure: Failure, already: float = 0.0) -> None:
        """`already` is how long the trainer has waited for a control that hung."""
        backoff = slot.wait.backoff
        if backoff.since is None:
            backoff.since = self.waited - already
        if (already and already >= self._limit) or (wait := self._back_off(slot)) is None:
            self.give_up(slot, outage_error(failure, self._reporter.origin(slot.worker), self._limit))
            return
        # Each restart may use up a resource, so the processes wait ever longer themselves.
        left = backoff.time_left(self.waited)
        slot.wait.seconds_in_place = max(0.01, min(2.0**backoff.tries, left - wait, _LONGEST_WAIT_IN_PLACE))
        if slot.pending:
            slot.pending[0].redrawn = {}
        if text := describe_outage(backoff, self.waited):
            self._reporter.report_failure("outage", failure, text, slot.worker)
