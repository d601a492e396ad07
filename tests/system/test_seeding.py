"""seeding="sample", and health.keys."""

import itertools
import random

import numpy as np
import pytest
import torch
from support import (
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    down_while,
    draws,
    fail,
    give_none,
    kill_self,
    outage_ending_after,
    reasons,
    rng_states,
    robust,
    seed_all,
    segfault,
    warnings_in,
)
from test_parity import LazySampler
from torch.utils import data

from robustloader import DataLoader

WAYS = [
    {"num_workers": 1},
    {"num_workers": 3, "prefetch_factor": 1},
    {"num_workers": 2, "persistent_workers": True},
]


class Holding(Samples):
    """Unseeded generators of every kind, and one that is made on first use."""

    def __init__(self):
        super().__init__(23)
        self.python, self.legacy, self.torch = random.Random(), np.random.RandomState(), torch.Generator()
        self.modern = [np.random.default_rng(), np.random.Generator(np.random.Philox())]
        self.lazy = None

    def __getitem__(self, key):
        self.lazy = self.lazy or np.random.default_rng(np.random.randint(99))
        own = [each.random() for each in (self.python, self.legacy, *self.modern, self.lazy)]
        return key, torch.cat([draws(), torch.tensor(own), torch.rand(1, generator=self.torch)])


class Together(Samples):
    def __getitems__(self, keys):
        shared = draws()
        return [(key, draws() + shared) for key in keys]


class Eager:
    def __iter__(self):
        return iter(np.random.permutation(23).tolist())


def mixing(samples):
    keys, values = data.default_collate(samples)
    return keys, values + draws()


