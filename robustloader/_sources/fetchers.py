"""Choosing a fetcher, and running one where nobody can restart the process."""

from __future__ import annotations

from typing import Any, Union

from .._core.backoff import Backoff
from .._core.jobs import Job, LoaderSpec, Outcome
from .._platform import generators
from .assembly import Packaging
from .heartbeat import Heartbeat
from .keyed.fetcher import KeyFetcher
from .stream.fetcher import StreamFetcher

Fetcher = Union[KeyFetcher, StreamFetcher]


def make_fetcher(spec: LoaderSpec, heartbeat: Heartbeat, packaging: Packaging) -> Fetcher:
    heartbeat.follow(spec)
    return StreamFetcher(spec, heartbeat, packaging) if spec.is_stream else KeyFetcher(spec, heartbeat, packaging)


def fetch_patiently(
    fetcher: Fetcher, heartbeat: Heartbeat, job: Job, keys: Any, limit: float, quiet: bool = False
) -> Outcome:
    """Wait out an outage in place. The outcome still has one if it outlasted `limit`."""
    outcome = fetcher.fetch(job, keys, generators.capture())
    if outcome.outage is None or isinstance(fetcher, StreamFetcher):  # which has waited already
        return outcome
    backoff = Backoff(limit)
    while outcome.outage is not None and heartbeat.wait_out(outcome.outage, backoff, quiet):
        outcome = fetcher.fetch(job._replace(check_first=True, after_outage=True), keys, generators.capture())
    return outcome
