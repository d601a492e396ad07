"""Doing the jobs in the trainer's own process, for `num_workers=0`."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

from .._cache import context
from .._fetch.answers import Answer, EndOfStream, FatalError, NotReady, Ready
from .._fetch.collate.columns import InlinePackaging
from .._fetch.heartbeat import Heartbeat
from .._fetch.jobs import FindPosition, Job
from .._fetch.source import Source
from .._fetch.tasks import SavedWorker, Task
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform import generators
from .._platform.generator_states import HELD, RngState
from .._platform.held_generators import HeldGenerators
from .._tuning.scheduler import Scheduler

_T = TypeVar("_T")


class InlineRunner:
    window = 0
    scheduler: Scheduler | None = None
    keeps_positions = True

    def __init__(self, source: Source, loader_state: LoaderState, reporter: Reporter) -> None:
        self._heartbeat = Heartbeat(reporter.report_notice)
        report = reporter.report_finding if source.spec.options.checks is not None else lambda *_: None
        self._epoch = context.Epoch(source.spec.base_seed + loader_state.epochs, report)
        self._held = HeldGenerators(source.spec.roots)
        self._fetcher = self._with_held_generators(source.make_fetcher, self._heartbeat, InlinePackaging())
        self._position = source.make_position(0, loader_state, reporter)  # only a saved state ever moves it
        self._controls: Sequence[Any] = ()
        self._is_restored = self._has_begun = self._has_ended = False

    def submit(self, task: Task) -> bool:
        return not self._has_ended

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task:
        task = tasks[0]
        if task.answer is None:
            self._with_held_generators(self._do if task.job.seeds is None else self._do_like_a_worker, task)
        return task

    def _do_like_a_worker(self, task: Task) -> None:
        """Leave the trainer's generators as they were."""
        with generators.preserved():
            self._do(task)

    def _with_held_generators(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """Snapshots include this dataset's generators only while it loads, since the process may have other loaders."""
        outer = generators.current.held, context.current
        try:
            generators.current.held, context.current = self._held, self._epoch
            return action(*arguments)
        finally:
            generators.current.held, context.current = outer

    def _do(self, task: Task) -> None:
        job, answer, stopwatch = task.job, None, self._heartbeat.stopwatch
        stopwatch.start()
        if task.controls is not self._controls:
            self._controls, job = task.controls, job._replace(controls=task.controls)
        if not self._has_begun:
            job = job._replace(**self._position.known(), bad_keys=self._position.bad_keys())
            answer = self._restore(job, task.given)
        answer = answer or self._fetcher.fetch(job, task.given, generators.capture())
        task.cost, task.progress = stopwatch.stop(), self._fetcher.take_progress()
        if self._held.found and job.seeds is None:
            task.rng = generators.capture()
        task.answer = answer
        self._has_begun, self._has_ended = True, type(answer) is EndOfStream

    def _restore(self, job: Job, keys: Any) -> Answer | None:
        """Go to the saved position, if there is one. Returns an answer only if that fails."""
        requests: list[object] = []
        if not self._is_restored:
            self._position.restore(requests.append, (job, keys))
        if not requests or not isinstance(requests[0], FindPosition):
            return None
        rng = RngState((*generators.capture()[:HELD], self._held.inherited))
        answer = self._fetcher.find_position(requests[0], keys, rng)
        self._is_restored = True
        if isinstance(answer, NotReady):
            return FatalError(answer.failure.error)
        return None if isinstance(answer, Ready) else answer

    def settled_workers(self, check_time: Callable[[], None]) -> list[SavedWorker]:
        return []

    def resume(self, workers: list[SavedWorker], next_worker: int) -> None:
        """The global generators are the trainer's, and the iterator has restored them."""
        self._held.inherited = workers[0].rng[HELD] if workers[0].rng else ()
        self._held.write(self._held.inherited)
        self._position.load(SavedWorker(history=workers[0].history))

    def follow_trainers_draws(self, states: dict[int, RngState]) -> None:
        self._fetcher.follow_trainers_draws(states)

    def await_workers(self, seconds: float = 0) -> None:
        """There is no process to wait for or to feed, and each epoch has a runner of its own."""

    begin_epoch = dispatch = end_epoch = let_workers_go = await_workers

    def close(self, seconds: float) -> None:
        self._fetcher.close()
