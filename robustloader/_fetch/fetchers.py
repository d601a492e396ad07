"""Choosing a fetcher, and running one where nobody can restart the process."""

from __future__ import annotations

import time
from typing import Any, Callable, Protocol

from .. import _rng
from .._policy.backoff import Patience
from .._policy.faults import Failure
from .._rng import RngState
from .assembly import Packaging
from .attempts import Heart
from .by_key import KeyFetcher
from .jobs import Job, Outcome, Recipe
from .stream import StreamFetcher


class Fetcher(Protocol):
    def fetch(self, job: Job, keys: Any, start: RngState) -> Outcome: ...


def make_fetcher(recipe: Recipe, heart: Heart, packaging: Packaging) -> Fetcher:
    return (StreamFetcher if recipe.is_stream else KeyFetcher)(recipe, heart, packaging)


def fetch_patiently(
    fetcher: Fetcher, job: Job, keys: Any, limit: float, on_outage: Callable[[Failure, Patience], None]
) -> Outcome:
    """Wait out an outage in place. The outcome still has one if it outlasted `limit`."""
    outcome = fetcher.fetch(job, keys, _rng.capture())
    if outcome.outage is None:
        return outcome
    patience = Patience(limit)
    while outcome.outage is not None and (wait := patience.next_wait(time.monotonic())) is not None:
        on_outage(outcome.outage, patience)
        time.sleep(wait)
        outcome = fetcher.fetch(job._replace(check_first=True), keys, _rng.capture())
    return outcome
