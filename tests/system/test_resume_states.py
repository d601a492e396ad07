"""Resuming: the states of samplers and datasets, the global generators, and sharing an epoch out anew."""

import functools
import itertools
import os
import random
import sys

import numpy as np
import pytest
import torch
from old_files import STATE_2, STATE_3
from support import (
    HAS_IN_ORDER,
    Generated,
    Samples,
    as_main,
    assert_same,
    clean_run,
    fail,
    flat,
    kill_self,
    rng_states,
    seed_all,
    warnings_in,
)
from test_resume import SAFELY, through_a_file
from test_resume_anywhere import Passes, Reshuffling, Tallying
from test_seeding import by_key
from torch.utils import data

from robustloader import StatefulDataLoader, guarded


def resumed(make, loader):
    other = make()
    other.load_state_dict(through_a_file(loader.state_dict()))
    return other


# Samplers


class Unrepeatable:
    """Its order comes from the system's entropy, so only its state in mid-epoch has it."""

    order, at, pending = (), 0, None

    def __init__(self, keeps_position):
        self.keeps_position = keeps_position

    def __len__(self):
        return 40

    def __iter__(self):
        fresh = {"order": random.SystemRandom().sample(range(40), 40), "at": 0}
        vars(self).update(self.pending or fresh, pending=None)
        for key in self.order[self.at :]:
            self.at += 1
            yield key

    def state_dict(self):
        return {"order": self.order, "at": self.at if self.keeps_position else 0}

    def load_state_dict(self, state):
        self.pending = state


@pytest.mark.parametrize("keeps_position", [True, False])
@pytest.mark.parametrize("step", [2, 8])
@pytest.mark.slow_cases
def test_a_sampler_that_cannot_be_run_again_goes_on_from_its_state(workers, keeps_position, step):
    def make():
        sampler = Unrepeatable(keeps_position)
        return StatefulDataLoader(Samples(40), 4, sampler=sampler, num_workers=workers, seeding="sample")

    loader = make()
    batches = iter(loader)
    list(itertools.islice(batches, step))
    other = resumed(make, loader)
    rest = iter(other)
    first = next(rest)
    assert_same([first, *resumed(make, other)], list(batches))
    assert len(list(rest)) == 9 - step and sorted(by_key(other)) == list(range(40))


def test_a_sampler_whose_state_lacks_its_order_is_refused():
    class PositionOnly(Unrepeatable):
        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.pending = {**state, "order": random.SystemRandom().sample(range(40), 40)}

    def make():
        return StatefulDataLoader(range(40), 4, sampler=PositionOnly(True))

    loader = make()
    next(iter(loader))
    with pytest.raises(ValueError, match="other keys"):
        iter(resumed(make, loader))


def test_what_the_trainer_tells_a_sampler_in_mid_epoch_is_kept(workers):
    class Hardest:
        def __init__(self):
            self.losses = dict.fromkeys(range(12), 0.0)

        def __iter__(self):
            return iter(sorted(self.losses, key=self.losses.get))

        def state_dict(self):
            return self.losses

        def load_state_dict(self, losses):
            self.losses = losses

    def make():
        return StatefulDataLoader(range(12), 4, sampler=Hardest(), num_workers=workers)

    loader = make()
    batches = iter(loader)
    loader.sampler.losses.update(dict.fromkeys(next(batches).tolist(), 1.0))
    other = resumed(make, loader)
    assert [flat(other), flat(other)] == [flat(batches), flat(loader)] == [[*range(4, 12)], [*range(4, 12), 0, 1, 2, 3]]


