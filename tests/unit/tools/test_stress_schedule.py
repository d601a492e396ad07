"""The faults that `stress` plans."""

from robustloader._tools.stress.schedule import round_at


def test_the_seed_decides_the_schedule():
    first, again, other = ([round_at(seed, number, True, False) for number in range(30)] for seed in (1, 1, 2))
    assert first == again != other
