"""One worker id, over all the processes that have had it: its state, its jobs, and its place in the dataset."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable

from .._core.answers import Answer, Batch, Unreadable, as_flawed
from .._core.jobs import Job
from .._core.tasks import Task
from .._core.worker_state import State
from .._faults.backoff import Backoff
from .._faults.pickled_error import PickledError
from .._faults.records import WHOLE_BATCH
from .._observe.loader_state import LoaderState
from .._sources.failures import from_error
from .._sources.interface import WorkerPosition
from .._transport.messages import Result
from .pinning import Pinner
from .workers.interface import Link

_ALL_KNOWN_GOOD = 2


class Process:
    """What the worker's present process has been sent."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.jobs = 0  # how many of the slot's pending tasks have been sent
        self.epoch = -1  # of the last job
        self.known_good = 0  # 0: nothing sent; 1: known good keys sent; 2: a good batch sent too
        self.is_retired = False
        self.asked_at: float | None = None  # when it was asked to find its position, until it has


class OutageWait:
    """One worker's wait for its storage or for system resources, from the first failure until an answer comes."""

    def __init__(self, recovery_timeout: float) -> None:
        self.backoff = Backoff(recovery_timeout)
        self.seconds_in_place = 0.0  # how long the next process waits out the outage itself before it is replaced too
        self.second_opinion: Task | None = None  # a trial of the same keys on another worker
        self.times_overruled = 0  # how many such trials in a row have loaded the keys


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

    @property
    def is_ready(self) -> bool:
        """Whether a job would be answered soon, if only with an error."""
        if self.process is None or self.state is not State.WORKING:
            return self.state is State.FAILED
        return not self.process.link.is_starting

    def send_jobs(self, encode: Callable[[Any], Any], loader_state: LoaderState) -> None:
        process = self.process
        assert process is not None
        while process.jobs < len(self.pending):
            task = self.pending[process.jobs]
            job, known_good = task.job if task.evidence is None else self._job_after_failure(task), None
            if process.epoch != job.epoch:
                process.epoch, job = job.epoch, job._replace(bad_keys=self.position.bad_keys())
            if process.known_good < _ALL_KNOWN_GOOD:
                level = bool(loader_state.latest_good) + bool(loader_state.good_batch)
                if level > process.known_good:
                    process.known_good, known_good = level, encode(loader_state.known_good)
            process.link.send_job(job, task.encoded or encode(task.given), known_good)
            process.jobs += 1

    def _job_after_failure(self, task: Task) -> Job:
        evidence = task.evidence
        assert evidence is not None
        return task.job._replace(
            sift=evidence.sift,
            check_first=evidence.check_first,
            redraws=evidence.redraws or None,
            after_outage=task.job.after_outage or evidence.after_outage,
            wait=self.wait.seconds_in_place if evidence.after_outage else 0,
        )

    def accept(self, result: Result, pinner: Pinner | None) -> Task:
        """Give the result to its task."""
        process, task, answer = self.process, self.pending[0], result.answer
        assert process is not None and task.job.serial == result.serial
        if isinstance(answer, Batch):
            answer = _unpacked(answer, process.link, pinner)
        task.rng, task.progress, task.dataset_state = result.rng, result.progress, result.dataset_state
        task.cost, task.answer = result.cost, answer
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


def _unpacked(batch: Batch, link: Link, pinner: Pinner | None) -> Answer:
    """The user's unpickling code gets a second try, as loading does."""
    claimed: Any = link.claim(batch.content)
    try:
        batch.content = link.unpack(claimed)
    except Exception as error:
        try:
            batch.content = link.unpack(claimed)
        except Exception:
            return Unreadable(PickledError(error))
        batch = as_flawed(batch)
        batch.faults.cured.append((WHOLE_BATCH, from_error("error", error)))
    if pinner is not None:
        batch.content = pinner.pin_later(batch.content)
    return batch
