"""The autotuner, against a model of a host whose ranks share its cores and a server."""

import random
from dataclasses import dataclass

import pytest

from robustloader._tuning.autotune import Autotuner, Period
from robustloader._tuning.timings import Cost


@dataclass
class Host:
    """A batch takes `cpu` seconds of a core and waits `latency`, if fewer than `served` wait at once."""

    cpu: float
    latency: float
    step: float
    cores: int = 64
    ranks: int = 8
    served: int = 10**6
    fitting: int = 10**6
    shows_queueing: bool = True

    def start(self, workers=2, cores=None):
        self.tuners = [Autotuner(workers, 64, cores or self.cores / self.ranks) for _ in range(self.ranks)]
        self.noise, self.changes = random.Random(0), 0
        return self

    def batch_times(self):
        """The least delays, for a core and at the server, under which neither is asked for more than it has."""
        queued = latency = 0.0
        for _ in range(2):
            latency = self._least(lambda at, queued=queued: self._rate(queued, at) * self.latency <= self.served)
            queued = self._least(lambda at, latency=latency: self._rate(at, latency) * self.cpu <= self.cores)
        return queued, self.cpu + self.latency + latency + queued

    def _rate(self, *delays):
        return sum(min(each.workers / (self.cpu + self.latency + sum(delays)), 1 / self.step) for each in self.tuners)

    @staticmethod
    def _least(is_enough):
        low, high = 0.0, 100.0
        for _ in range(24):
            low, high = (low, (low + high) / 2) if is_enough((low + high) / 2) else ((low + high) / 2, high)
        return low

    def run(self, seconds):
        """Returns the slowest trainer's share of its limit, at the end."""
        while seconds > 0:
            queued, each = self.batch_times()
            length = max(0.1, each, 2 * self.step)
            for tuner in self.tuners:
                batches = max(2, round(length * min(tuner.workers / each, 1 / self.step)))
                spent = batches / min(tuner.workers / each, 1 / self.step)
                period = Period(spent, spent - batches * self.step, batches)
                for _ in range(min(batches, 8)):
                    share = batches / min(batches, 8) * self.noise.uniform(0.9, 1.1)
                    times = (share * time for time in (each, self.cpu, queued * self.shows_queueing))
                    period.add(Cost(batches / min(batches, 8), *times, 0, 0, 0, each, None))
                self.changes += tuner.decide(period, self.fitting) is not None
            seconds -= length
        return min(1, min(self.workers) / self.batch_times()[1] * self.step)

    @property
    def workers(self):
        return [each.workers for each in self.tuners]


def test_waiting_workers_are_added_until_the_trainer_is_fed():
    host = Host(cpu=0.004, latency=0.16, step=0.004).start()
    assert host.run(1) == 1 and max(host.workers) <= 56
    changes = host.changes
    assert host.run(20) == 1 and host.changes == changes


@pytest.mark.parametrize("start", [1, 2, 32])
@pytest.mark.parametrize("cores", [64, 16])
def test_computing_workers_keep_to_the_ranks_share_of_the_cores(start, cores):
    host = Host(cpu=0.2, latency=0, step=0.004, cores=cores).start(start)
    host.run(20)
    assert cores // 8 <= min(host.workers) <= max(host.workers) <= cores // 8 + 1


@pytest.mark.parametrize("shows_queueing", [True, False])
def test_cores_that_others_are_using_are_not_fought_for(shows_queueing):
    host = Host(cpu=0.2, latency=0, step=0.001, cores=8, ranks=1, shows_queueing=shows_queueing).start(cores=64)
    host.run(20)
    assert 8 <= host.workers[0] <= 12


def test_a_server_at_its_limit_gets_no_more_connections():
    host = Host(cpu=0.001, latency=0.1, step=0.001, ranks=1, served=12).start()
    host.run(10)
    assert 12 <= host.workers[0] <= 16
    host.run(200)
    assert host.changes <= 12
    host.served = 1000
    host.run(300)
    assert host.workers == [64]


@pytest.mark.parametrize("after", [0.15, 0.35, 5])
def test_latency_that_changes_fivefold(after):
    host = Host(cpu=0.002, latency=0.03, step=0.004).start()
    host.run(after)
    host.latency *= 5
    assert host.run(2) == 1
    host.latency /= 5
    assert host.run(10) == 1 and max(host.workers) <= 14


def test_a_trainer_that_never_waits_gets_no_more_workers():
    host = Host(cpu=0.01, latency=0.01, step=0.1).start(8)
    assert host.run(10) == 1 and max(host.workers) <= 2


def test_memory_sets_the_most():
    host = Host(cpu=0.001, latency=0.16, step=0.004, fitting=6).start()
    host.run(5)
    assert set(host.workers) == {6}
    host.fitting = 0
    host.run(0.1)
    assert set(host.workers) == {1}
