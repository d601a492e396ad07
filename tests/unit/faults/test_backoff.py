"""The waits between tries."""

import pytest

from robustloader._faults.backoff import Backoff


def test_patience_tries_until_the_limit_and_no_longer():
    backoff, now, waits = Backoff(120), 0.0, []
    while (wait := backoff.next_wait(now)) is not None:
        waits.append(wait)
        now += wait
    assert now == pytest.approx(120) and waits[0] <= 0.05 and max(waits) <= 5 and len(set(waits)) > 20
