"""The advice, from given timings."""

from robustloader._tuning.cpus import Cores
from robustloader._tuning.diagnosis import diagnose
from robustloader._tuning.timings import Timings

EIGHT = Cores(8, 8, None, 1, False)


def after_an_epoch(length, seconds, cpu, workers=0, start=0.0, cores=EIGHT):
    """Each batch takes `seconds`, and the trainer's step takes no time."""
    timings = Timings(epochs=1, epoch_length=length, workers=workers, batches=length, samples=length)
    timings.working, timings.cpu, timings.starting = length * seconds, length * cpu, start + seconds
    timings.waited = start + length * seconds / max(workers, 1)
    return diagnose(timings, length, cores)


def test_workers_are_not_advised_where_they_would_cost_more_than_they_save():
    assert not after_an_epoch(10_000, 0.0001, 0.0001).advice
    assert after_an_epoch(4, 0.3, 0.001).advice == {"num_workers": 4}


def test_a_worker_is_not_advised_as_a_way_around_other_programs_on_the_same_core():
    timings = Timings(epochs=1, epoch_length=100, batches=100, samples=100)
    timings.working = timings.waited = 50.0
    timings.cpu, timings.queued = 10.0, 40.0
    assert not diagnose(timings, 100, Cores(1, 1, None, 1, False)).advice
    assert 1.8 < diagnose(timings, 100, Cores(2, 2, None, 1, False)).gain <= 2


def test_a_slow_start_does_not_hide_what_a_few_workers_would_gain():
    found = after_an_epoch(30, 0.1, 0.001, workers=1, start=0.5)
    assert 4 <= found.advice["num_workers"] <= 30 and found.gain > 2


def test_what_holds_the_loader_back_is_named():
    for cores, words in (
        (Cores(64, 64, 2.0, 1, False), "CPU quota of 2"),
        (Cores(64, 2, None, 1, False), "2 of the host's 64"),
    ):
        found = after_an_epoch(100, 0.1, 0.1, workers=2, cores=cores)
        assert (found.bottleneck, found.advice) == ("cpu", {}) and words in str(found)


def test_a_second_batch_that_waited_long_for_a_core():
    """Only that batch's cost counts, and its wait is longer than the mean time of the two."""
    timings = Timings(epochs=1, batches=1, samples=4, starting=0.04, waited=0.34, working=0.3, cpu=0.04, queued=0.26)
    found = diagnose(timings, 2, Cores(1, 1, None, 1, False))
    assert (found.bottleneck, found.advice) == ("cpu", {})
    assert diagnose(timings, 2, EIGHT).gain > 2