@pytest.mark.extras
@pytest.mark.skipif(sys.version_info < (3, 9) or torch.__version__ < "2", reason="torchdata needs newer versions")
@pytest.mark.slow
def test_torchdatas_samplers_and_states(program):
    source = """
        from torchdata.stateful_dataloader import StatefulDataLoader as Theirs, sampler as theirs

        def distributed(ranks=2, rank=1):
            return {"sampler": theirs.StatefulDistributedSampler(range(24), ranks, rank), "batch_size": 3}

        def shuffled():
            return {"batch_sampler": theirs.BatchSampler(theirs.RandomSampler(range(24)), 6, False)}

        def train(loader, first, states):
            seen = []
            for epoch in range(first, 3):
                getattr(loader.sampler, "set_epoch", int)(epoch)
                for batch in loader:
                    seen.append(batch.tolist())
                    states.append((epoch, len(seen), loader.state_dict()))
                states.append((epoch + 1, len(seen), loader.state_dict()))
            return seen

        for options, workers in itertools.product([distributed, shuffled], [0, 2]):
            def make():
                return StatefulDataLoader(range(24), num_workers=workers, snapshot_every_n_steps=2, **options())

            expected = train(make(), 0, states := [])
            for epoch, step, state in states[3:11]:
                loader = make()
                loader.load_state_dict(state)
                assert train(loader, epoch, []) == expected[step:], (options, workers, epoch, step)

        pair = [StatefulDataLoader(range(24), **distributed(2, rank)) for rank in (0, 1)]
        seen = [key for loader in pair for key in flat([*loader, next(iter(loader))])[-3:]]
        alone = StatefulDataLoader(range(24), **distributed(1, 0))
        alone.load_state_dict(pair[1].state_dict())
        assert sorted(seen + flat(alone)) == sorted(flat(alone)) == list(range(24))

        for workers in (0, 1):
            with pytest.raises(ValueError, match="saved by torchdata"):
                StatefulDataLoader(range(4)).load_state_dict(Theirs(range(4), num_workers=workers).state_dict())
    """
    path = os.path.join(sys.prefix, "torchdata")
    imports = "from test_resume_states import *\nimport warnings\nwarnings.simplefilter('ignore')\n"
    imports += f"sys.path.append({path!r})\n"
    program(imports + as_main(source)).succeed()


@pytest.mark.parametrize("holder", ["an attribute", "a list", "first use"])
def test_a_samplers_generator_is_found(holder):
    class Own:
        rng = None

        def __init__(self):
            inner = data.RandomSampler(range(12), generator=torch.Generator().manual_seed(1))
            self.base = {"an attribute": inner, "a list": [inner]}.get(holder)

        def __iter__(self):
            if self.base is not None:
                return iter(self.base[0] if holder == "a list" else self.base)
            self.rng = self.rng or np.random.default_rng(0)
            return iter(self.rng.permutation(12).tolist())

    def make():
        return StatefulDataLoader(range(12), 4, sampler=Own())

    loader = make()
    list(loader)
    between = resumed(make, loader)
    batches = iter(loader)
    first, within = next(batches), resumed(make, loader)
    assert flat(between) == flat([first, *within]) == flat([first, *batches])


def test_snapshot_every_n_steps_is_checked():
    with pytest.raises(ValueError, match="snapshot_every_n_steps must be an int"):
        StatefulDataLoader(range(4), snapshot_every_n_steps="often")


# Datasets


def test_a_datasets_state_outlives_its_worker(counter):
    class Dying(Tallying):
        once = staticmethod(counter().first(1, kill_self))

        def __getitem__(self, key):
            return (key == 21 and self.once()) or super().__getitem__(key)

    seed_all()
    loader = StatefulDataLoader(Dying(40), 4, num_workers=2)
    ours = list(loader)
    assert loader.health.restarts == 1
    assert_same(ours, clean_run(Tallying(40), batch_size=4, num_workers=2))


def test_workers_whose_datasets_have_changed_cannot_be_regrouped():
    class Phased(Tallying):
        __getitem__ = Samples.__getitem__

    for kind in (Phased, Tallying):
        loader, other = (StatefulDataLoader(kind(40), 4, num_workers=workers) for workers in (2, 1))
        loader.dataset.phase = 3
        next(iter(loader))
        if kind is Phased:
            other.load_state_dict(loader.state_dict())
            assert len(list(other)) == 9 and other.dataset.phase == 3
    with pytest.raises(ValueError, match=r"num_workers was 2 and is 1\. Each worker's dataset has a state of its own"):
        other.load_state_dict(loader.state_dict())


def test_a_state_that_includes_the_global_generators(workers):
    class WithRng(Samples):
        def state_dict(self):
            return {"rng": torch.get_rng_state()}

        def load_state_dict(self, state):
            torch.set_rng_state(state["rng"])

    for seeding, later_workers in (("worker", workers), ("sample", 1)):
        loader, other = (
            StatefulDataLoader(WithRng(24), 4, num_workers=each, seeding=seeding) for each in (workers, later_workers)
        )
        batches = iter(loader)
        next(batches), next(batches), next(batches)
        state, expected = loader.state_dict(), list(batches)
        other.load_state_dict(state)
        assert_same(list(other), expected)


