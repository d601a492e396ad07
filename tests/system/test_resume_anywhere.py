"""A run of three epochs, saved at any step and resumed in a new loader, goes on as it would have."""

import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Samples, assert_same, draws, fail, own_share, rng_states, seed_all
from test_parity import LazySampler
from test_resume import OwnGenerator, through_a_file
from test_seeding import Eager, mixing
from test_streams import Counting, Ordered
from torch.utils import data

from robustloader import StatefulDataLoader

EPOCHS = 3


class Tallying(Samples):
    """Each copy counts its loads. The script sets its `phase` for each epoch, from the one before."""

    loads = phase = 0

    def __getitem__(self, key):
        self.loads += 1
        return key, draws() + 1000 * self.loads + 100 * self.phase

    def state_dict(self):
        return {"loads": self.loads, "phase": self.phase}

    def load_state_dict(self, state):
        vars(self).update(state)


class Holding(Samples):
    def __init__(self, length):
        super().__init__(length)
        self.rng = np.random.default_rng()

    def __getitem__(self, key):
        return key, draws() + self.rng.random()


class Reshuffling:
    """Shuffles one list again and again, and has a position that it takes up only after `load_state_dict`."""

    def __init__(self):
        self.order, self.at, self.is_resumed, self.rng = list(range(14)), 0, False, random.Random()

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        if not self.is_resumed:
            self.rng.shuffle(self.order)
            self.at = 0
        self.is_resumed = False
        while self.at < len(self.order):
            self.at += 1
            yield self.order[self.at - 1]

    def state_dict(self):
        return {"order": self.order, "at": self.at}

    def load_state_dict(self, state):
        self.order, self.at, self.is_resumed = state["order"], state["at"], True


class Passes(data.IterableDataset):
    """Its state goes on from one epoch to the next, and not all of it is numbers."""

    phase = 0

    def __init__(self):
        self.at, self.history = 0, []

    def __iter__(self):
        keys = own_share(range(22))
        while self.at < len(keys):
            self.at += 1
            yield keys[self.at - 1] + 100 * len(self.history) + 1000 * self.phase, draws()
        self.at, self.history = 0, [*self.history, "done"]

    def state_dict(self):
        return {"at": self.at, "history": self.history, "phase": self.phase}

    def load_state_dict(self, state):
        vars(self).update(state)


