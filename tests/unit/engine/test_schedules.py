"""As many of the seeded schedules of faults as take a few seconds."""

import pytest
from schedules import Schedules, check_passing_faults
from simulation import World


class TestSchedules(Schedules):
    share = 0.025


def test_an_error_in_the_first_batch_of_a_stream_that_draws_in_iter_leaves_no_trace(monkeypatch):
    assert check_passing_faults("eager stream", 1, World(monkeypatch), (2, 3, 1, {}, {2: "error"}, [0]))


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the worker has no known good key to try")
@pytest.mark.parametrize("kind", ["keyed", "guarded"])
def test_an_outage_before_a_workers_first_sample_leaves_no_trace(monkeypatch, kind):
    schedule = (2, 6, 1, {}, {7: "long outage"}, [161, 46, 199, 0, 37, 103, 111, 198])
    assert check_passing_faults(kind, 3, World(monkeypatch), schedule, early_outages=True)


def test_an_outage_while_guarded_replays_its_only_item_leaves_no_trace(monkeypatch):
    schedule = (1, 3, 1, {}, {2: "kill", 3: "long outage"}, [0])
    assert check_passing_faults("guarded", 1, World(monkeypatch), schedule, early_outages=True)


def test_an_outage_while_guarded_replays_after_an_early_death_leaves_no_trace(monkeypatch):
    schedule = (1, 8, 2, {}, {2: "supervisor", 6: "long outage"}, [35, 34, 190, 92, 2, 140, 92, 138])
    assert check_passing_faults("guarded", 3, World(monkeypatch), schedule, early_outages=True)
