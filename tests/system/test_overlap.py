"""`overlap_epochs=True` begins the next epoch early, and no batch depends on that."""

import itertools
import multiprocessing
import random
import time

import pytest
import torch
from support import Counter, Generated, Rows, fail, flat, kill, robust, seed_all, wait_until
from torch.utils import data

import robustloader
from robustloader import StatefulDataLoader

pytestmark = [pytest.mark.linux_code, pytest.mark.usefixtures("forking")]
SAMPLERS = {
    "shuffled": lambda: data.RandomSampler(range(24)),
    "own generator": lambda: data.RandomSampler(range(24), generator=torch.Generator().manual_seed(1)),
    "fixed": lambda: range(24),
    "weighted": lambda: data.WeightedRandomSampler([1, 2, 3] * 8, 24),
    "distributed": lambda: data.DistributedSampler(range(48), 2, 1),
}


def augmented(key):
    return key + random.random()


def make(workers, sampler="shuffled", load=augmented, seed=7, **options):
    seed_all(seed)
    options.update(sampler=SAMPLERS[sampler](), num_workers=workers, overlap_epochs=True)
    return StatefulDataLoader(Rows(48, load), 4, **options)


def begin(loader, number):
    getattr(loader.sampler, "set_epoch", int)(number)
    return iter(loader)


@pytest.mark.parametrize("sampler", ["shuffled", "fixed", "weighted", "distributed"])
def test_batches_are_those_with_no_workers(sampler):
    def run(loader, strike):
        epochs = []
        for number, steps in [(0, None), (1, None), (5, 5), (6, 1), (7, None), (8, None)]:
            epochs.append(flat(itertools.islice(begin(loader, number), steps)))
            strike(loader, number)
        return epochs

    def strike(loader, number):
        torch.rand(number + 1)
        if number in (1, 7):
            kill(loader.health.worker_pids[0] if number == 1 else loader.health.supervisor_pid)

    expected = run(make(0, sampler), lambda *_: None)
    assert run(make(2, sampler), strike) == expected and len({tuple(each) for each in expected}) == 6


@pytest.mark.parametrize("interface", ["DataLoader", "wrap", "patch"])
def test_the_next_epoch_is_loaded_early_and_only_once(tmp_path, interface):
    loads, options = Counter(tmp_path / "loads"), {"overlap_epochs": True}
    arguments = {
        "dataset": Rows(24, lambda key: loads.bump() and key),
        "batch_size": 4,
        "shuffle": True,
        "num_workers": 2,
    }
    with robustloader.patch(**options if interface == "patch" else {}):
        loader = robust(**arguments, **options) if interface == "DataLoader" else data.DataLoader(**arguments)
        loader = robustloader.wrap(loader, **options) if interface == "wrap" else loader
        for epochs in (1, 2, 3):
            assert sorted(flat(loader)) == list(range(24))
            wait_until(lambda due=24 * epochs + 16: loads.value >= due)
            assert loads.value == 24 * epochs + 16


@pytest.mark.parametrize("sampler", ["shuffled", "own generator", "distributed"])
@pytest.mark.parametrize("steps", [2, 5, None])
@pytest.mark.slow_cases
def test_resuming_is_exact(sampler, steps):
    first = make(2, sampler)
    list(begin(first, 0))
    list(itertools.islice(batches := begin(first, 1), steps))
    state = first.state_dict()
    expected = [flat(batches), flat(begin(first, 2))]
    for loader in (make(1, sampler, seed=9), first):
        loader.load_state_dict(state)
        assert [flat(begin(loader, 1)) if steps else [], flat(begin(loader, 2))] == expected


def test_a_bad_sample_in_an_early_batch_is_counted_in_its_own_epoch():
    def run(workers):
        loader = make(workers, "fixed", lambda key: fail() if key == 5 else augmented(key))
        return [(flat(loader), loader.health.as_dict()["substituted"]) for _ in range(3)]

    assert run(2) == run(0)


@pytest.mark.parametrize("kind", ["Value", "RawValue", "tensor"])
def test_a_shared_value_that_changes_between_epochs(kind):
    shared = torch.zeros(()).share_memory_() if kind == "tensor" else getattr(multiprocessing, kind)("i")
    loader = make(2, load=lambda _: int(getattr(shared, "value", shared)), checks=None)
    for number in (0, 1, 0):
        shared.fill_(number) if kind == "tensor" else setattr(shared, "value", number)
        assert flat(loader) == [number] * 24


def test_a_samplers_own_generator_decides_the_order():
    loader, sampler = make(2, "own generator", int), SAMPLERS["own generator"]()
    for seed in (None, None, 5, None):
        for each in (loader.sampler, sampler) if seed else ():
            each.generator.manual_seed(seed)
        assert flat(loader) == list(sampler)


@pytest.mark.wrong_data
def test_early_batches_leave_the_caches_check_for_their_epoch(tmp_path):
    scale, loads = tmp_path / "scale", Counter(tmp_path / "loads")
    scale.write_text("1")
    read = robustloader.cached(lambda _: int(scale.read_text()))
    loader = make(1, "fixed", lambda key: (read(key), loads.bump())[0])
    list(loader)
    wait_until(lambda: loads.value == 32)
    scale.write_text("2")
    assert flat(loader)[8:] == [2] * 16


def test_the_option_cannot_change_in_mid_epoch():
    next(iter(loader := make(0, "fixed")))
    with pytest.raises(ValueError, match="overlap_epochs was True"):
        StatefulDataLoader(loader.dataset, 4, sampler=range(24)).load_state_dict(loader.state_dict())


def test_a_stream_is_left_as_it_is(caplog):
    loader = robust(Generated(lambda: range(4)), num_workers=1, overlap_epochs=True)
    with caplog.at_level("INFO"):
        assert flat(loader) == flat(loader) == list(range(4))
    assert not loader.persistent_workers and "does nothing for a stream" in caplog.text


@pytest.mark.slow
def test_diagnose_advises_it_for_short_epochs():
    dataset = Rows(8, lambda key: time.sleep(0.1) or key)
    loader = robust(dataset, num_workers=4, persistent_workers=True)
    for _ in range(4):
        for _ in loader:
            time.sleep(0.04)
    assert "overlap_epochs=True" in str(loader.health.diagnose())
