"""Making batches in the trainer's own process, for `num_workers=0`."""

from __future__ import annotations

from typing import Any, Sequence

from .. import _rng
from .._fetch.assembly import Packaging
from .._fetch.fetchers import fetch_patiently, make_fetcher
from .._fetch.heart import Heart
from .._fetch.jobs import Job, Outcome, Recipe
from .._fetch.resumption import RESUMED
from .._fetch.stream import StreamFetcher
from .._policy.trail import Trail
from .._rng import RngState
from .._transport.board import private_row
from .ledger import Ledger
from .reporter import Reporter
from .stream_judge import grudges_in
from .tasks import Task


class InlineRunner:
    window = 0

    def __init__(self, recipe: Recipe, ledger: Ledger, reporter: Reporter) -> None:
        self._heart = Heart(private_row(), False, reporter.report_notice)
        self._fetcher = make_fetcher(recipe, self._heart, Packaging())
        self._limit = recipe.options.recovery_timeout
        self._ledger = ledger
        self._briefed = False
        self._saved_trail: Trail | None = None
        self._ended = False

    def submit(self, task: Task) -> bool:
        return not self._ended

    def wait(self, tasks: Sequence[Task], seconds: float) -> Task:
        task = tasks[0]
        if task.outcome is None:
            job = task.job
            if not self._briefed:
                job = job._replace(**self._ledger.known_good, grudges=grudges_in(self._ledger))
            outcome = self._find_position(job, task.given) if self._saved_trail is not None else None
            task.outcome = outcome or fetch_patiently(self._fetcher, self._heart, job, task.given, self._limit)
            self._briefed = True
            self._ended = task.outcome.ended
        return task

    def _find_position(self, job: Job, keys: Any) -> Outcome | None:
        """The outcome, if it can't be found."""
        assert isinstance(self._fetcher, StreamFetcher) and self._saved_trail is not None
        outcome = self._fetcher.wake(job, keys, self._saved_trail, RESUMED, _rng.capture(), 0, resuming=True)
        self._saved_trail = None
        if outcome.dormant is not None:
            return Outcome(broken=outcome.dormant.error)
        return None if outcome.awake else outcome

    def settled_states(self) -> list[Any]:
        return []

    def resume(self, rngs: object, trails: list[Trail], next_worker: int) -> None:
        self._saved_trail = trails[0] if trails[0].epoch >= 0 else None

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
