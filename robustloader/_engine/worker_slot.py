"""One worker id over all its lives: its tasks, and what its next life must be told."""

from __future__ import annotations

import time
from collections import deque

from .._core.backoff import Backoff
from .._core.faults import Failure
from .._core.jobs import Job, Outcome
from .._core.stream_history import BadKey, Step, StreamHistory
from .._core.tasks import Task
from .._observe.loader_state import LoaderState
from .._platform.generators import RngState
from .._sources.stream.judge import bad_keys_in
from .._transport import encoding
from .._transport.encoding import Sealed
from .._transport.loans import may_borrow
from .._transport.messages import FindPosition, JobMessage, Result, Resume
from .pinning import Pinner
from .supervised import Link
from .unpacking import unpack_into


class WorkerSlot:
    def __init__(self, worker: int, recovery_timeout: float) -> None:
        self.worker = worker
        self.pending: deque[Task] = deque()  # in the order in which the worker does them
        self.backoff = Backoff(recovery_timeout)
        self.start_at: float | None = None  # when to ask for a process, if it has none
        self.fatal: BaseException | None = None
        self.rng: RngState | None = None  # as of the last result
        self.wait_in_place = 0.0  # seconds of an outage that its next process is to wait out itself
        self.second_opinion: Task | None = None  # in an outage: a trial of the same keys on another worker
        self.overruled = 0  # how often that has loaded them
        # For a stream:
        self.history = StreamHistory()
        self.cause: Failure | None = None  # why its last process ended
        self.resuming = False  # from a saved state, and not after a death
        self.deadly = 0  # items of the next batch that killed two workers
        self.convicted: list[BadKey] = []  # keys of `guarded` that did so this epoch
        self.parked = False  # it can't produce yet, so it gives up its turns

    def find_position(self, link: Link, loader_state: LoaderState, latest: tuple[Job, Sealed] | None) -> None:
        """Have a replacement find its stream's position. It gets no job until it has."""
        upcoming = (self.pending[0].job, self.pending[0].encoded) if self.pending else latest if self.parked else None
        if link.waking_since is None and upcoming is not None and self.cause is not None:
            job = upcoming[0]._replace(
                bad_keys=self._bad_keys(loader_state), known_good_keys=loader_state.known_good_keys
            )
            link.send(FindPosition(job, upcoming[1], self.rng, self.history, self.cause, self.deadly, self.resuming))
            link.waking_since = time.monotonic()

    def _bad_keys(self, loader_state: LoaderState) -> list[BadKey]:
        return [*bad_keys_in(loader_state), *self.convicted]

    def pass_turns(self) -> None:
        self.parked = True
        while self.pending:
            self.pending[0].outcome = Outcome(loaded=False)
            self.pending.popleft()

    def dispatch(self, link: Link, loader_state: LoaderState) -> None:
        while link.dispatched < len(self.pending):
            if not link.resumed and self.rng is not None:
                link.send(Resume(self.rng))
            link.resumed = True
            task = self.pending[link.dispatched]
            job, known_good_keys = task.job, None
            if task.evidence is not None:
                evidence = task.evidence
                job = job._replace(
                    sift=evidence.sift, check_first=evidence.check_first, redraws=evidence.redraws or None
                )
                job = job._replace(after_outage=job.after_outage or evidence.after_outage)
                job = job._replace(wait=self.wait_in_place if evidence.after_outage else 0)
            if link.epoch != job.epoch:
                link.epoch, job = job.epoch, job._replace(bad_keys=self._bad_keys(loader_state))
            if link.known_good < 2 and link.known_good < (
                level := bool(loader_state.latest_good) + bool(loader_state.good_batch)
            ):
                known_good_keys, link.known_good = (
                    encoding.encode((loader_state.known_good_keys, loader_state.good_batch)),
                    level,
                )
            link.send(JobMessage(job, task.encoded, known_good_keys, *link.loans.settle()).flatten())
            link.dispatched += 1

    def accept(self, link: Link, result: Result, pinner: Pinner | None) -> Task | None:
        """Give the result to its task, unless that has been settled without it."""
        outcome = result.outcome
        packed = outcome.batch and encoding.unseal(outcome.batch, link.loans, may_borrow())
        if not self.pending or self.pending[0].job.serial != result.job:
            return None
        task = self.pending[0]
        if packed is not None:
            unpack_into(outcome, encoding.unpack, packed, pinner)
        task.outcome = outcome
        link.dispatched -= 1
        self.catch_up()
        return task

    def catch_up(self) -> None:
        """Move past the finished tasks. Safe to repeat, should a Ctrl-C cut it short."""
        while self.pending and (outcome := self.pending[0].outcome) is not None:
            self.rng = outcome.rng or self.rng
            if outcome.step is not None:
                step = Step(*outcome.step)
                if step.facts.get("epoch", self.history.epoch) != self.history.epoch:
                    self.history = StreamHistory()
                self.history.advance(step)
                self.deadly, self.resuming = 0, False
            self.pending.popleft()

    def give_up(self, error: BaseException) -> None:
        """The error is raised when this lane's turn comes, after the batches that are ready."""
        self.fatal, self.start_at, self.parked = error, None, False
        while self.pending:
            self.pending[0].fail(error)
            self.pending.popleft()
