"""Looking further ahead than torch while a slow sample holds up the trainer."""

import inspect
import itertools
import time

import pytest
import torch
from support import (
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    draws,
    kill_self,
    rng_states,
    robust,
    seed_all,
    wait_until,
)
from test_parity import LazySampler
from test_resume import through_a_file
from torch.utils import data

import robustloader

AHEAD = {"num_workers": 2, "prefetch_factor": "auto"}
SLOW_LOAD, TORCHS_MOST = 9, 15  # with batches of 1 and 2 workers, torch's begin at most a few loads past a slow one


class HeldUp(Samples):
    """One load waits until `wanted` have begun, or gives up. Every load is slow enough for torch's depth."""

    def __init__(self, loads, wanted=30, patience=20, faults=None):
        super().__init__(60, faults)
        self.loads, self.wanted, self.patience = loads, wanted, patience
        self.reached = torch.zeros((), dtype=torch.int64).share_memory_()

    def __getitem__(self, key):
        time.sleep(0.004)
        if self.loads.bump() == SLOW_LOAD:
            deadline = time.monotonic() + self.patience
            while self.loads.value < self.wanted and time.monotonic() < deadline:
                time.sleep(0.005)
            self.reached.fill_(self.loads.value)
        return super().__getitem__(key)


def shuffled():
    return {"shuffle": True, "generator": torch.Generator().manual_seed(1)}


@pytest.mark.parametrize(
    "options",
    [dict, lambda: {"shuffle": True}, shuffled, lambda: {"sampler": data.SequentialSampler(range(60))}],
)
@pytest.mark.slow_cases
def test_the_others_go_on_and_the_batches_are_torchs(counter, options):
    dataset = HeldUp(counter(), faults={20: counter().first(1, kill_self)})
    loader = robust(dataset, **AHEAD, **options())
    ours = [*loader, *loader], rng_states()
    assert dataset.reached >= 30
    assert_same(ours, (clean_run(Samples(60), 2, num_workers=2, **options()), rng_states()))


def test_the_samplers_end_is_reached_when_torch_reaches_it(counter):
    def run(make, dataset, **more):
        options = {**shuffled(), **more}
        loader = make(dataset, **{"num_workers": 2, **options})
        return [(batch, torch.rand(1, generator=options["generator"])) for batch in loader]

    assert_same(run(robust, HeldUp(counter(), wanted=34), **AHEAD), run(data.DataLoader, Samples(60)))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"prefetch_factor": inspect.signature(data.DataLoader.__init__).parameters["prefetch_factor"].default},
        lambda: {"prefetch_factor": 2},
        lambda: {"persistent_workers": True},
        lambda: {"sampler": LazySampler(60)},
        lambda: {"sampler": data.RandomSampler(range(60), True, generator=torch.Generator())},
    ],
)
@pytest.mark.slow_cases
def test_where_it_could_be_seen_the_depth_is_torchs(counter, options):
    dataset = HeldUp(counter(), patience=0.3)
    with robust(dataset, **{**AHEAD, **options()}) as loader:
        list(itertools.islice(loader, 12))
    assert 0 < dataset.reached <= TORCHS_MOST


def test_a_stream_is_read_no_further_than_by_torch(counter):
    samples = HeldUp(counter(), patience=0.3)
    list(itertools.islice(robust(Generated(lambda: map(samples.__getitem__, range(60))), **AHEAD, checks=None), 12))
    assert 0 < samples.reached <= TORCHS_MOST


def test_large_batches_are_not_piled_up(counter):
    class Wide(HeldUp):
        def __getitem__(self, key):
            super().__getitem__(key)
            return torch.zeros(60 << 20, dtype=torch.uint8)

    dataset = Wide(counter(), patience=1)
    assert sum(1 for _ in itertools.islice(robust(dataset, **AHEAD), 12)) == 12
    assert 0 < dataset.reached <= TORCHS_MOST


@pytest.mark.parametrize("options", [AHEAD, {**AHEAD, "in_order": False}, {"autotune": True, "max_workers": 2}])
@pytest.mark.slow
def test_nor_are_batches_that_grow_after_their_jobs_were_sent(counter, options):
    def load(key):
        return torch.zeros(1) if key < 1000 else torch.zeros(made.bump() and 32 << 20, dtype=torch.uint8)

    if "in_order" in options and "in_order" not in inspect.signature(data.DataLoader).parameters:
        pytest.skip("this torch has no in_order")
    made = counter()
    batches = iter(robust(Rows(1100, load), batch_size=None, **options))
    taken = sum(len(batch) > 1 for batch in itertools.islice(batches, 1000))
    time.sleep(2)  # for what must not happen
    assert made.value - taken <= 256 // 32 + 4
    assert sum(1 for _ in batches) == 100


@pytest.mark.slow
def test_nor_by_a_new_worker_whose_turn_has_not_come(counter):
    def load(key):
        if key == 999:
            wait_until(lambda: made.value)
        if key == 1000 and deaths.bump() == 1:
            kill_self()
        return torch.zeros(1) if key < 1000 or key % 2 else torch.zeros(made.bump() and 32 << 20, dtype=torch.uint8)

    made, deaths = counter(), counter()
    batches = iter(robust(Rows(1100, load), batch_size=None, **AHEAD))
    assert sum(1 for _ in itertools.islice(batches, 1000)) == 1000
    time.sleep(2)  # for what must not happen
    assert 0 < made.value <= 256 // 32
    assert sum(1 for _ in batches) == 100


def test_any_other_word_is_refused():
    with pytest.raises(ValueError, match='prefetch_factor must be a number, "auto" or None'):
        robust(Samples(), num_workers=1, prefetch_factor="Auto")


def test_under_a_patch(counter):
    dataset = HeldUp(counter())
    with robustloader.patch():
        list(data.DataLoader(dataset, **AHEAD))
    assert dataset.reached >= 30


def test_a_state_that_is_saved_far_ahead(counter):
    seed_all()
    loader = robustloader.StatefulDataLoader(HeldUp(counter()), shuffle=True, **AHEAD)
    batches = iter(loader)
    while not loader.dataset.reached:
        next(batches)
    state, rest = through_a_file(loader.state_dict()), [*batches, *loader]
    assert len(state["state of any rank"][0]["epoch"]["outstanding"]) > 10
    other = robustloader.StatefulDataLoader(Samples(60), shuffle=True, num_workers=2)
    draws()
    other.load_state_dict(state)
    assert_same([*other, *other], rest)