def test_numpy_values_in_a_state_load_safely(workers):
    class WithArrays(Samples):
        def __init__(self):
            super().__init__(24)
            self.state = {"seen": np.zeros((2, 12), np.uint16), "mean": (np.float32(0),)}

        def __getitem__(self, key):
            self.state["seen"].flat[key], self.state["mean"] = 1, (self.state["mean"][0] + np.float32(0.5),)
            return self.state["seen"].astype(np.int32), self.state["mean"][0]

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def make():
        return StatefulDataLoader(WithArrays(), 4, num_workers=workers)

    loader = make()
    batches = iter(loader)
    next(batches)
    assert_same(list(resumed(make, loader)), list(batches))


def test_a_value_that_persistent_workers_share_follows_the_script():
    class Shared(Tallying):
        def __init__(self):
            super().__init__(8)
            self.epoch = torch.zeros(()).share_memory_()

        def __getitem__(self, key):
            self.loads += 1
            return float(self.epoch) + self.loads / 100

        def state_dict(self):
            return {"epoch": float(self.epoch), "loads": self.loads}

        def load_state_dict(self, state):
            self.epoch.fill_(state["epoch"])
            self.loads = state["loads"]

    def make():
        return StatefulDataLoader(Shared(), 4, num_workers=2, persistent_workers=True)

    def epoch(loader, number):
        loader.dataset.epoch.fill_(number)
        return flat(loader)

    with make() as loader:
        epoch(loader, 0), epoch(loader, 1)
        with resumed(make, loader) as other:
            assert epoch(other, 2) == epoch(loader, 2)


@pytest.mark.parametrize("closes", ["before the save", "after the load"])
def test_persistent_workers_that_are_closed_between_epochs(closes):
    def make():
        return StatefulDataLoader(Samples(16), 4, True, num_workers=2, persistent_workers=True)

    with make() as loader, make() as other:
        list(loader)
        closes == "before the save" and loader.close()
        state = loader.state_dict()
        loader.close()
        expected = list(loader)
        other.load_state_dict(state)
        closes == "after the load" and other.close()
        assert_same(list(other), expected)


def test_a_state_dict_that_raises_is_named_once(workers, caplog):
    class Other(Samples):
        load_state_dict = state_dict = lambda self, samples_seen: None

    loader = StatefulDataLoader(Other(8), 4, num_workers=workers)
    assert len([loader.state_dict() for _ in loader]) == 2
    (warning,) = warnings_in(caplog)
    assert "state_dict raised TypeError" in warning


def test_a_generator_that_is_made_on_first_use_goes_on():
    class Lazy(Samples):
        rng = None

        def __getitem__(self, key):
            self.rng = self.rng or np.random.default_rng((data.get_worker_info() and data.get_worker_info().id) or 0)
            return self.rng.random()

    for options in ({}, {"num_workers": 2, "persistent_workers": True}):
        with StatefulDataLoader(Lazy(16), 4, **options) as loader:
            list(loader)
            with resumed(lambda: StatefulDataLoader(Lazy(16), 4, **options), loader) as other:  # noqa: B023
                assert flat(other) == flat(loader)


@pytest.mark.extras
@pytest.mark.slow
def test_hugging_face_streams_between_epochs(program):
    source = """
        import datasets, multiprocessing

        multiprocessing.set_start_method("fork")  # or each of 100 workers would import datasets
        datasets.logging.set_verbosity_error()  # it warns whenever a shuffled stream's state is loaded
        for options, sets_epoch in itertools.product(
            [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], [True, False]
        ):
            def make():
                rows = datasets.Dataset.from_dict({"key": range(24)}).to_iterable_dataset(4).shuffle(1, buffer_size=3)
                return StatefulDataLoader(rows, 4, **options)

            def train(loader, first, states):
                seen = []
                for epoch in range(first, 3):
                    loader.dataset.set_epoch(epoch * sets_epoch)
                    for batch in loader:
                        seen.append(batch["key"].tolist())
                        states.append((epoch, len(seen), loader.state_dict()))
                    states.append((epoch + 1, len(seen), loader.state_dict()))
                loader.close()
                return seen

            expected = train(make(), 0, states := [])
            for epoch, step, state in states[5:8]:
                loader = make()
                loader.load_state_dict(state)
                assert train(loader, epoch, []) == expected[step:], (options, sets_epoch, epoch, step)
    """
    program("from test_resume_states import *\n" + as_main(source)).succeed()


