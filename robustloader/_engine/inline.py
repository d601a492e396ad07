"""Making batches in the trainer's own process, for `num_workers=0`."""

from __future__ import annotations

from typing import Any, Sequence

from .._core.jobs import Job, LoaderSpec, Outcome
from .._core.stream_history import StreamHistory
from .._core.tasks import Task
from .._observe.loader_state import LoaderState
from .._observe.reporter import Reporter
from .._platform import generators
from .._platform.generators import RngState
from .._sources.assembly import Packaging
from .._sources.fetchers import fetch_patiently, make_fetcher
from .._sources.heartbeat import Heartbeat
from .._sources.stream.fetcher import StreamFetcher
from .._sources.stream.judge import bad_keys_in
from .._sources.stream.resumption import RESUMED
from .._transport.status_page import private_row


class InlineRunner:
    window = 0

    def __init__(self, spec: LoaderSpec, loader_state: LoaderState, reporter: Reporter) -> None:
        self._heartbeat = Heartbeat(private_row(), False, reporter.report_notice)
        self._fetcher = make_fetcher(spec, self._heartbeat, Packaging())
        self._limit = spec.options.recovery_timeout
        self._loader_state = loader_state
        self._briefed = False
        self._saved_history: StreamHistory | None = None
        self._ended = False

    def submit(self, task: Task) -> bool:
        return not self._ended

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task:
        task = tasks[0]
        if task.outcome is None:
            job = task.job
            if not self._briefed:
                job = job._replace(**self._loader_state.known_good, bad_keys=bad_keys_in(self._loader_state))
            outcome = self._find_position(job, task.given) if self._saved_history is not None else None
            task.outcome = outcome or fetch_patiently(self._fetcher, self._heartbeat, job, task.given, self._limit)
            self._briefed = True
            self._ended = task.outcome.ended
        return task

    def _find_position(self, job: Job, keys: Any) -> Outcome | None:
        """The outcome, if it can't be found."""
        assert isinstance(self._fetcher, StreamFetcher) and self._saved_history is not None
        outcome = self._fetcher.find_position(
            job, keys, self._saved_history, RESUMED, generators.capture(), 0, resuming=True
        )
        self._saved_history = None
        if outcome.not_ready is not None:
            return Outcome(broken=outcome.not_ready.error)
        return None if outcome.awake else outcome

    def settled_states(self) -> list[Any]:
        return []

    def resume(self, rngs: object, histories: list[StreamHistory], next_worker: int) -> None:
        self._saved_history = histories[0] if histories[0].epoch >= 0 else None

    def trainers_draws(self, saved: dict[int, RngState]) -> dict[int, RngState]:
        if isinstance(self._fetcher, StreamFetcher):
            self._fetcher.trainers_draws = saved
        return saved

    def begin_epoch(self) -> None:
        self._briefed = self._ended = False

    def await_workers(self, seconds: float = 0) -> None:
        """There is no process to wait for, feed or stop."""

    dispatch = end_epoch = await_workers

    def close(self) -> None:
        if isinstance(self._fetcher, StreamFetcher):
            self._fetcher.close()
