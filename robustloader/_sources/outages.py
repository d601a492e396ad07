"""Waiting out an outage in the process that met it."""

from __future__ import annotations

from typing import Any

from .._core.answers import Answer, Outage, OutageTimedOut
from .._core.jobs import Job
from .._faults.backoff import Backoff
from .._platform import generators
from .heartbeat import Heartbeat
from .interface import Fetcher


def fetch_until(fetcher: Fetcher, heartbeat: Heartbeat, job: Job, keys: Any, seconds: float, quiet: bool) -> Answer:
    """Fetch, retrying through an outage. The answer is still `Outage` if it lasts longer than `seconds`."""
    answer = fetcher.fetch(job, keys, generators.capture())
    if isinstance(answer, Outage):
        backoff, job = Backoff(seconds), job._replace(check_first=True, after_outage=True)
        while isinstance(answer, Outage) and heartbeat.wait_out(answer.failure, backoff, quiet):
            answer = fetcher.fetch(job, keys, generators.capture())
    return answer


def fetch_unsupervised(fetcher: Fetcher, heartbeat: Heartbeat, job: Job, keys: Any, recovery_timeout: float) -> Answer:
    """Fetch in a process that can't be replaced, and so must wait out an outage itself."""
    answer = fetch_until(fetcher, heartbeat, job, keys, recovery_timeout, quiet=False)
    return OutageTimedOut(answer.failure) if isinstance(answer, Outage) else answer