# The global generators


def test_only_the_generators_that_the_loader_draws_from_are_put_back():
    for options, used in (({}, [2]), ({"generator": torch.Generator()}, [])):
        seed_all()
        loader = StatefulDataLoader(Samples(8), 4, True, num_workers=1, **options)
        list(loader)
        state, saved = loader.state_dict(), rng_states()
        seed_all(99)
        expected = tuple(saved[at] if at in used else own for at, own in enumerate(rng_states()))
        StatefulDataLoader(Samples(8), 4, True, num_workers=1, **options).load_state_dict(state)
        assert_same(rng_states(), expected)


def test_with_a_validation_loader_and_a_seed_for_each_epoch():
    def run(reseeds, state=None):
        seed_all()
        train, validation = StatefulDataLoader(range(12), 4, True), data.DataLoader(range(4))
        train.load_state_dict(state)
        orders, states = [], []
        for epoch in range(state["epochs"] if state else 0, 3):
            reseeds and torch.manual_seed(epoch)
            orders.append(flat(train))
            list(validation)
            states.append(train.state_dict())
        return orders, states

    for reseeds in (True, False):
        orders, states = run(reseeds)
        assert run(reseeds, states[0])[0] == orders[1:]


def test_another_ranks_state_does_not_give_this_rank_its_samples(monkeypatch, caplog):
    """Each rank samples on its own, from a seed of its own."""

    def launch(rank):
        monkeypatch.setenv("RANK", str(rank))
        seed_all(rank)
        return StatefulDataLoader(Samples(400), 4, sampler=data.RandomSampler(range(400), True, 16), num_workers=1)

    first_epoch, loader = list(launch(1)), launch(0)
    batches = iter(loader)
    next(batches)
    state, theirs = loader.state_dict(), [*batches, *loader]
    other = launch(1)
    other.load_state_dict(state)
    ours = [*other, *other]
    assert len(ours) == 7 and "its own random state and quarantine are not restored" in warnings_in(caplog)[0]
    assert len({tuple(keys.tolist()) for keys, _ in [*first_epoch, *theirs, *ours]}) == 18
    assert not torch.isin(torch.cat([rows for _, rows in ours]), torch.cat([rows for _, rows in theirs])).any()


# Other ranks and batch sizes


def job(ranks, batch_size, length=50, state=None, sampler=None, **options):
    loaders = []
    for rank in range(ranks):
        own = data.DistributedSampler(range(length), ranks, rank, **sampler or {})
        own.set_epoch(0 if state else 4)
        generator = torch.Generator().manual_seed(1 if state else 2)
        loader = StatefulDataLoader(
            Samples(length), batch_size, sampler=own, generator=generator, seeding="sample", **options
        )
        loader.load_state_dict(state)
        loaders.append(loader)
    return loaders


def steps(loaders, number=None):
    """Each rank's keys and samples."""
    batches = [list(itertools.islice(loader, number)) for loader in loaders]
    assert len(set(map(len, batches))) == 1
    pairs = [(torch.as_tensor(keys).reshape(-1), rows.reshape(-1, 3)) for rank in batches for keys, rows in rank]
    return [(int(key), row.tolist()) for keys, rows in pairs for key, row in zip(keys, rows)]


@pytest.mark.parametrize(
    "shapes", [[(3, 2), (2, 5), (4, 1)], [(2, 4), (2, 3), (2, 3)], [(1, None), (5, None), (1, None)]]
)
@pytest.mark.parametrize("length", [48, 53])
def test_an_epoch_is_shared_out_again_and_again(shapes, length, caplog):
    whole = dict(steps(job(1, 4, length)))
    seen, state = [], None
    for number, (ranks, batch_size) in zip((2, 1, None), shapes):
        loaders = job(ranks, batch_size, length, state)
        seen += steps(loaders, number)
        state = through_a_file(loaders[-1].state_dict())
    assert all(pair in seen for pair in whole.items()) and len(seen) < length + ranks
    for loader in loaders:
        loader.sampler.set_epoch(5)
    assert len(dict(steps(loaders))) == length and not warnings_in(caplog)


