"""As many of the seeded schedules of faults as take a few seconds."""

import pytest
from schedules import Schedules, check_passing_faults, drawing_epoch
from simulation import World


class TestSchedules(Schedules):
    share = 0.025


def test_an_error_in_the_first_batch_of_a_stream_that_draws_in_iter_leaves_no_trace(monkeypatch):
    assert check_passing_faults("eager stream", 1, World(monkeypatch), (2, 3, 1, {}, {2: "error"}, [0]))


@pytest.mark.parametrize("kind", ["keyed", "guarded"])
def test_an_outage_before_a_workers_first_sample_loses_none_and_is_said_to_be_inexact(monkeypatch, caplog, kind):
    world, turns = World(monkeypatch), [161, 46, 199, 0, 37, 103, 111, 198]
    clean, _ = drawing_epoch(kind, 3, world, 2, 6)
    batches, _ = drawing_epoch(kind, 3, world, 2, 6, 1, {7: "long outage"}, turns)
    assert [[key for key, *_ in batch] for batch in batches] == [[key for key, *_ in batch] for batch in clean]
    assert "the recovery is not exact" in caplog.text


def test_an_outage_while_guarded_replays_its_only_item_leaves_no_trace(monkeypatch):
    schedule = (1, 3, 1, {}, {2: "kill", 3: "long outage"}, [0])
    assert check_passing_faults("guarded", 1, World(monkeypatch), schedule, early_outages=True)


def test_an_outage_while_guarded_replays_after_an_early_death_leaves_no_trace(monkeypatch):
    schedule = (1, 8, 2, {}, {2: "supervisor", 6: "long outage"}, [35, 34, 190, 92, 2, 140, 92, 138])
    assert check_passing_faults("guarded", 3, World(monkeypatch), schedule, early_outages=True)
