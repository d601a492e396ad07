"""The rate that `profile` reads from the times at which batches arrive."""

import pytest

from robustloader._tools.profile.trials import settled_rate


@pytest.mark.parametrize("workers", [1, 2, 7, 40])
@pytest.mark.parametrize("rounds", [2, 3, 10])
def test_workers_that_deliver_in_bursts_have_their_true_rate_wherever_the_trial_ends(workers, rounds):
    arrivals = [0.5 * turn + 0.001 * worker for turn in range(rounds + 1) for worker in range(workers)]
    for surplus in range(workers):
        assert settled_rate(arrivals[: rounds * workers + surplus], workers) == pytest.approx(workers / 0.5)


def test_a_slow_start_is_left_out():
    assert settled_rate([0, 1, 2, 3, *(3 + step / 10 for step in range(1, 41))], 2) == pytest.approx(10)