def test_sharing_out_with_drop_last_and_at_the_end():
    loaders = job(3, 4, sampler={"drop_last": True}, drop_last=True)
    seen = steps(loaders, 1)
    seen += steps(job(4, 2, state=loaders[0].state_dict(), sampler={"drop_last": True}, drop_last=True))
    assert len(seen) == len(dict(seen)) == 12 + 32
    loaders = job(3, 4)
    steps(loaders, 5)
    assert steps(job(2, 4, state=loaders[0].state_dict())) == []


def test_what_cannot_be_shared_out_is_refused():
    loaders = job(2, 4)
    steps(loaders, 1)
    state = loaders[0].state_dict()
    with pytest.raises(ValueError, match="seed has changed"):
        iter(job(3, 4, state=state, sampler={"seed": 1})[0])
    with pytest.raises(ValueError, match=r"number of ranks was 2 and is None\. Only under torch's DistributedSampler"):
        StatefulDataLoader(Samples(50), 4).load_state_dict(state)
    if HAS_IN_ORDER:
        loaders = job(2, 4, num_workers=1, in_order=False)
        steps(loaders, 1)
        with pytest.raises(ValueError, match="in_order=False"):
            job(3, 4, state=loaders[0].state_dict())
    stream = StatefulDataLoader(Passes(), 4, num_workers=1)
    next(iter(stream))
    with pytest.raises(ValueError, match=r"num_workers was 1 and is 2\. A stream's position"):
        StatefulDataLoader(Passes(), 4, num_workers=2).load_state_dict(stream.state_dict())


# The format


def kept_loaders():
    """The loaders whose states, after these numbers of batches, are in data/state-2.pt. They must not change."""
    persistent = {"num_workers": 2, "persistent_workers": True}
    sampler = Reshuffling()
    sampler.rng.seed(1)
    for batches, dataset, options in [
        (6, Tallying(14, {1: fail}), {"sampler": sampler, "num_workers": 2}),
        (4, Samples(28, {1: fail}), {"sampler": data.DistributedSampler(range(28), 2, 1, False), "seeding": "sample"}),
        (6, Passes(), persistent),
        (8, Passes(), persistent),
    ]:
        seed_all()
        with StatefulDataLoader(dataset, 4, retries=0, **options) as loader:
            yield batches, loader


def saved_after(batches, loader):
    """The state after so many batches, and the batches of three epochs that follow."""
    state, rest = None, []
    for _ in range(3):
        for batch in loader:
            rest += [batch] * (batches <= 0)
            batches -= 1
            state = loader.state_dict() if batches == 0 else state
        state = loader.state_dict() if batches == 0 else state
    return state, rest


@pytest.mark.skipif(not SAFELY, reason="torch's generator has another state before 2")
def test_a_version_2_state():
    expected = [saved_after(*each)[1] for each in kept_loaders()]
    for (_, loader), state, rest in zip(kept_loaders(), torch.load(STATE_2, **SAFELY), expected):
        seed_all(99)
        loader.load_state_dict(state)
        assert_same([batch for _ in range(3) for batch in loader][: len(rest)], rest)


def shards_shuffled_by_the_clock():
    items = guarded(lambda first: range(first, first + 6), range(0, 48, 6), flatten=True)
    for four in zip(*[items] * 4):
        yield from random.SystemRandom().sample(four, 4)


def draws_for_ever():
    while True:
        yield random.random()


def kept_streams():
    """The loaders whose states, after five batches, are in data/state-3.pt and state-4.pt. They must not change."""
    for dataset in (
        Generated(functools.partial(range, 48)),
        Generated(shards_shuffled_by_the_clock),
        Generated(draws_for_ever),
    ):
        seed_all()
        with StatefulDataLoader(dataset, 4, num_workers=1) as loader:
            yield loader


@pytest.mark.skipif(not SAFELY, reason="torch's generator has another state before 2")
@pytest.mark.parametrize("version", [3, 4])
def test_a_state_of_a_later_version(version):
    def sets_in(batches):
        return [set(batch.tolist()) for batch in batches]

    expected = [sets_in(itertools.islice(loader, 5, 12)) for loader in kept_streams()]
    for loader, state, rest in zip(
        kept_streams(), torch.load(STATE_3.with_name(f"state-{version}.pt"), **SAFELY), expected
    ):
        loader.load_state_dict(state)
        assert state["version"] == version and rest and sets_in(itertools.islice(loader, 7)) == rest
