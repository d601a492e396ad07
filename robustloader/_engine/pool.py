"""Running tasks on supervised workers.

    trainer ── keys, freed blocks ──▶ workers       a channel for each life of a worker
       │    ◀── batch descriptions ──    ▲          batch bytes in the worker's arena
       └──── deaths, stalls ──── supervisor

There is no thread: messages are read, and errors raised, only inside `next()`. The lanes hold all
that is needed to go on, so any process, or all of them, can be replaced at any moment.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from typing import Any, Sequence

from .._core.backoff import Backoff
from .._core.blame import DEATHS_WITHOUT_PROGRESS
from .._core.errors import WorkerDied
from .._core.faults import Death
from .._core.hangs import FIRST_REPORT
from .._core.jobs import Job, LoaderSpec, Notice, Outcome
from .._core.pickled_error import PickledError
from .._core.round_robin import RoundRobin
from .._core.stream_history import StreamHistory
from .._core.tasks import Fatal, Task, first_finished
from .._core.text import duration
from .._observe import death_messages
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform.generators import RngState
from .._sources.stream.resumption import FIRST_ITEM_WAIT, RESUMED
from .._transport import encoding
from .._transport.channel import wait_for
from .._transport.messages import (
    EnsureWorker,
    KnownHang,
    Left,
    Recycled,
    Refused,
    Result,
    Stalled,
    Started,
    Unstartable,
)
from .pinning import Pinner
from .recovery import Recovery
from .supervised import Link, SupervisorHandle
from .worker_slot import WorkerSlot

_NEWS_CAN_WAIT = 0.001  # seconds, when the batch is ready


class Pool:
    def __init__(
        self,
        spec: LoaderSpec,
        loader_state: LoaderState,
        reporter: Reporter,
        method: str,
        window: int,
        in_order: bool,
        pinner: Pinner | None,
    ) -> None:
        self.window = window
        self._spec = spec
        self._loader_state = loader_state
        self._reporter = reporter
        self._method = method
        self._in_order = in_order
        self._pinner = pinner
        self._slots = [WorkerSlot(worker, spec.options.recovery_timeout) for worker in range(spec.workers)]
        self._recovery = Recovery(spec, loader_state, reporter, self._slots, forked=method == "fork")
        self._turns = RoundRobin(spec.workers)
        self._epoch = -1
        self._latest: tuple[Job, encoding.Sealed] | None = None  # to wake a stream that has no task
        self._crew: SupervisorHandle | None = None
        self._launch_backoff = Backoff(spec.options.recovery_timeout)
        self._launch_at = self._listened_at = 0.0
        self._lost_supervisors = 0  # since the last result
        self._fatal: BaseException | None = None
        self._torn = False  # an exception, such as Ctrl-C, came between two steps that belong together
        if pinner is not None:
            weakref.finalize(self, pinner.close)
        self._launch()

    def begin_epoch(self) -> None:
        """What the last epoch left pending is still done, as in torch: it moves the workers' generators."""
        self._turns = RoundRobin(len(self._slots))
        self._epoch += 1
        for slot in self._slots:
            slot.convicted.clear()

    def submit(self, task: Task) -> bool:
        if task.worker is None:
            loads = None if self._in_order else [len(slot.pending) for slot in self._slots]
            parked = [slot.worker for slot in self._slots if slot.parked] if self._spec.is_stream else ()
            task.worker = self._turns.take_turn(loads, parked)
            if task.worker is None:
                return False
        slot = self._slots[task.worker]
        if slot.fatal is not None:
            task.fail(slot.fatal)
            return True
        try:
            task.encoded = encoding.encode(task.given)
        except Exception as error:
            task.outcome = Outcome(error=PickledError(error))
        else:
            slot.pending.append(task)
            self._latest = task.job, task.encoded
        return True

    def dispatch(self) -> None:
        crew = self._crew
        if crew is None or self._torn:
            return
        self._torn = True
        for slot in self._slots:
            link = crew.links.get(slot.worker)
            recovering = slot.cause is not None and (link is None or not link.resumed)
            if recovering:
                self._let_others_pass(slot, link)
            if link is None:
                if slot.start_at is not None and slot.start_at <= time.monotonic():
                    slot.start_at = None
                    crew.channel.send(EnsureWorker(slot.worker, is_retry=slot.parked))
                continue
            if link.channel.backlog:
                link.flush()
            if recovering:
                slot.find_position(link, self._loader_state, self._latest)
            elif link.dispatched < len(slot.pending):
                slot.dispatch(link, self._loader_state)
        crew.channel.flush()
        self._torn = False

    def _others_deliver(self, slot: WorkerSlot) -> bool:
        others = (other for other in self._slots if other is not slot)
        return any(not other.parked and other.worker not in self._turns.ended for other in others)

    def _others_are_up(self, slot: WorkerSlot) -> bool:
        """As against being replaced themselves, with no answer yet."""
        links = self._crew.links if self._crew is not None else {}
        return any(
            other is not slot
            and not other.parked
            and other.worker in links
            and (other.cause is None or links[other.worker].resumed)
            for other in self._slots
        )

    def _let_others_pass(self, slot: WorkerSlot, link: Link | None) -> None:
        """A stream that can't produce yet may be waiting for the trainer, which must then not wait for it."""
        if not slot.pending or not self._others_deliver(slot):
            return
        if not slot.parked and link is not None and link.waking_since is not None and not link.has_loaded:
            if self._method != "fork" and not link.has_begun:  # importing and unpickling aren't the stream's time
                link.waking_since = time.monotonic()
            waited = time.monotonic() - link.waking_since
            if waited > max(FIRST_ITEM_WAIT, 3 * slot.history.first_item_seconds):
                slot.parked = True
                text = f"the new worker has had no item for {duration(waited)}. It gives up its turns until it has one."
                self._reporter.report("stream", text, slot.worker)
        if slot.parked:
            slot.pass_turns()

    def await_workers(self, seconds: float) -> None:
        """So that loading starts at `iter()`. Whatever goes wrong is left for `next()` to raise."""
        began = time.monotonic()
        next_report = FIRST_REPORT
        while (crew := self._crew) is not None and (waited := time.monotonic() - began) < seconds:
            if all(slot.worker in crew.links or slot.fatal or slot.backoff.tries for slot in self._slots):
                return
            if waited > next_report:
                next_report *= 2
                text = f"no workers after {duration(waited)}: the supervisor is importing the program."
                self._reporter.report("stall", text, pid=crew.supervisor.pid, seconds=waited)
            self._listen(crew, min(0.25, seconds - waited))

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task | None:
        if self._torn:
            self._start_afresh()
        if self._crew is None and self._fatal is None:
            time.sleep(max(0, min(seconds, self._launch_at - time.monotonic())))
            if self._launch_at <= time.monotonic():
                self._launch()
        task = first_finished(tasks)
        if task is not None and time.monotonic() - self._listened_at < _NEWS_CAN_WAIT:
            return task
        if self._crew is not None:
            self._listen(self._crew, 0 if task else seconds)
        task = first_finished(tasks)
        if task is None and self._fatal is not None:
            raise Fatal(self._fatal)
        return task

    def _start_afresh(self) -> None:
        """What was half read can't be trusted, so the workers are replaced and their batches redone."""
        how = "an exception, such as Ctrl-C, came while the trainer was talking to its workers"
        self._dismiss(by_force=True, why=how)
        self._loader_state.vitals.add_restarts(len(self._slots))
        text = f"{how}. Starting new ones, from the dataset as it is now; no batch is lost."
        self._reporter.report("supervisor", text)

    def end_epoch(self) -> None:
        """Let the batches that the user still holds be freed as soon as they are dropped."""
        if self._crew is not None and not self._torn:
            self._torn = True
            for link in self._crew.links.values():
                link.return_blocks(keep_all=True)
            self._torn = False

    def settled_states(self) -> list[tuple[RngState | None, Any]]:
        while any(slot.pending for slot in self._slots) and self._fatal is None:
            with contextlib.suppress(Fatal):  # next() raises it
                self.wait((), 0.25)
        return [(slot.rng, slot.history.later_counts) for slot in self._slots]

    def resume(self, rngs: list[RngState | None], histories: list[StreamHistory], next_worker: int) -> None:
        self._turns = RoundRobin(len(self._slots), next_worker)
        for slot, rng, history in zip(self._slots, rngs, histories):
            slot.rng, slot.history = rng, history
            if history.epoch >= 0 or history.later_counts:
                slot.cause, slot.resuming = RESUMED, True

    def trainers_draws(self, saved: dict[int, RngState]) -> dict[int, RngState]:
        return {}

    def close(self) -> None:
        crew = self._crew
        for death in self._dismiss():
            self._recovery.report_death(death, "No batch was lost.")
        if crew is not None and crew.was_lost:
            pid, how = crew.supervisor.pid, death_messages.describe_exit(crew.supervisor.poll())
            self._reporter.report("supervisor", f"the supervisor (pid {pid}) {how}. No batch was lost.", pid=pid)
        if self._pinner is not None:
            self._pinner.close()

    def _launch(self) -> None:
        try:
            self._crew = crew = SupervisorHandle(self._spec, self._method, self._loader_state.vitals)
        except OSError as refusal:
            now = time.monotonic()
            wait = self._launch_backoff.next_wait(now) if death_messages.is_passing(refusal) else None
            if wait is None:
                limit = self._spec.options.recovery_timeout
                self._fatal = death_messages.refusal_error(self._reporter.origin(), refusal, limit)
                return
            self._launch_at = now + wait
            if self._launch_backoff.tries == 1:
                self._recovery.report_refusal(refusal, None)
            return
        self._finalizer = weakref.finalize(self, crew.dismiss)
        self._launch_backoff.reset()

    def _dismiss(self, by_force: bool = False, why: str = "the worker was lost with its supervisor") -> list[Death]:
        deaths = []
        if self._crew is not None:
            deaths = self._crew.dismiss(by_force)
            self._crew = None
            self._finalizer.detach()
        for slot in self._slots:
            slot.catch_up()
            slot.start_at = None
            if self._spec.is_stream:
                slot.cause = death_messages.interruption(why)
        self._torn = False
        return deaths

    def _listen(self, crew: SupervisorHandle, seconds: float) -> None:
        for slot in self._slots:
            if slot.start_at is not None and slot.worker not in crew.links:
                seconds = min(seconds, slot.start_at - time.monotonic())
        channels = [link.channel for link in crew.links.values()]
        if seconds > 0:
            self._return_blocks(crew)
        channels.append(crew.channel)
        began = time.monotonic()
        readable = wait_for(channels, seconds)
        self._listened_at = time.monotonic()
        waited = max(0.0, min(seconds, self._listened_at - began))  # any more was spent suspended
        self._recovery.waited += waited
        self._torn = True
        for worker, link in list(crew.links.items()):
            if link.channel.fd in readable:
                self._hear_worker(self._slots[worker], link)
        if crew.channel.fd in readable:
            for message, fds in iter(crew.channel.receive, None):
                self._hear_supervisor(crew, message, fds)
        if crew.channel.ended or (seconds > 0 and not readable and crew.has_failed(waited)):
            self._replace_supervisor(crew)
        self._torn = False
        self.dispatch()

    def _return_blocks(self, crew: SupervisorHandle) -> None:
        """With the next job they would come a batch too late, and each worker would need one more."""
        self._torn = True
        for link in crew.links.values():
            if link.loans.has_large_returns:
                link.return_blocks()
        self._torn = False

    def _hear_worker(self, slot: WorkerSlot, link: Link) -> None:
        for message, fds in iter(link.channel.receive, None):
            if isinstance(message, Unstartable):
                self._recovery.after_failed_start(slot, message.error.open())
            elif isinstance(message, Notice):
                self._reporter.report_notice(message, slot.worker)
            elif isinstance(message, Recycled):
                self._recovery.after_recycling(slot, message)
            else:
                self._hear_result(slot, link, Result.rebuild(message), fds)

    def _hear_result(self, slot: WorkerSlot, link: Link, result: Result, fds: Sequence[int]) -> None:
        link.loans.update(result.changes, fds)
        outcome = result.outcome
        if link.waking_since is not None and not link.resumed:
            link.resumed = outcome.not_ready is None
            self._recovery.after_waking(slot, outcome, self._others_deliver(slot), self._others_are_up(slot))
        elif outcome.outage is not None and not self._spec.is_stream:  # a stream has waited in place
            self._recovery.after_outage(slot, outcome.outage)
        else:
            self._accept(slot, link, result)

    def _accept(self, slot: WorkerSlot, link: Link, result: Result) -> None:
        task = slot.accept(link, result, self._pinner)
        self._lost_supervisors = 0
        self._recovery.after_result(slot, task, result.outcome)
        if task is not None and result.outcome.ended and task.job.epoch == self._epoch:
            self._turns.ended.add(slot.worker)

    def _hear_supervisor(self, crew: SupervisorHandle, message: Any, fds: Sequence[int]) -> None:
        if isinstance(message, Notice):
            self._reporter.report_notice(message)
            return
        slot = self._slots[message.worker]
        if isinstance(message, Started):
            crew.connect(slot.worker, message.pid, fds[0])
            slot.start_at = None
        elif isinstance(message, Refused):
            self._recovery.after_refusal(slot, message.error)
        elif isinstance(message, Stalled):
            self._hear_worker(slot, crew.links[slot.worker])
            self._recovery.report_stall(slot, message)
        else:
            link = crew.links[slot.worker]
            self._hear_worker(slot, link)  # what it finished before it ended still counts
            crew.links.pop(slot.worker).close()
            if slot.fatal is not None:
                return
            waking = link.waking_since is not None and not link.resumed
            if not isinstance(message, Left):
                self._recovery.after_death(slot, message, had_work=link.dispatched > 0 or waking)
                if message.reason == "hang" and self._recovery.blame.is_known(message):
                    crew.channel.send(KnownHang(message.trace))
            elif slot.start_at is None:
                slot.start_at = 0.0

    def _replace_supervisor(self, crew: SupervisorHandle) -> None:
        for worker, link in crew.links.items():
            self._hear_worker(self._slots[worker], link)
        frozen = not crew.channel.ended and crew.supervisor.poll() is None
        never_ran = not crew.has_run
        self._dismiss(by_force=True)
        status = None if frozen else crew.supervisor.poll()
        text = f"the supervisor (pid {crew.supervisor.pid}) {death_messages.describe_exit(status)}"
        self._lost_supervisors += 1
        if never_ran and status is not None and status > 0:
            self._fatal = WorkerDied(
                f"{self._reporter.origin()}: {text} while starting; its error is on standard error. Under spawn it "
                'imports the main script, which must iterate the loader only under `if __name__ == "__main__":`.'
            )
        elif self._lost_supervisors >= DEATHS_WITHOUT_PROGRESS:
            self._fatal = WorkerDied(
                f"{self._reporter.origin()}: {text}, and so did the {DEATHS_WITHOUT_PROGRESS - 1} before it, "
                "with no batch made in between."
            )
        else:
            self._loader_state.vitals.add_restarts(len(self._slots))
            text += ". Starting another, with new workers, from the dataset as it is now; no batch is lost."
            self._reporter.report("supervisor", text, pid=crew.supervisor.pid)
            self._launch()
