"""Finding samples to stand in for a batch that has no good one.

They come only from keys that the sampler gives, since others might be validation data or another
rank's. They stay in their batches, since samples of different buckets may not collate together.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any, Hashable, Iterator

from ..._core.answers import Batch, BatchError, NoGoodSample, SpareBatch, as_flawed
from ..._core.jobs import Purpose
from ..._faults.keys import identify
from ..._faults.pickled_error import PickledError
from ..._faults.records import FAILURES_BEFORE_SEARCH
from ..._observe.loader_state import LoaderState
from .side_jobs import SideJobs
from .spread import spread_keys

_RECENT_BATCHES = 8
_LEAST_LOOK_AHEAD, _MOST_LOOK_AHEAD = 4096, 1 << 20  # keys; a sampler can be endless


class NoSpares(Exception):
    def __init__(self, tried: int, error: PickledError | None) -> None:
        self.tried = tried
        self.error = error  # the error of a batch whose samples did load


class Spares:
    def __init__(self, dataset: Any, loader_state: LoaderState) -> None:
        self._dataset = dataset
        self._loader_state = loader_state
        self.recent: deque[list[Any]] = deque(maxlen=_RECENT_BATCHES)  # the good keys of delivered batches
        self._found: list[list[Any]] = []  # keys found further ahead, used while `recent` is empty

    def check_that_something_loads(self, side_jobs: SideJobs) -> None:
        """Tell a bad first episode from a dataset in which nothing loads. Raises NoSpares."""
        keys = spread_keys(self._dataset, side_jobs.task.keys[0], FAILURES_BEFORE_SEARCH)
        good = side_jobs.try_keys("spread", keys)[0] if keys else []
        if good:
            self._loader_state.has_loaded, self._loader_state.latest_good = True, good[:1]
        elif keys:
            raise NoSpares(len({identify(key) for key in (*side_jobs.task.keys[:FAILURES_BEFORE_SEARCH], *keys)}), None)

    def make_batch(
        self, side_jobs: SideJobs, turn: int, epoch_size: int | None, is_deadly: bool
    ) -> tuple[Any, list[Any]]:
        """The batch and its keys. `is_deadly` says that the bad samples cost a worker each. Raises NoSpares."""
        task, quarantine = side_jobs.task, self._loader_state.quarantine
        failed = set(map(identify, task.keys))
        error = None
        for number, batch in enumerate(self._candidates(side_jobs, turn, epoch_size, failed, is_deadly)):
            usable = (key for key in batch if identify(key) not in failed and not quarantine.holds(key))
            keys = list(itertools.islice(itertools.cycle(usable), len(task.keys)))
            if not keys:
                continue
            answer = side_jobs.run(("spares", number), keys, purpose=int(Purpose.SPARES))
            # The spare may be the only known good key with which to detect an outage.
            if (
                isinstance(answer, (NoGoodSample, BatchError))
                and answer.unchecked
                and self._loader_state.known_good_keys
            ):
                checks = {"check_first": True, "after_outage": True}
                answer = side_jobs.run(("checked spares", number), keys, purpose=int(Purpose.SPARES), **checks)
            if isinstance(answer, Batch):
                keys = list(answer.keys) if isinstance(answer, SpareBatch) else keys
                substitutes = as_flawed(answer).substitutes
                keys = [keys[substitutes.get(at, at)] for at in range(len(keys))]
                self._found = [] if self.recent else [keys]
                return answer.content, keys
            error = error or (answer.error if isinstance(answer, BatchError) else None)
            failed.update(map(identify, keys))
        raise NoSpares(len(failed), error)

    def _candidates(
        self, side_jobs: SideJobs, turn: int, epoch_size: int | None, failed: set[Hashable], is_deadly: bool
    ) -> Iterator[list[Any]]:
        recent = deque(self.recent or self._found)
        recent.rotate(-turn)
        yield from recent
        furthest = min(max(_LEAST_LOOK_AHEAD, epoch_size or 0), _MOST_LOOK_AHEAD)
        size = len(side_jobs.task.keys)
        upcoming = itertools.islice(side_jobs.runner._upcoming_batches(side_jobs.task), furthest // size + 1)
        while not is_deadly and len(failed) < FAILURES_BEFORE_SEARCH and (batch := next(upcoming, None)) is not None:
            yield batch
        # A long run of bad keys: skip ahead in doubling strides, and try one key before a whole batch.
        for step in itertools.count():
            passed = deque(itertools.islice(upcoming, 1 << step), maxlen=1)
            if not passed:
                break
            last = passed[0][-1:]
            if last and identify(last[0]) not in failed and side_jobs.try_keys(("ahead", step), last)[0]:
                yield passed[0]
            failed.update(map(identify, last))
        yield from ([key] for key in self._loader_state.good_batch[:2])
