"""Running tasks on workers: assigning each task a worker, and turning the workers' messages into events.

Messages are acted on, and errors raised, only inside `next()`. The slots hold all that is
needed to go on, so any process, or all of them, can be replaced at any moment.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import time
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from .._faults.backoff import Backoff
from .._faults.blame import DEATHS_WITHOUT_PROGRESS
from .._faults.errors import LoaderError
from .._faults.hangs import FIRST_ITEM_WAIT, FIRST_REPORT, SHORT_TIME_TO_FINISH, TIME_TO_FINISH
from .._faults.pickled_error import PickledError
from .._faults.records import Death, Notice, Phase, Stalled
from .._fetch.answers import Batch, BatchError, NoBatchYet, NotReady, Outage, Ready, SetBack, WorkerFailed
from .._fetch.jobs import Job
from .._fetch.source import Restoration, Source
from .._fetch.tasks import Fatal, SavedWorker, Task, first_finished
from .._observe import messages
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform.generator_states import RngState
from .._processes.messages import Recycled, Result, Unstartable
from .._processes.supervisor import Left, Refused
from .._processes.workers import Connected, Link, SupervisorLost, WorkerLost, Workers
from .._text import duration, show_error
from .._tuning.look_ahead import NO_JOB
from .._tuning.scheduler import Scheduler
from .pinning import Pinner
from .worker_actions import WorkerActions
from .worker_slot import WorkerSlot, unpacked
from .worker_state import Event, State

_MESSAGES_CAN_WAIT = 0.001  # seconds; if a batch is ready and messages were read this recently, don't poll again
_SHORTEST_STALL = 1.0  # of a seek, however small `recovery_timeout` is
_WORKING, _ANSWERED = State.WORKING, Event.ANSWERED  # looked up for every batch
_EVENT_FOR_ANSWER: dict[type, Event] = {
    Ready: Event.RESTORED,
    NotReady: Event.NOT_READY,
    Outage: Event.OUTAGE,
    SetBack: Event.SET_BACK,
}
_EVENT_FOR_MESSAGE: dict[type, Event] = {
    Connected: Event.STARTED,
    Refused: Event.REFUSED,
    Unstartable: Event.SETUP_FAILED,
    Recycled: Event.RECYCLED,
    Left: Event.LEFT,
    Death: Event.DIED,
}


class Platform(NamedTuple):
    launch: Callable[[int], Workers]  # given how many to start
    encode: Callable[[Any], Any]  # encodes keys for sending to a worker
    forks: bool
    keeps_positions: bool  # workers report their RNG states, and can be restored to them


def _shut_down_in_turn(workers: Workers, turn: Any) -> None:
    with turn:
        workers.shut_down()


class Pool:
    def __init__(
        self,
        source: Source,
        platform: Platform,
        loader_state: LoaderState,
        reporter: Reporter,
        pinner: Pinner | None,
        window: int,
        in_order: bool,
    ) -> None:
        self.window = window
        self.keeps_positions = platform.keeps_positions
        self._platform = platform
        self._loader_state = loader_state
        self._timings = loader_state.timings
        self._reporter = reporter
        self._pinner = pinner
        self._in_order = in_order
        self._limit = source.spec.options.recovery_timeout
        self._actions = WorkerActions(source, loader_state, reporter, pinner, platform.forks)
        self.slots, self._turns = self._actions.slots, self._actions.turns
        self._wanted = source.spec.first_workers
        self._in_use = self.slots[: self._wanted]  # and any that have been wanted since
        for slot in self.slots[self._wanted :]:
            self._actions.feed(slot, Event.RETIRED)
        self.scheduler: Scheduler | None = None
        # The latest job, for restoring a worker whose turns are being skipped.
        self._latest: tuple[Job, Any] | None = None
        self._workers: Workers | None = None
        self._launch_backoff = Backoff(self._limit)
        self._launch_at = self._listened_at = 0.0
        self._lost_supervisors = 0  # since the last answer
        self._fatal: BaseException | None = None
        # Set between steps that belong together; stays set if an exception, such as Ctrl-C, comes between them.
        self._mid_update = False
        self._turn = threading.RLock()  # to use the workers' links, which the pinning thread does too
        if pinner is not None:
            weakref.finalize(self, pinner.close)
        self._launch()

    # Tasks

    def begin_epoch(self, epoch: int) -> None:
        """Tasks left over from the last epoch are still done, as in torch, since they move the workers' generators."""
        self._turns.begin_epoch()
        self._actions.epoch = epoch
        for slot in self._in_use:
            slot.position.begin_epoch()
        if self.scheduler is not None:
            self.scheduler.begin_epoch()

    def submit(self, task: Task) -> bool:
        if self.scheduler is not None and (task.worker is None or task.worker >= self._wanted):
            self._follow(self.scheduler)
            task.worker = self.scheduler.choose_worker()
        if task.worker is None:
            task.worker = self._turns.take_turn(
                None if self._in_order else [len(slot.pending) for slot in self._in_use]
            )
            if task.worker is None:
                return False
        slot = self.slots[task.worker]
        if slot.error is not None:
            task.answer = WorkerFailed(slot.error)
            return True
        try:
            task.encoded = self._platform.encode(task.given)
        except Exception as error:
            task.answer = BatchError(PickledError(error))
        else:
            slot.position.note_job(task.job)
            slot.pending.append(task)
            self._latest = task.job, task.encoded
        return True

    def dispatch(self) -> None:
        with self._turn:
            self._dispatch()

    def _dispatch(self) -> None:
        workers = self._workers
        if workers is None or self._mid_update:
            return
        self._mid_update = True
        if self.scheduler is not None:
            self._follow(self.scheduler)
        for slot in self._in_use:
            if slot.state is not _WORKING:
                self._bring_back(slot)
            if slot.state is _WORKING and self._is_surplus(slot):
                self._actions.feed(slot, Event.RETIRED)
            if slot.state is _WORKING and slot.process is not None and slot.process.jobs < len(slot.pending):
                slot.send_jobs(self._platform.encode)
        workers.flush()
        self._mid_update = False
        if self._pinner is not None:
            self._pinner.expect_batches()

    def _follow(self, scheduler: Scheduler) -> None:
        if scheduler.workers > len(self._in_use):
            self._in_use = self.slots[: scheduler.workers]
        self._wanted = scheduler.workers

    def _is_surplus(self, slot: WorkerSlot) -> bool:
        return slot.worker >= self._wanted and not slot.pending

    def _bring_back(self, slot: WorkerSlot) -> None:
        """Advance a worker that isn't WORKING: end its backoff when due, and restore it once it has a job."""
        is_skipped = slot.worker in self._turns.skipped
        is_due = slot.restart_at <= time.monotonic()
        if slot.state is State.BACKING_OFF and is_due and not self._is_surplus(slot):
            self._actions.feed(slot, Event.TIME_UP)
        elif slot.state is State.RESTORING and slot.process is not None and slot.process.asked_at is None and is_due:
            next_job = (slot.pending[0].job, slot.pending[0].encoded) if slot.pending else None
            restoration = slot.position.restore(
                slot.process.link.send, next_job or (self._latest if is_skipped else None)
            )
            if restoration is Restoration.DONE:
                self._actions.feed(slot, Event.RESTORED)
            elif restoration is Restoration.ASKED:
                slot.process.asked_at = time.monotonic()
        if slot.pending and slot.state is State.RESTORING:
            self._check_pace_of_restoring(slot)
        if slot.pending and slot.worker in self._turns.skipped and self._turns.others_deliver(slot.worker):
            slot.answer_all(NoBatchYet())

    def _check_pace_of_restoring(self, slot: WorkerSlot) -> None:
        process, usual = slot.process, 3 * slot.position.saved.history.first_item_seconds
        if process is None or process.asked_at is None:
            return
        link, now = process.link, time.monotonic()
        if link.is_setting_up or link.beat != process.progress[0]:  # start-up time doesn't count against the dataset
            process.progress = link.beat, self._actions.waited
            process.asked_at = now if link.is_setting_up else process.asked_at
        if not slot.position.may_give_up_turns:
            if (stalled := self._actions.waited - process.progress[1]) > max(self._limit, usual, _SHORTEST_STALL):
                self._actions.give_up(slot, messages.stuck_seek(self._reporter.origin(slot.worker), stalled))
        elif slot.worker not in self._turns.skipped and self._turns.others_deliver(slot.worker):
            is_late = not link.has_loaded and now - process.asked_at > max(FIRST_ITEM_WAIT, usual)
            if is_late:
                self._actions.feed(slot, Event.SLOW_TO_RESTORE, now - process.asked_at)

    def await_workers(self, seconds: float) -> None:
        began, next_report = time.monotonic(), FIRST_REPORT
        while (workers := self._workers) is not None and (waited := time.monotonic() - began) < seconds:
            if all(slot.process or slot.error or slot.wait.backoff.tries for slot in self.slots[: self._wanted]):
                return
            if waited > next_report:
                next_report *= 2
                text = f"no workers after {duration(waited)}: the supervisor is still starting."
                self._reporter.report("stall", text, pid=workers.supervisor_pid, seconds=waited)
            with self._turn:
                self._listen(workers, min(0.25, seconds - waited), None)

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        if self.scheduler is None:
            with self._turn:
                return self._wait(tasks, seconds)
        if len(tasks) == 1:
            self._note_awaited(tasks[0])
        with self._turn:
            task = self._wait(tasks, seconds)
        if task is not None:
            self._note_awaited(task)
        return task

    def _note_awaited(self, task: Task) -> None:
        if task.worker is not None and (process := self.slots[task.worker].process) is not None:
            process.link.note_awaited(task.job.serial)

    def read_ahead(self) -> bool:
        """For the pinning thread, so that a batch which comes during the trainer's step is pinned during it."""
        if not self._turn.acquire(blocking=False):
            return True
        try:
            if self._workers is None or self._mid_update:
                return False
            self._workers.read_ahead(self._unpack_early)
            return any(slot.process and slot.process.jobs > slot.process.link.results_ahead for slot in self._in_use)
        finally:
            self._turn.release()

    def _unpack_early(self, link: Link, result: Result) -> Result:
        answer = result.answer
        return result._replace(answer=unpacked(answer, link, self._pinner)) if isinstance(answer, Batch) else result

    def _wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        if self._mid_update:
            self._replace_after_interruption()
        if self._workers is None and self._fatal is None:
            time.sleep(max(0, min(seconds, self._launch_at - time.monotonic())))
            if self._launch_at <= time.monotonic():
                self._launch()
        task = first_finished(tasks)
        if task is not None and time.monotonic() - self._listened_at < _MESSAGES_CAN_WAIT:
            return task
        if self._workers is not None:
            self._listen(self._workers, 0 if task else seconds, tasks[0].worker if tasks and not task else None)
        task = first_finished(tasks)
        if task is None and self._fatal is not None:
            raise Fatal(self._fatal)
        return task

    def end_epoch(self) -> None:
        with self._turn:
            if self._workers is not None and not self._mid_update:
                self._mid_update = True
                self._workers.return_blocks(at_end_of_epoch=True)
                self._mid_update = False

    # Saved states

    def settled_workers(self, check_time: Callable[[], None]) -> list[SavedWorker]:
        if not self._platform.keeps_positions:
            return []
        while any(slot.pending for slot in self._in_use) and self._fatal is None:
            check_time()
            with contextlib.suppress(Fatal):  # next() raises it
                self.wait([next(slot.pending[-1] for slot in self._in_use if slot.pending)], 0.25)
        return [copy.deepcopy(slot.position.saved) for slot in self.slots]

    def resume(self, workers: list[SavedWorker], next_worker: int) -> None:
        self._turns.begin_epoch(next_worker)
        for slot, saved in zip(self.slots, workers):
            slot.position.load(saved)

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:
        states.clear()  # workers have generators of their own

    # Messages

    def _listen(self, workers: Workers, seconds: float, for_worker: int | None) -> None:
        if seconds > 0:
            for slot in self._in_use:
                if slot.state is State.BACKING_OFF and not self._is_surplus(slot):
                    seconds = min(seconds, slot.restart_at - time.monotonic())
            self._mid_update = True
            workers.return_blocks(at_end_of_epoch=False)
            self._mid_update = False
        began = time.monotonic()
        workers.wait(seconds, for_worker)
        self._listened_at = time.monotonic()
        waited = max(0.0, min(seconds, self._listened_at - began))  # any longer was spent suspended
        self._actions.waited += waited
        scheduler = self.scheduler
        if scheduler is not None:
            scheduler.note_wait(waited)
        self._mid_update = True
        are_stranded = False
        for worker, message in workers.messages():
            if type(message) is Result and worker is not None:
                slot = self.slots[worker]
                if slot.state is _WORKING:  # restoring a worker is no progress
                    self._lost_supervisors = 0
                if message.cost is not None and scheduler is not None:
                    scheduler.note_cost(message.cost)
                self._actions.feed(slot, _EVENT_FOR_ANSWER.get(type(message.answer), _ANSWERED), message)
            else:
                self._handle_message(worker, message)
                are_stranded |= worker is not None and self.slots[worker].position.strands_others
        if self._actions.must_fork_again:
            self._fork_again()
        elif are_stranded:
            self._replace_stranded()
        self._mid_update = False
        self._dispatch()
        self._timings.receiving += time.monotonic() - self._listened_at

    def _handle_message(self, worker: int | None, message: Any) -> None:
        if isinstance(message, Connected) and self.scheduler is not None:
            message.link.note_awaited(NO_JOB)  # or its lead has no limit until its turn comes
        if isinstance(message, Notice):
            if worker is None or not self.slots[worker].position.takes(message):
                self._reporter.report_notice(message, worker)
        elif worker is None:
            self._replace_supervisor(message)
        elif isinstance(message, Stalled):
            self._actions.report_stall(self.slots[worker], message)
        elif isinstance(message, WorkerLost):
            self._actions.give_up(self.slots[worker], message.error)
        elif self.scheduler is None or not self._does_without(self.scheduler, self.slots[worker], message):
            self._actions.feed(self.slots[worker], _EVENT_FOR_MESSAGE[type(message)], message)

    def _does_without(self, scheduler: Scheduler, slot: WorkerSlot, message: Any) -> bool:
        """If the message says that a worker which autotune added can't start, give its jobs to the others."""
        if isinstance(message, Death) and message.phase is Phase.STARTING and message.reason is not None:
            why = messages.describe(message)
        elif isinstance(message, (Refused, Unstartable)):
            why = show_error(message.error if isinstance(message, Refused) else message.error.open())
        else:
            return False
        if not scheduler.give_up_on(slot.worker, why, for_good=isinstance(message, Death)):
            return False
        self._follow(scheduler)
        while slot.pending:
            self.submit(slot.pending.popleft())
        self._actions.feed(slot, Event.LEFT if isinstance(message, Death) else Event.RETIRED)
        if slot.process is None:
            self._actions.workers.forget(slot.worker)
        return True

    # All the workers at once

    def _launch(self) -> None:
        try:
            self._workers = self._actions.workers = self._platform.launch(len(self._in_use))
        except OSError as refusal:
            now = time.monotonic()
            wait = self._launch_backoff.next_wait(now) if messages.is_transient(refusal) else None
            if wait is None:
                self._fatal = messages.refusal_error(self._reporter.origin(), refusal, self._limit)
                return
            self._launch_at = now + wait
            if self._launch_backoff.tries == 1:
                self._reporter.report("refused", messages.describe_refusal(refusal), errno=refusal.errno)
            return
        self._finalizer = weakref.finalize(self, _shut_down_in_turn, self._workers, self._turn)
        self._launch_backoff.reset()

    def _shut_down(self, why: str, seconds: float = 0.0) -> list[Death | SupervisorLost]:
        losses = []
        if self._workers is not None:
            losses = self._workers.shut_down(seconds)
            self._workers = None
            self._finalizer.detach()
            del self._actions.workers
        for slot in self._in_use:
            self._actions.feed(slot, Event.ALL_REPLACED, why)
            self._fatal = slot.position.note_all_ended() or self._fatal
        self._mid_update = False
        return losses

    def _replace_after_interruption(self) -> None:
        """Half-read messages can't be trusted, so replace the workers and redo their batches."""
        why = "an exception, such as Ctrl-C, came while the trainer was talking to its workers"
        if not self._platform.keeps_positions:  # new workers would repeat random numbers
            self._fatal = LoaderError(f"{why}. Without a supervisor they can't be replaced, so this epoch can't go on.")
        self._shut_down(why)
        if self._fatal is not None:
            return
        self._loader_state.processes.add_restarts(len(self._in_use))
        self._reporter.report(
            "supervisor", f"{why}. Starting new ones, from the dataset as it is now; no batch is lost."
        )

    def let_workers_go(self) -> None:
        with self._turn:
            if self._platform.keeps_positions and self._workers is not None:
                was_mid_update = self._mid_update
                self._shut_down("the loader was interrupted", 0.0 if was_mid_update else SHORT_TIME_TO_FINISH)
                self._mid_update = was_mid_update

    def _fork_again(self) -> None:
        self._actions.must_fork_again = False
        self._shut_down("the workers were forked again after a deadlock")
        for slot in self._in_use:
            for task in slot.pending:
                task.acquit()
        self._loader_state.processes.add_restarts(len(self._in_use))
        self._launch()

    def _replace_stranded(self) -> None:
        self._shut_down("the worker was waiting for one that had ended")
        if self._fatal is None:
            self._loader_state.processes.add_restarts(len(self._in_use))
            self._reporter.report("supervisor", "the other workers were waiting for that one, so all are replaced.")
            self._launch()

    def _replace_supervisor(self, loss: SupervisorLost) -> None:
        self._shut_down("the worker was lost with its supervisor")
        self._lost_supervisors += 1
        what = messages.describe_supervisor(loss.pid, loss.status)
        if loss.never_ran and loss.status is not None and loss.status > 0:
            self._fatal = messages.supervisor_cannot_start(self._reporter.origin(), what)
        elif self._lost_supervisors >= DEATHS_WITHOUT_PROGRESS:
            self._fatal = messages.supervisors_keep_dying(self._reporter.origin(), what)
        elif self._fatal is None:
            self._loader_state.processes.add_restarts(len(self._in_use))
            text = f"{what}. Starting another, with new workers, from the dataset as it is now; no batch is lost."
            self._reporter.report("supervisor", text, pid=loss.pid)
            self._launch()

    def close(self, seconds: float = TIME_TO_FINISH) -> None:
        with self._turn:
            losses = self._shut_down("the loader was closed", seconds)
        for loss in losses:
            if isinstance(loss, Death):
                self._actions.report_death(loss, "No batch was lost.")
            else:
                text = f"{messages.describe_supervisor(loss.pid, loss.status)}. No batch was lost."
                self._reporter.report("supervisor", text, pid=loss.pid)
        if self._pinner is not None:
            self._pinner.close()
