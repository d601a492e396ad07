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

from .._carrier import Carrier
from .._errors import WorkerDied
from .._fetch.jobs import Job, Notice, Outcome, Recipe
from .._fetch.resumption import FIRST_ITEM_WAIT, RESUMED
from .._policy.backoff import Patience
from .._policy.blame import DEATHS_WITHOUT_PROGRESS
from .._policy.faults import Death
from .._policy.hangs import FIRST_REPORT
from .._policy.trail import Trail
from .._rng import RngState
from .._text import duration
from .._transport import parcel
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
from . import obituaries
from .crew import Crew, Link
from .lane import Lane
from .ledger import Ledger
from .pinning import Pinner
from .recovery import Recovery
from .reporter import Reporter
from .rota import Rota
from .tasks import Fatal, Task, first_finished

_NEWS_CAN_WAIT = 0.001  # seconds, when the batch is ready


class Pool:
    def __init__(
        self,
        recipe: Recipe,
        ledger: Ledger,
        reporter: Reporter,
        method: str,
        window: int,
        in_order: bool,
        pinner: Pinner | None,
    ) -> None:
        self.window = window
        self._recipe = recipe
        self._ledger = ledger
        self._reporter = reporter
        self._method = method
        self._in_order = in_order
        self._pinner = pinner
        self._lanes = [Lane(worker, recipe.options.recovery_timeout) for worker in range(recipe.workers)]
        self._recovery = Recovery(recipe, ledger, reporter, self._lanes, forked=method == "fork")
        self._rota = Rota(recipe.workers)
        self._epoch = -1
        self._latest: tuple[Job, parcel.Sealed] | None = None  # to wake a stream that has no task
        self._crew: Crew | None = None
        self._launch_patience = Patience(recipe.options.recovery_timeout)
        self._launch_at = self._listened_at = 0.0
        self._lost_supervisors = 0  # since the last result
        self._fatal: BaseException | None = None
        self._torn = False  # an exception, such as Ctrl-C, came between two steps that belong together
        if pinner is not None:
            weakref.finalize(self, pinner.close)
        self._launch()

    def begin_epoch(self) -> None:
        """What the last epoch left pending is still done, as in torch: it moves the workers' generators."""
        self._rota = Rota(len(self._lanes))
        self._epoch += 1
        for lane in self._lanes:
            lane.convicted.clear()

    def submit(self, task: Task) -> bool:
        if task.worker is None:
            loads = None if self._in_order else [len(lane.pending) for lane in self._lanes]
            parked = [lane.worker for lane in self._lanes if lane.parked] if self._recipe.is_stream else ()
            task.worker = self._rota.take_turn(loads, parked)
            if task.worker is None:
                return False
        lane = self._lanes[task.worker]
        if lane.fatal is not None:
            task.fail(lane.fatal)
            return True
        try:
            task.encoded = parcel.encode(task.given)
        except Exception as error:
            task.outcome = Outcome(error=Carrier(error))
        else:
            lane.pending.append(task)
            self._latest = task.job, task.encoded
        return True

    def dispatch(self) -> None:
        crew = self._crew
        if crew is None or self._torn:
            return
        self._torn = True
        for lane in self._lanes:
            link = crew.links.get(lane.worker)
            recovering = lane.cause is not None and (link is None or not link.resumed)
            if recovering:
                self._let_others_pass(lane, link)
            if link is None:
                if lane.start_at is not None and lane.start_at <= time.monotonic():
                    lane.start_at = None
                    crew.channel.send(EnsureWorker(lane.worker, is_retry=lane.parked))
                continue
            if link.channel.backlog:
                link.flush()
            if recovering:
                lane.wake(link, self._ledger, self._latest)
            elif link.dispatched < len(lane.pending):
                lane.dispatch(link, self._ledger)
        crew.channel.flush()
        self._torn = False

    def _others_deliver(self, lane: Lane) -> bool:
        others = (other for other in self._lanes if other is not lane)
        return any(not other.parked and other.worker not in self._rota.excused for other in others)

    def _others_are_up(self, lane: Lane) -> bool:
        """As against being replaced themselves, with no answer yet."""
        links = self._crew.links if self._crew is not None else {}
        return any(
            other is not lane
            and not other.parked
            and other.worker in links
            and (other.cause is None or links[other.worker].resumed)
            for other in self._lanes
        )

    def _let_others_pass(self, lane: Lane, link: Link | None) -> None:
        """A stream that can't produce yet may be waiting for the trainer, which must then not wait for it."""
        if not lane.pending or not self._others_deliver(lane):
            return
        if not lane.parked and link is not None and link.waking_since is not None and not link.has_loaded:
            if self._method != "fork" and not link.has_begun:  # importing and unpickling aren't the stream's time
                link.waking_since = time.monotonic()
            waited = time.monotonic() - link.waking_since
            if waited > max(FIRST_ITEM_WAIT, 3 * lane.trail.first_item_seconds):
                lane.parked = True
                text = f"the new worker has had no item for {duration(waited)}. It gives up its turns until it has one."
                self._reporter.report("stream", text, lane.worker)
        if lane.parked:
            lane.pass_turns()

    def await_workers(self, seconds: float) -> None:
        """So that loading starts at `iter()`. Whatever goes wrong is left for `next()` to raise."""
        began = time.monotonic()
        next_report = FIRST_REPORT
        while (crew := self._crew) is not None and (waited := time.monotonic() - began) < seconds:
            if all(lane.worker in crew.links or lane.fatal or lane.patience.tries for lane in self._lanes):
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
        self._ledger.vitals.add_restarts(len(self._lanes))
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
        while any(lane.pending for lane in self._lanes) and self._fatal is None:
            with contextlib.suppress(Fatal):  # next() raises it
                self.wait((), 0.25)
        return [(lane.rng, lane.trail.later_counts) for lane in self._lanes]

    def resume(self, rngs: list[RngState | None], trails: list[Trail], next_worker: int) -> None:
        self._rota = Rota(len(self._lanes), next_worker)
        for lane, rng, trail in zip(self._lanes, rngs, trails):
            lane.rng, lane.trail = rng, trail
            if trail.epoch >= 0 or trail.later_counts:
                lane.cause, lane.resuming = RESUMED, True

    def trainers_draws(self, saved: dict[int, RngState]) -> dict[int, RngState]:
        return {}

    def close(self) -> None:
        crew = self._crew
        for death in self._dismiss():
            self._recovery.report_death(death, "No batch was lost.")
        if crew is not None and crew.was_lost:
            pid, how = crew.supervisor.pid, obituaries.describe_exit(crew.supervisor.poll())
            self._reporter.report("supervisor", f"the supervisor (pid {pid}) {how}. No batch was lost.", pid=pid)
        if self._pinner is not None:
            self._pinner.close()

    def _launch(self) -> None:
        try:
            self._crew = crew = Crew(self._recipe, self._method, self._ledger.vitals)
        except OSError as refusal:
            now = time.monotonic()
            wait = self._launch_patience.next_wait(now) if obituaries.is_passing(refusal) else None
            if wait is None:
                limit = self._recipe.options.recovery_timeout
                self._fatal = obituaries.refusal_error(self._reporter.origin(), refusal, limit)
                return
            self._launch_at = now + wait
            if self._launch_patience.tries == 1:
                self._recovery.report_refusal(refusal, None)
            return
        self._finalizer = weakref.finalize(self, crew.dismiss)
        self._launch_patience.reset()

    def _dismiss(self, by_force: bool = False, why: str = "the worker was lost with its supervisor") -> list[Death]:
        deaths = []
        if self._crew is not None:
            deaths = self._crew.dismiss(by_force)
            self._crew = None
            self._finalizer.detach()
        for lane in self._lanes:
            lane.catch_up()
            lane.start_at = None
            if self._recipe.is_stream:
                lane.cause = obituaries.interruption(why)
        self._torn = False
        return deaths

    def _listen(self, crew: Crew, seconds: float) -> None:
        for lane in self._lanes:
            if lane.start_at is not None and lane.worker not in crew.links:
                seconds = min(seconds, lane.start_at - time.monotonic())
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
                self._hear_worker(self._lanes[worker], link)
        if crew.channel.fd in readable:
            for message, fds in iter(crew.channel.receive, None):
                self._hear_supervisor(crew, message, fds)
        if crew.channel.ended or (seconds > 0 and not readable and crew.has_failed(waited)):
            self._replace_supervisor(crew)
        self._torn = False
        self.dispatch()

    def _return_blocks(self, crew: Crew) -> None:
        """With the next job they would come a batch too late, and each worker would need one more."""
        self._torn = True
        for link in crew.links.values():
            if link.loans.has_large_returns:
                link.return_blocks()
        self._torn = False

    def _hear_worker(self, lane: Lane, link: Link) -> None:
        for message, fds in iter(link.channel.receive, None):
            if isinstance(message, Unstartable):
                self._recovery.after_failed_start(lane, message.error.open())
            elif isinstance(message, Notice):
                self._reporter.report_notice(message, lane.worker)
            elif isinstance(message, Recycled):
                self._recovery.after_recycling(lane, message)
            else:
                self._hear_result(lane, link, Result.rebuild(message), fds)

    def _hear_result(self, lane: Lane, link: Link, result: Result, fds: Sequence[int]) -> None:
        link.loans.update(result.changes, fds)
        outcome = result.outcome
        if link.waking_since is not None and not link.resumed:
            link.resumed = outcome.dormant is None
            self._recovery.after_waking(lane, outcome, self._others_deliver(lane), self._others_are_up(lane))
        elif outcome.outage is not None and not self._recipe.is_stream:  # a stream has waited in place
            self._recovery.after_outage(lane, outcome.outage)
        else:
            self._accept(lane, link, result)

    def _accept(self, lane: Lane, link: Link, result: Result) -> None:
        task = lane.accept(link, result, self._pinner)
        self._lost_supervisors = 0
        self._recovery.after_result(lane, task, result.outcome)
        if task is not None and result.outcome.ended and task.job.epoch == self._epoch:
            self._rota.excused.add(lane.worker)

    def _hear_supervisor(self, crew: Crew, message: Any, fds: Sequence[int]) -> None:
        if isinstance(message, Notice):
            self._reporter.report_notice(message)
            return
        lane = self._lanes[message.worker]
        if isinstance(message, Started):
            crew.connect(lane.worker, message.pid, fds[0])
            lane.start_at = None
        elif isinstance(message, Refused):
            self._recovery.after_refusal(lane, message.error)
        elif isinstance(message, Stalled):
            self._hear_worker(lane, crew.links[lane.worker])
            self._recovery.report_stall(lane, message)
        else:
            link = crew.links[lane.worker]
            self._hear_worker(lane, link)  # what it finished before it ended still counts
            crew.links.pop(lane.worker).close()
            if lane.fatal is not None:
                return
            waking = link.waking_since is not None and not link.resumed
            if not isinstance(message, Left):
                self._recovery.after_death(lane, message, had_work=link.dispatched > 0 or waking)
                if message.reason == "hang" and self._recovery.blame.is_known(message):
                    crew.channel.send(KnownHang(message.trace))
            elif lane.start_at is None:
                lane.start_at = 0.0

    def _replace_supervisor(self, crew: Crew) -> None:
        for worker, link in crew.links.items():
            self._hear_worker(self._lanes[worker], link)
        frozen = not crew.channel.ended and crew.supervisor.poll() is None
        never_ran = not crew.has_run
        self._dismiss(by_force=True)
        status = None if frozen else crew.supervisor.poll()
        text = f"the supervisor (pid {crew.supervisor.pid}) {obituaries.describe_exit(status)}"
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
            self._ledger.vitals.add_restarts(len(self._lanes))
            text += ". Starting another, with new workers, from the dataset as it is now; no batch is lost."
            self._reporter.report("supervisor", text, pid=crew.supervisor.pid)
            self._launch()
