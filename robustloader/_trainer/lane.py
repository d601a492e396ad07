"""One worker id over all its lives: its tasks, and what its next life must be told."""

from __future__ import annotations

from collections import deque
from typing import Sequence

from .._carrier import Carrier
from .._fetch.jobs import Outcome
from .._policy.backoff import Patience
from .._rng import RngState
from .._transport import parcel
from .._transport.loans import may_borrow
from .._transport.messages import Order, Result, Resume
from .crew import Link
from .ledger import Ledger
from .pinning import Pinner
from .tasks import Task


class Lane:
    def __init__(self, worker: int, recovery_timeout: float) -> None:
        self.worker = worker
        self.pending: deque[Task] = deque()  # in the order in which the worker does them
        self.patience = Patience(recovery_timeout)
        self.start_at: float | None = None  # when to ask for a process, if it has none
        self.fatal: BaseException | None = None
        self._rng: RngState | None = None  # as of the last result

    def dispatch(self, link: Link, ledger: Ledger) -> None:
        if link.channel.backlog:
            link.flush()
        while link.dispatched < len(self.pending):
            if not link.resumed and self._rng is not None:
                link.send(Resume(self._rng))
            link.resumed = True
            task = self.pending[link.dispatched]
            job, witnesses = task.job, None
            if task.case is not None:
                job = job._replace(sift=task.case.sift, check_first=task.case.check_first)
            if not link.has_witnesses and ledger.latest_good:
                witnesses, link.has_witnesses = parcel.encode(ledger.witnesses), True
            link.send(Order(job, task.encoded, witnesses, *link.loans.settle()).flatten())
            link.dispatched += 1

    def accept(self, link: Link, result: Result, fds: Sequence[int], pinner: Pinner | None) -> Task | None:
        """Give the result to its task, unless that has been settled without it."""
        link.loans.update(result.changes, fds)
        outcome = result.outcome
        packed = outcome.batch and parcel.unseal(outcome.batch, link.loans, may_borrow())
        if not self.pending or self.pending[0].job.serial != result.job:
            return None
        task = self.pending[0]
        if packed is not None:
            try:
                batch = parcel.unpack(packed)
                outcome.batch = batch if pinner is None else pinner.pin_later(batch)
            except Exception as error:
                outcome = Outcome(error=Carrier(error), garbled=True, rng=outcome.rng)
        task.outcome = outcome
        link.dispatched -= 1
        self.catch_up()
        return task

    def catch_up(self) -> None:
        """Move past the finished tasks. Safe to repeat, should a Ctrl-C cut it short."""
        while self.pending and (outcome := self.pending[0].outcome) is not None:
            self._rng = outcome.rng or self._rng
            self.pending.popleft()

    def give_up(self, error: BaseException) -> None:
        """The error is raised when this lane's turn comes, after the batches that are ready."""
        self.fatal, self.start_at = error, None
        while self.pending:
            self.pending[0].fail(error)
            self.pending.popleft()
