"""One worker id, over all the processes that have had it: its state, its jobs, and its place in the dataset."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable, Sequence

from .._faults import causes
from .._faults.backoff import Backoff
from .._faults.pickled_error import PickledError
from .._faults.records import WHOLE_BATCH
from .._fetch.answers import Answer, Batch, Unreadable, as_flawed
from .._fetch.failures import from_error
from .._fetch.jobs import Job
from .._fetch.source import WorkerPosition
from .._fetch.tasks import Task
from .._platform.system import handlers_code
from .._processes.messages import Result
from .._processes.workers import Link
from .pinning import Pinner, Pinning
from .worker_state import State


class Process:
    """What the worker's present process has been sent."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.jobs = 0  # how many of the slot's pending tasks have been sent
        self.epoch = -1  # of the last job
        self.controls: Sequence[Any] = ()
        self.is_retired = False
        self.asked_at: float | None = None  # when it was asked to find its position, until it has
        self.progress = (-1, 0.0)  # meanwhile, its latest heartbeat and when that was seen


class OutageWait:
    """One worker's wait for its storage or for system resources, from the first failure until an answer comes."""

    def __init__(self, recovery_timeout: float) -> None:
        self.backoff = Backoff(recovery_timeout)
        self.seconds_in_place = 0.0  # how long the next process waits out the outage itself before it is replaced too


class WorkerSlot:
    def __init__(self, worker: int, position: WorkerPosition, recovery_timeout: float) -> None:
        self.worker = worker
        self.state = State.REQUESTED
        self.position = position
        self.pending: deque[Task] = deque()  # in the order in which the worker does them
        self.process: Process | None = None  # while RESTORING, WORKING or LEAVING
        self.restart_at = 0.0  # the end of BACKING_OFF
        self.error: BaseException | None = None  # once FAILED
        self.wait = OutageWait(recovery_timeout)
        self.is_retry = False  # its next process follows no death, so doesn't count as a restart
        self.died_at = 0.0  # on the clock of `recovery_timeout`

    @property
    def is_ready(self) -> bool:
        """Whether a job would be answered soon, if only with an error."""
        if self.process is None or self.state is not State.WORKING:
            return self.state is State.FAILED
        return not self.process.link.is_starting

    def send_jobs(self, encode: Callable[[Any], Any]) -> None:
        process = self.process
        assert process is not None
        while process.jobs < len(self.pending):
            task = self.pending[process.jobs]
            job, known = task.job if task.evidence is None else self._job_after_deaths(task), None
            if process.epoch < 0:
                job, known = job._replace(wait=self.wait.seconds_in_place), self.position.known()
            if process.epoch != job.epoch:
                process.epoch, job = job.epoch, job._replace(bad_keys=self.position.bad_keys())
            if task.controls is not process.controls and task.controls:
                process.controls, known = task.controls, {**(known or {}), "controls": task.controls}
            process.link.send_job(job, task.encoded or encode(task.given), encode(known) if known else None)
            process.jobs += 1

    @staticmethod
    def _job_after_deaths(task: Task) -> Job:
        evidence = task.evidence
        assert evidence is not None
        if not evidence.attempts and not evidence.of_controls:
            return task.job
        return task.job._replace(attempts=evidence.attempts, is_split=evidence.is_split)

    def accept(self, result: Result, pinner: Pinner | None) -> Task:
        """Give the result to its task."""
        process, task, answer = self.process, self.pending[0], result.answer
        assert process is not None and task.job.serial == result.serial
        if isinstance(answer, Batch) and type(answer.content) is not Pinning:
            answer = unpacked(answer, process.link, pinner)
        task.rng, task.progress, task.dataset_state = result.rng, result.progress, result.dataset_state
        task.cost, task.landmark, task.answer = result.cost, result.landmark, answer
        process.jobs -= 1
        self.drop_finished()
        return task

    def drop_finished(self) -> None:
        """Move past the tasks that have their answers. Safe to repeat, should Ctrl-C cut it short."""
        while self.pending and self.pending[0].answer is not None:
            self.position.advance(self.pending[0])
            self.pending.popleft()

    def answer_all(self, answer: Answer) -> None:
        """Answer every pending task on the worker's behalf."""
        while self.pending:
            self.pending[0].answer = answer
            self.pending.popleft()


def unpacked(batch: Batch, link: Link, pinner: Pinner | None) -> Answer:
    """The user's unpickling code gets a second try, as loading does."""
    claimed: Any = link.claim(batch.content)
    try:
        batch.content = link.unpack(claimed)
    except Exception as error:
        if causes.passed_through(error, handlers_code()):
            raise
        try:
            batch.content = link.unpack(claimed)
        except Exception:
            return Unreadable(PickledError(error))
        batch = as_flawed(batch)
        batch.faults.cured.append((WHOLE_BATCH, from_error("error", error)))
    if pinner is not None:
        batch.content = pinner.pin_later(batch.content)
    return batch