MAP_STYLE = {
    "shuffled": lambda: (Samples(14), {"shuffle": True, "collate_fn": mixing}),
    "a generator": lambda: (Samples(14), {"shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "distributed": lambda: (Samples(28), {"sampler": data.DistributedSampler(range(28), 2, 1)}),
    "weighted": lambda: (Samples(14), {"sampler": data.WeightedRandomSampler(range(1, 15), 14), "drop_last": True}),
    "a lazy sampler": lambda: (Samples(14), {"sampler": LazySampler(14)}),
    "no batching": lambda: (Samples(23), {"sampler": Eager(), "batch_size": None}),
    "a sampler's generator": lambda: (Samples(22), {"sampler": OwnGenerator()}),
    "a sampler's state": lambda: (Samples(14), {"sampler": Reshuffling()}),
    "a dataset's state": lambda: (Tallying(14), {"shuffle": True}),
    "a dataset's generator": lambda: (Holding(14), {"checks": None}),
    "bad samples": lambda: (Samples(14, {3: fail, 9: fail}), {"shuffle": True, "retries": 0}),
}
STREAMS = {
    "a shuffled stream": lambda: (Ordered(Samples(15)), {}),
    "a stream that counts epochs": lambda: (Counting(Samples(15)), {}),
    "a stream's state": lambda: (Passes(), {}),
}
CASES = {**MAP_STYLE, **STREAMS}
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def launch(case, seed, **options):
    seed_all(seed)
    dataset, own = CASES[case]()
    if options.get("persistent_workers") and hasattr(dataset, "phase"):
        options["checks"] = None  # they don't see the phase change, which a check would report
    return StatefulDataLoader(dataset, **{"batch_size": 4, **own, **options})


def train(loader, trainer_draws, first_epoch=0, is_mid_epoch=False):
    """Returns what it saw, and a checkpoint from before each epoch, after each `iter()`, and after each step."""
    seen, saved = [], []

    def save(epoch, is_mid_epoch):
        saved.append((len(seen), epoch, is_mid_epoch, copy.deepcopy(loader.state_dict()), rng_states()))

    for epoch in range(first_epoch, EPOCHS):
        if not (is_mid_epoch and epoch == first_epoch):
            save(epoch, False)
            if hasattr(loader.dataset, "phase"):
                loader.dataset.phase += 1
        getattr(loader.sampler, "set_epoch", int)(epoch)
        batches = iter(loader)
        save(epoch, True)
        for batch in batches:
            seen.append((epoch, batch, draws() if trainer_draws else None))
            save(epoch, True)
    save(EPOCHS, False)
    return seen, saved


def resume(case, checkpoint, restores, **options):
    """A script that draws nothing only seeds itself. One that draws restores the generators, before or after."""
    _, epoch, is_mid_epoch, state, (python, numpy, pytorch) = checkpoint
    with launch(case, 5 if restores else 0, **options) as loader:
        steps = [
            lambda: restores and (random.setstate(python), np.random.set_state(numpy), torch.set_rng_state(pytorch)),
            lambda: loader.load_state_dict(through_a_file(state)),
        ]
        for step in steps[:: -1 if restores == "after" else 1]:
            step()
        return train(loader, bool(restores), epoch, is_mid_epoch)


def check(case, options, restores, places):
    with launch(case, 0, **options) as loader:
        expected, checkpoints = train(loader, bool(restores))
    for first, second in places(checkpoints):
        checkpoint = checkpoints[first % len(checkpoints)]
        seen, later = resume(case, checkpoint, restores, **options)
        assert_same(seen, expected[checkpoint[0] :], f"from checkpoint {first % len(checkpoints)}")
        if second is not None:  # a checkpoint of a resumed run
            again = later[second % len(later)]
            assert_same(resume(case, again, restores, **options)[0], seen[again[0] :], "the second time")


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=8)
@given(
    workers=st.sampled_from(WORKERS),
    seeding=st.sampled_from(["worker", "sample"]),
    restores=st.sampled_from([None, "before", "after"]),
    first=st.integers(0, 80),
    second=st.integers(0, 80),
)
@pytest.mark.slow
def test_at_any_step(case, workers, seeding, restores, first, second):
    check(case, {**workers, "seeding": seeding}, restores, lambda _: [(first, second)])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("workers", [0, 2, 3], ids=["inline", "workers", "persistent"])
@pytest.mark.slow
def test_at_the_boundary(case, workers):
    def around_the_first(checkpoints):
        between = next(at for at, each in enumerate(checkpoints) if each[1] == 1)
        return [(between + step, None) for step in (-1, 0, 1, 2)]

    seeding = "sample" if list(CASES).index(case) % 2 == workers % 2 and case in MAP_STYLE else "worker"
    check(case, {**WORKERS[workers], "seeding": seeding}, None, around_the_first)


@pytest.mark.parametrize("case", sorted(MAP_STYLE.keys() - {"a dataset's state"}))
@pytest.mark.slow
def test_with_other_workers_and_seeded_samples(case):
    with launch(case, 0, num_workers=2, persistent_workers=True, seeding="sample") as loader:
        expected, checkpoints = train(loader, False)
    between = next(at for at, each in enumerate(checkpoints) if each[1] == 1)
    for checkpoint, workers in zip(checkpoints[between:], (3, 0, 1, 0)):
        seen, _ = resume(case, checkpoint, None, num_workers=workers, seeding="sample")
        assert_same(seen, expected[checkpoint[0] :])


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 2)])
@pytest.mark.slow_cases
def test_with_other_workers_the_keys_are_the_same_and_no_augmentation_repeats(before, after):
    with launch("a generator", 0, num_workers=before) as loader:
        expected, checkpoints = train(loader, False)
    checkpoint = checkpoints[3]
    seen, _ = resume("a generator", checkpoint, None, num_workers=after)
    assert [batch[0].tolist() for _, batch, _ in seen] == [batch[0].tolist() for _, batch, _ in expected[2:]]
    values = torch.cat([batch[1] for _, batch, _ in [*expected[:2], *seen]])
    assert len(values.unique()) == values.numel()