CASES = {
    "shuffled": lambda: (Samples(23), {"shuffle": True}),
    "a generator": lambda: (Samples(23), {"shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "held generators": lambda: (Holding(), {}),
    "a collate_fn that draws": lambda: (Samples(23), {"collate_fn": mixing, "validate": lambda _: random.random() < 2}),
    "__getitems__": lambda: (Together(23), {"collate_fn": mixing}),
    "a lazy sampler": lambda: (Samples(23), {"sampler": LazySampler(23)}),
    "no batching": lambda: (Samples(23), {"sampler": Eager(), "batch_size": None}),
}


def train(dataset, epochs=2, **options):
    """The trainer draws too, also between `iter()` and the first batch."""
    seen = []
    with robust(dataset, **{"batch_size": 4, "seeding": "sample", **options}) as loader:
        for _ in range(epochs):
            batches = iter(loader)
            seen.append(draws())
            seen += [(batch, draws()) for batch in batches]
    return seen, rng_states()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_cases
def test_nothing_depends_on_the_workers(case):
    def run(**way):
        dataset, options = CASES[case]()
        return train(dataset, **options, **way)

    expected = run()
    for way in WAYS:
        assert_same(run(**way), expected, str(way))
    rows = torch.cat([step[0][1].reshape(-1, step[0][1].shape[-1]) for step in expected[0] if type(step) is tuple])
    assert all(len(set(column.tolist())) == len(rows) for column in rows.T)


@pytest.mark.skipif("__reduce__" not in vars(torch.Generator), reason="this torch can't pickle a Generator")
@pytest.mark.slow
def test_under_spawn():
    assert_same(train(Holding(), 1, num_workers=2, multiprocessing_context="spawn"), train(Holding(), 1))


def test_the_numbers_are_as_good_as_one_generators():
    held = np.random.default_rng()
    dataset = Rows(6000, lambda _: np.array([random.random(), np.random.random(), torch.rand(()), held.random()]))
    values = torch.cat(list(robust(dataset, batch_size=50, seeding="sample"))).numpy()
    for column in values.T:  # the Kolmogorov-Smirnov statistic, at about 1 in 1,000
        assert np.abs(np.sort(column) - np.linspace(0, 1, len(column))).max() < 2 / len(column) ** 0.5
    with_neighbours = np.corrcoef(np.hstack([values[:-2], values[1:-1], values[2:]]).T) - np.eye(12)
    assert np.abs(with_neighbours).max() < 4 / len(values) ** 0.5


def test_generators_that_were_seeded_alike_stay_together(workers):
    image, mask, other = (np.random.default_rng(seed) for seed in (1, 1, 2))
    dataset = Rows(12, lambda _: np.array([image.random(), mask.random(), other.random()]))
    values = torch.cat(list(robust(dataset, batch_size=4, num_workers=workers, seeding="sample")))
    assert values[:, 0].tolist() == values[:, 1].tolist() and len(set(values.flatten().tolist())) == 24


def by_key(batches):
    return {int(key): row.tolist() for keys, rows in batches for key, row in zip(keys, rows)}


def test_a_bad_sample_changes_no_other(workers):
    odd = lambda: (0, torch.zeros(5))  # noqa: E731
    faults = {
        1: fail,
        6: give_none,
        9: odd,
        **dict.fromkeys(range(12, 16), fail),
        **({21: segfault} if workers else {}),
    }
    options = {"batch_size": 4, "seeding": "sample", "retries": 0, "on_error": "skip"}
    loader = robust(Samples(28, faults), num_workers=workers, **options)
    ours = [by_key(loader), by_key(loader)]
    clean = robust(Samples(28), **options)
    assert ours == [{key: row for key, row in by_key(clean).items() if key not in faults} for _ in range(2)]
    assert reasons(loader).keys() == faults.keys()


def test_substitutes_and_new_draws_do_not_depend_on_the_workers():
    def run(**way):
        unlucky = lambda: fail() if random.random() < 0.3 else None  # noqa: E731
        return train(Samples(40, dict.fromkeys([1, 8, 9, 10, 11], fail), unlucky), retries=0, **way)

    expected = run()
    for way in WAYS:
        assert_same(run(**way), expected, str(way))


def test_faults_that_pass_leave_no_trace(counter, tmp_path):
    flag = tmp_path / "down"
    faults = {5: counter().first(1, fail), 14: counter().first(1, kill_self), 22: counter().first(1, flag.touch)}
    with outage_ending_after(flag, 0.2):
        ours = train(Samples(40, faults, down_while(flag)), num_workers=2, collate_fn=mixing)
    assert_same(ours, train(Samples(40), collate_fn=mixing))


@pytest.mark.parametrize("seeding", ["worker", "sample"])
def test_a_file_that_is_back_after_its_last_retry_keeps_its_numbers(counter, workers, seeding):
    def missing():
        raise FileNotFoundError(2, "No such file or directory", "/not/mounted/5")

    options = {"num_workers": workers, "seeding": seeding, "retries": 1}
    assert_same(train(Samples(12, {5: counter().first(2, missing)}), **options), train(Samples(12), **options))


def test_ranks_that_were_seeded_alike_differ_for_different_keys(monkeypatch):
    def epoch(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        loader = robust(Samples(16), batch_size=4, sampler=range(rank, 16, 2), seeding="sample")
        return torch.cat([rows for _, rows in loader])

    assert not torch.isin(epoch(0), epoch(1)).any()


def test_under_a_distributed_sampler_the_number_of_ranks_makes_no_difference(monkeypatch):
    def epoch(ranks, batch_size):
        samples = {}
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            sampler = data.DistributedSampler(range(24), ranks, rank)
            samples.update(by_key(robust(Samples(24), batch_size=batch_size, sampler=sampler, seeding="sample")))
        return samples

    assert epoch(1, 5) == epoch(3, 2) == epoch(4, 6) and len({tuple(row) for row in epoch(4, 6).values()}) == 24


def test_a_stream_keeps_torchs_seeding(workers, caplog):
    stream = Generated(lambda: (draws() for _ in range(8)))
    loader = robust(stream, batch_size=4, num_workers=workers, seeding="sample")
    assert_same([*loader, *loader], clean_run(stream, 2, batch_size=4, num_workers=workers))
    (warning,) = warnings_in(caplog)
    assert "keeps torch's seeding" in warning


def test_a_wrong_value_is_refused():
    with pytest.raises(ValueError, match='seeding must be "worker" or "sample", not True'):
        DataLoader(range(4), seeding=True)


@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_the_keys_of_a_batch(workers, on_error):
    seed_all()
    faults = dict.fromkeys([1, 8, 9, 10, 11], fail)
    loader = DataLoader(Samples(22, faults), 4, num_workers=workers, on_error=on_error, retries=0)
    for _ in range(2):
        batches = []
        for index, (keys, _) in enumerate(loader):
            batches.append(keys.tolist())
            assert loader.health.keys(index) == loader.health.keys(-1) == keys.tolist()
        assert [loader.health.keys(index) for index in range(len(batches))] == batches
    with pytest.raises(IndexError, match=f"batches 0 to {len(batches) - 1} of this epoch, not 9"):
        loader.health.keys(9)


def test_only_recent_keys_are_kept():
    loader = DataLoader(range(3000), batch_size=None)
    list(itertools.islice(loader, 2000))
    assert loader.health.keys(1999) == [1999] and loader.health.keys(1000) == [1000]
    with pytest.raises(IndexError, match="batches 976 to 1999"):
        loader.health.keys(3)
    stream = DataLoader(Generated(lambda: range(4)))
    list(stream)
    with pytest.raises(IndexError, match="stream"):
        stream.health.keys(0)


@pytest.mark.parametrize("when", ["worker_init_fn", "first use"])
def test_generators_that_a_worker_seeds_alike_stay_together(when):
    class Pair(Samples):
        is_seeded = False

        def __init__(self):
            super().__init__(12)
            self.image, self.mask = np.random.RandomState(1), np.random.RandomState(2)

        def seed(self, _=None):
            self.image.seed(data.get_worker_info().seed % 2**32), self.mask.seed(data.get_worker_info().seed % 2**32)
            self.is_seeded = True

        def __getitem__(self, key):
            self.is_seeded or self.seed()
            return self.image.rand(), self.mask.rand()

    def run(workers):
        dataset = Pair()
        start = dataset.seed if when == "worker_init_fn" else None
        return list(robust(dataset, batch_size=4, num_workers=workers, worker_init_fn=start, seeding="sample"))

    batches = run(2)
    assert all(torch.equal(image, mask) for image, mask in batches)
    assert_same(batches, run(1))
