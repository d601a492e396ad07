"""Choosing a fetcher, and running one where nobody can restart the process."""

from __future__ import annotations

from typing import Any, Union

from .. import _rng
from .._policy.backoff import Patience
from .assembly import Packaging
from .by_key import KeyFetcher
from .heart import Heart
from .jobs import Job, Outcome, Recipe
from .stream import StreamFetcher

Fetcher = Union[KeyFetcher, StreamFetcher]


def make_fetcher(recipe: Recipe, heart: Heart, packaging: Packaging) -> Fetcher:
    heart.follow(recipe)
    return StreamFetcher(recipe, heart, packaging) if recipe.is_stream else KeyFetcher(recipe, heart, packaging)


def fetch_patiently(fetcher: Fetcher, heart: Heart, job: Job, keys: Any, limit: float, quiet: bool = False) -> Outcome:
    """Wait out an outage in place. The outcome still has one if it outlasted `limit`."""
    outcome = fetcher.fetch(job, keys, _rng.capture())
    if outcome.outage is None or isinstance(fetcher, StreamFetcher):  # which has waited already
        return outcome
    patience = Patience(limit)
    while outcome.outage is not None and heart.wait_out(outcome.outage, patience, quiet):
        outcome = fetcher.fetch(job._replace(check_first=True, after_outage=True), keys, _rng.capture())
    return outcome
