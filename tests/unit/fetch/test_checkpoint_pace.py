import itertools

import pytest

from robustloader._fetch.stream.progress import CheckpointPace


def calls_made(costs, batches=10_000, batch_seconds=0.01):
    """The cost of each call that the pace allows, and the time that the epoch took."""
    pace, now, made, costs = CheckpointPace(), 100.0, [], iter(costs)
    for _ in range(batches):
        now += batch_seconds
        if now >= pace.next_at:
            made.append(next(costs))
            pace.note(now, made[-1])
            now += made[-1]
    return made, now - 100.0


@pytest.mark.parametrize("usual", [0.00001, 0.001])
@pytest.mark.parametrize("calls_before", [0, 50])
def test_a_pause_during_one_call_does_not_hold_back_the_later_ones(usual, calls_before):
    undisturbed, _ = calls_made(itertools.repeat(usual))
    made, _ = calls_made(itertools.chain([usual] * calls_before, [3600], itertools.repeat(usual)))
    assert len(made) >= len(undisturbed)


@pytest.mark.parametrize("costs", [[0.1], [0.1, 0.00001], [0.001, 0.001, 0.1], [n / 1000 for n in range(1, 200)]])
def test_slow_calls_take_a_small_share_of_the_time(costs):
    made, seconds = calls_made(itertools.cycle(costs))
    assert 0.015 < (sum(made) - max(made)) / seconds < 0.025
