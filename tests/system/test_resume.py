"""StatefulDataLoader."""

import io
import itertools

import numpy as np
import pytest
import torch
from old_files import STATE_1
from support import (
    HAS_IN_ORDER,
    Generated,
    Samples,
    as_main,
    assert_same,
    clean_run,
    draws,
    fail,
    give_none,
    keys_of,
    reasons,
    seed_all,
    segfault,
    with_kills,
)
from test_guarded import records
from test_parity import LazySampler
from test_streams import Counting, Ordered, Sampler, Stateful, walked
from torch.utils import data

from robustloader import DataLoader, StatefulDataLoader, TooManyBadSamples

SAFELY = {"weights_only": True} if torch.__version__ >= "2.4" else {}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, **SAFELY)


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(torch.randint(99, ()).item())

    def __iter__(self):
        return iter(self.rng.permutation(22).tolist())


def finite_sampler(samples):
    dataset = Sampler(samples)
    dataset.length = 12
    return dataset


BAD = {3: fail, 4: give_none, 10: fail, 11: fail}
CASES = {
    "in order": lambda: (Samples(22), {}),
    "shuffled": lambda: (Samples(22), {"shuffle": True}),
    "a generator": lambda: (Samples(22), {"shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "distributed": lambda: (Samples(44), {"sampler": data.DistributedSampler(range(44), 2, 1)}),
    "a lazy sampler": lambda: (Samples(22), {"sampler": LazySampler(22)}),
    "a sampler's generator": lambda: (Samples(22), {"sampler": OwnGenerator()}),
    "bad samples": lambda: (Samples(22, BAD), {"batch_size": 2, "retries": 0}),
    "skipping": lambda: (Samples(22, BAD), {"batch_size": 2, "retries": 0, "on_error": "skip"}),
    "a shuffled stream": lambda: (Ordered(Samples(37)), {}),
    "a stateful stream": lambda: (Stateful(Samples(53)), {"stream_recovery": "raise"}),
    "a stateful iterator": lambda: (walked(Samples(53, BAD)), {}),
    "a counting stream": lambda: (Counting(Samples(37)), {}),
    "a random sampler": lambda: (finite_sampler(Samples(9)), {}),
    "guarded": lambda: (records(Samples(30, BAD)), {"retries": 0}),
}


def train(loader, states=None):
    """The trainer draws too, and saves after each step."""
    seen = []
    for batch in loader:
        seen.append((batch, draws() if loader.num_workers == 0 else None))
        if states is not None:
            states.append(through_a_file(loader.state_dict()))
    return seen


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("workers", [0, 2, "persistent"])
@pytest.mark.slow
def test_saved_after_every_step(case, workers):
    def make(seed):
        seed_all(seed)
        dataset, options = CASES[case]()
        count = {"num_workers": 2, "persistent_workers": True} if workers == "persistent" else {"num_workers": workers}
        return StatefulDataLoader(dataset, **{"batch_size": 4, **options, **count})

    with make(0) as loader:
        list(itertools.islice(loader, 2 if case in ("shuffled", "bad samples") else None))
        if case == "distributed":
            loader.sampler.set_epoch(5)
        states = []
        expected = train(loader, states)
        quarantine = reasons(loader)
    for step, state in enumerate(states, 1):
        with make(step) as resumed:
            resumed.load_state_dict(state)
            later = []
            assert_same(train(resumed, later), expected[step:], f"after step {step}")
            assert reasons(resumed) == quarantine
            assert len(list(resumed)) == len(expected)
        if step == 2:  # a state saved by a resumed loader
            with make(99) as again:
                again.load_state_dict(later[0])
                assert_same(train(again), expected[3:])


def test_it_gives_torchs_batches_and_only_it_has_a_state(workers):
    seed_all()
    loader = StatefulDataLoader(Samples(), 4, True, num_workers=workers)
    batches = [(batch, loader.state_dict())[0] for _ in range(2) for batch in loader]
    assert_same(batches, clean_run(Samples(), 2, batch_size=4, shuffle=True, num_workers=workers))
    assert not hasattr(DataLoader(Samples()), "state_dict") and not hasattr(DataLoader, "load_state_dict")


def test_skipped_samples_are_not_loaded_and_deadly_ones_wait_for_the_next_epoch(counter):
    loads = counter()

    def make():
        dataset = Samples(40, {2: segfault}, always=lambda: loads.bump() and None)
        return StatefulDataLoader(dataset, batch_size=4, num_workers=2)

    loader = make()
    list(itertools.islice(loader, 7))
    before, resumed = loads.value, make()
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 3 and loads.value - before == 12
    assert resumed.health.restarts == 0 and reasons(resumed) == {2: "crash"}
    assert len(list(resumed)) == 10 and resumed.health.restarts > 0 and reasons(resumed) == {2: "crash"}


def test_workers_may_die_on_either_side_of_the_save():
    def make():
        seed_all()
        return StatefulDataLoader(Ordered(Samples(120)), batch_size=4, num_workers=2)

    expected, loader, resumed = list(make()), make(), make()
    with_kills(type("Cut", (), {"health": loader.health, "__iter__": lambda _: itertools.islice(loader, 11)})(), [4])
    resumed.load_state_dict(loader.state_dict())
    assert_same(with_kills(resumed, [0, 5]), expected[11:])


def test_the_budget_goes_on_from_where_it_was():
    def make():
        return StatefulDataLoader(Samples(12, {1: fail, 9: fail}), batch_size=4, max_bad=1, retries=0)

    loader, resumed = make(), make()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(TooManyBadSamples):
        list(resumed)


@pytest.mark.skipif(not HAS_IN_ORDER, reason="this torch has no in_order")
def test_out_of_order_loses_and_repeats_nothing():
    def make():
        return StatefulDataLoader(Samples(60), batch_size=2, shuffle=True, num_workers=3, in_order=False)

    loader, resumed = make(), make()
    first = list(itertools.islice(loader, 11))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(itertools.chain(*keys_of([*first, *resumed]))) == list(range(60))


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_state_from_between_epochs_gives_the_next_whole(epochs_before):
    def make(seed):
        return StatefulDataLoader(range(12), 4, True, generator=torch.Generator().manual_seed(seed))

    loader, resumed = make(1), make(2)
    for _ in range(epochs_before):
        list(loader)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert_same(list(resumed), list(loader))


def test_a_state_that_does_not_fit_is_refused():
    loader = StatefulDataLoader(Samples(40), batch_size=4)
    next(iter(loader))
    state = loader.state_dict()
    for other, changed, difference in [
        (StatefulDataLoader(Samples(39), batch_size=4), {}, "dataset length was 40 and is 39"),
        (StatefulDataLoader(Samples(40), batch_size=5), {}, "batch_size was 4 and is 5"),
        (StatefulDataLoader(Samples(40), batch_size=4, drop_last=True), {}, "drop_last was False and is True"),
        (StatefulDataLoader(Generated(list), batch_size=4), {}, "was map-style and is stream"),
        (loader, {"version": 5}, "format version 5.*up to 4"),
        (loader, {"format": None}, "not the state of"),
    ]:
        with pytest.raises(ValueError, match=difference):
            other.load_state_dict({**state, **changed})
    shuffled = StatefulDataLoader(Samples(40), batch_size=4, shuffle=True)
    shuffled.load_state_dict(state)
    with pytest.raises(ValueError, match="other keys for batch 0"):
        iter(shuffled)


def kept_loaders(samples=Samples):
    """The loaders whose states, after five batches, are in data/state-1.pt. They must not change."""
    seed_all()
    yield StatefulDataLoader(samples(40, {1: fail, 30: fail}), batch_size=4, num_workers=2)
    seed_all()
    yield StatefulDataLoader(Stateful(Samples(80)), batch_size=4, num_workers=2)


@pytest.mark.skipif(not SAFELY, reason="torch's generator has another state before 2")
def test_a_version_1_state():
    states = torch.load(STATE_1, **SAFELY)

    class AsSaved(Samples):
        def __getitem__(self, key):
            return fail() if key == 1 else super().__getitem__(key)  # it had left the saved generators unmoved

    expected = [list(loader)[5:] for loader in kept_loaders(AsSaved)]
    for loader, state, rest in zip(kept_loaders(), states, expected):
        seed_all(99)
        loader.load_state_dict(state)
        assert_same(list(loader), rest)


def test_in_a_new_process(program, tmp_path):
    expected, states = [], []
    for case, workers in itertools.product(["shuffled", "a shuffled stream"], [0, 2]):
        dataset, options = CASES[case]()
        loader, saved = StatefulDataLoader(dataset, batch_size=4, num_workers=workers, **options), []
        expected.append(train(loader, saved)[3:])
        states.append((case, workers, saved[2]))
    torch.save([states, expected], tmp_path / "saved.pt")
    source = """
        states, expected = torch.load("../saved.pt", **SAFELY)
        for (case, workers, state), rest in zip(states, expected):
            dataset, options = CASES[case]()
            loader = StatefulDataLoader(dataset, batch_size=4, num_workers=workers, **options)
            loader.load_state_dict(state)
            assert_same(train(loader), rest)
    """
    program("from test_resume import *\n" + as_main(source)).succeed()


def test_a_state_from_just_after_iter(workers):
    def make(seed):
        return StatefulDataLoader(
            range(12), 4, True, num_workers=workers, generator=torch.Generator().manual_seed(seed)
        )

    loader, resumed = make(1), make(2)
    batches = iter(loader)
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert_same(list(resumed), list(batches))


def test_a_peek_does_not_take_over_the_state():
    loader, resumed = StatefulDataLoader(range(6)), StatefulDataLoader(range(6))
    batches = iter(loader)
    next(batches), next(iter(loader)), next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == [3, 4, 5]
