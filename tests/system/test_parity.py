"""With no fault, everything is as with torch's loader."""

import collections
import copy
import dataclasses
import itertools
import linecache
import pickle
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    HAS_GETITEMS,
    HAS_IN_ORDER,
    Samples,
    TorchLoader,
    assert_same,
    clean_run,
    draws,
    fail,
    keys_of,
    reasons,
    rng_states,
    robust,
    seed_all,
    torch_loader,
    wait_until,
)
from torch.utils import data

from robustloader import DataLoader

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    content: object


class Stream(data.IterableDataset):
    """Its workers get uneven shares."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = data.get_worker_info()
        offset = draws()
        share = range(self.length // (1 + info.id) if info else self.length)
        return ((key, offset + draws()) for key in share)


class Together(Samples):
    def __getitems__(self, keys):
        shared = draws()
        return [(key, shared + draws()) for key in keys]


def subset(length):
    return data.Subset(Samples(2 * length), list(range(0, 2 * length, 2)))


class LazySampler:
    """Draws from the trainer's generator as it goes, so the moment of each draw shows."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        torch.rand(1)
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


def noisy_collate(samples):
    return data.default_collate(samples), draws()


def reseed(worker):
    np.random.seed(np.random.randint(1000) + worker)


@st.composite
def arguments(draw):
    kind = draw(st.sampled_from([Samples, Samples, Together, subset, Stream]))
    length = draw(st.integers(1, 23))
    options = {"num_workers": draw(st.integers(0, 3)), "batch_size": draw(st.sampled_from([None, 1, 2, 5]))}
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
        options["collate_fn"] = draw(st.sampled_from([None, noisy_collate]))
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.integers(1, 3))
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
        options["timeout"] = draw(st.sampled_from([0, 60]))
    order = "plain" if kind is Stream else draw(st.sampled_from(["plain", "shuffle", "lazy", "weighted", "batches"]))
    if order == "shuffle":
        options["shuffle"] = True
    elif order == "lazy":
        options["sampler"] = LazySampler(length)
    elif order == "weighted":
        options["sampler"] = data.WeightedRandomSampler(range(1, length + 1), length)
    elif order == "batches":
        batches = st.lists(st.lists(st.integers(0, length - 1), min_size=1, max_size=4), max_size=9)
        options.update(batch_size=1, drop_last=False, batch_sampler=draw(batches))
    return kind(length), options


def history(kind, dataset, options, own_generator=False, first_epoch_ends_at=None):
    """Two epochs, with a trainer that draws random numbers too."""
    seed_all()
    generator = torch.Generator().manual_seed(3) if own_generator else None
    loader = kind(dataset, generator=generator, **options)
    seen = []
    for limit in (first_epoch_ends_at, None):
        seen += [(batch, draws()) for batch in itertools.islice(loader, limit)]
        seen.append(rng_states())
    return seen, generator and generator.get_state()


@settings(max_examples=120)
@given(arguments(), st.booleans(), st.sampled_from([None, None, 0, 2]))
@pytest.mark.slow
def test_arguments(case, own_generator, first_epoch_ends_at):
    dataset, options = case
    if isinstance(dataset, Stream) and options.get("persistent_workers"):
        first_epoch_ends_at = None  # how far torch has got by then depends on timing
    runs = [history(kind, dataset, options, own_generator, first_epoch_ends_at) for kind in (DataLoader, torch_loader)]
    assert_same(*runs)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")

    def _works(dtype):
        try:
            torch.stack([torch.ones(2).to(dtype)] * 2).t().contiguous()
        except Exception:
            return False
        return "qu" not in str(dtype) and "qi" not in str(dtype)

    DTYPES = sorted(filter(_works, {each for each in vars(torch).values() if isinstance(each, torch.dtype)}), key=str)

SHAPES = st.sampled_from([(), (0,), (3, 0), (1,), (5,), (2, 1, 3), (4, 6), (70, 130)])
NUMPY_DTYPES = st.sampled_from(["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex64"])
LAYOUTS = st.sampled_from(["as is", "transposed", "stepped", "expanded"])


def arranged(values, layout):
    if layout == "transposed":
        return values.T if values.ndim == 2 else values
    if layout == "stepped":
        return values[..., ::2] if values.ndim else values
    if layout == "expanded":
        return values.expand(2, *values.shape) if torch.is_tensor(values) else values[None]
    return values


def tensors(dtype, shape, layout):
    return lambda: arranged((torch.rand(shape) * 9).to(dtype), layout)


def arrays(dtype, shape, layout):
    return lambda: arranged(np.asarray(np.random.rand(*shape) * 9).astype(dtype), layout)


COLLATABLE = st.one_of(
    st.builds(tensors, st.sampled_from(DTYPES), SHAPES, LAYOUTS),
    st.builds(arrays, NUMPY_DTYPES, SHAPES, LAYOUTS),
    st.sampled_from(
        [
            lambda: np.random.randint(99),
            lambda: np.random.rand(),
            lambda: np.random.rand() < 0.5,
            lambda: np.float32(np.random.rand()),
            lambda: f"naïve {np.random.rand()}",
            lambda: np.random.bytes(3),
        ]
    ),
)
SPARSE = [lambda: torch.rand(3, 4).round().to_sparse()] if torch.__version__ >= "2.1" else []
UNCOLLATABLE = st.sampled_from(
    [
        *SPARSE,
        lambda: Box(torch.rand(20000)),
        lambda: Box(None),
        lambda: {np.random.randint(9)},
        lambda: np.array(["a", "bc"]),
        lambda: np.array([None, 1.5], object),
        lambda: np.random.bytes(200_000),
        lambda: torch.rand(3, requires_grad=True),
        lambda: torch.nn.Parameter(torch.rand(9000)),
    ]
)


def nests(leaves):
    def containers(parts):
        several = st.lists(parts, min_size=1, max_size=3)
        return st.one_of(
            several.map(lambda makers: lambda: [make() for make in makers]),
            several.map(lambda makers: lambda: tuple(make() for make in makers)),
            several.map(lambda makers: lambda: {f"k{-at}": make() for at, make in enumerate(makers)}),
            parts.map(lambda make: lambda: collections.OrderedDict(only=make())),
            st.tuples(parts, parts).map(lambda pair: lambda: Point(pair[0](), pair[1]())),
        )

    return st.recursive(leaves, containers, max_leaves=6)


class Made(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 5

    def __getitem__(self, key):
        return self.make()


def assert_as_torch(dataset, **options):
    assert_same(history(DataLoader, dataset, options), history(torch_loader, dataset, options))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@settings(max_examples=60)
@given(nests(COLLATABLE), st.sampled_from([0, 1, 1, 2]))
@pytest.mark.slow
def test_collated_contents(make, workers):
    assert_as_torch(Made(make), batch_size=3, num_workers=workers)


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Sparse invariant")
@settings(max_examples=60)
@given(nests(COLLATABLE | UNCOLLATABLE), st.sampled_from([{"batch_size": None}, {"batch_size": 2, "collate_fn": list}]))
@pytest.mark.slow
def test_uncollated_contents(make, options):
    assert_as_torch(Made(make), num_workers=1, **options)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_small_and_large():
    makers = [tensors(dtype, shape, "as is") for dtype in DTYPES for shape in ((3,), (40000,))]
    assert len(DTYPES) >= 12
    assert_as_torch(Made(lambda: [make() for make in makers]), batch_size=2, num_workers=1)


@pytest.mark.parametrize("kinds", [(np.float32, np.float64), (np.float64, np.int32), (np.int64, np.uint8)])
def test_mixed_dtypes_are_cast_as_in_torch(kinds, workers):
    assert_as_torch([np.ones(9000, kinds[key % 2]) for key in range(8)], batch_size=2, num_workers=workers)


def test_worker_info():
    class Informed(Samples):
        def __getitem__(self, key):
            info = data.get_worker_info()
            return info.id, info.num_workers, str(info.seed), info.dataset is self, torch.get_num_threads()

    assert_as_torch(Informed(9), batch_size=None, num_workers=3)


@pytest.mark.parametrize("persistent", [False, True])
def test_datapipes(workers, persistent):
    stream = data.datapipes.iter.IterableWrapper(range(30)).shuffle().sharding_filter()
    table = data.datapipes.map.SequenceWrapper(range(30))
    for pipe in (stream, table):
        options = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
        assert_as_torch(pipe, batch_size=4, shuffle=True, **options)


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b", ("c", 1), 2.5, None],
        list(torch.arange(5)),
        [[0, 1], [2], np.arange(3), slice(1, 2), {"at": 3}],
    ],
    ids=["hashable", "tensors", "unhashable"],
)
@pytest.mark.slow_cases
def test_any_object_is_a_key(keys, workers):
    class Echo(data.Dataset):
        broken = None

        def __getitem__(self, key):
            return fail() if repr(key) == self.broken else repr(key)

    dataset, keys = Echo(), copy.deepcopy(keys)  # torch moves tensor keys into shared memory
    assert_as_torch(dataset, sampler=keys, batch_size=None, num_workers=workers)
    dataset.broken = repr(keys[2])
    loader = robust(dataset, sampler=keys * 2, batch_size=None, num_workers=workers, max_bad=1)
    assert len(list(loader)) == 10
    assert [repr(record.key) for record in loader.health.quarantine] == [dataset.broken]
    assert loader.health.quarantine.release(copy.deepcopy(keys[2]))


def test_a_batch_sampler_that_fills_one_list_again(workers):
    def batches():
        keys = []
        for first in range(0, 12, 2):
            keys[:] = first, first + 1
            yield keys

    loader = robust(Samples(12), batch_sampler=batches(), num_workers=workers)
    assert keys_of(loader) == [[first, first + 1] for first in range(0, 12, 2)]


def test_a_samplers_error_comes_in_its_turn(workers):
    def keys():
        yield from range(3)
        raise KeyError("no more")

    batches = iter(robust(Samples(), sampler=keys(), num_workers=workers))
    assert keys_of(itertools.islice(batches, 3)) == [[0], [1], [2]]
    with pytest.raises(KeyError, match="no more"):
        next(batches)


@pytest.mark.skipif(not HAS_IN_ORDER, reason="this torch has no in_order")
def test_out_of_order_overtakes_a_slow_batch(counter):
    gate = counter()
    dataset = Samples(20, {0: lambda: wait_until(lambda: gate.value) and None})
    seen = []
    for keys, _ in robust(dataset, num_workers=2, in_order=False):
        seen += keys.tolist()
        if len(seen) == 10:
            gate.bump()
    assert seen.index(0) >= 10
    assert sorted(seen) == list(range(20))


@pytest.mark.skipif(not HAS_GETITEMS, reason="this torch doesn't call __getitems__")
def test_getitems_that_makes_the_batch_itself(workers):
    class Columns(Samples):
        def __getitems__(self, keys):
            return {"keys": torch.tensor([self[key][0] for key in keys])}

    options = {"batch_size": 4, "collate_fn": dict, "num_workers": workers}
    assert_as_torch(Columns(12), **options)
    loader = robust(Columns(8, {5: fail}), **options)
    assert [batch["keys"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 4, 6, 7]]
    assert reasons(loader) == {5: "error"}


def test_attributes_are_read_at_iter():
    loader = robust(Samples(), batch_size=2, num_workers=2)
    object.__setattr__(loader, "batch_sampler", ([key % 40] for key in itertools.count()))  # as timm does
    assert keys_of(itertools.islice(loader, 45))[-1] == [4]


def test_the_iterator_has_a_length_and_can_be_reset(workers):
    loader = robust(Samples(6), batch_size=2, num_workers=workers)
    batches = iter(loader)
    assert len(batches) == 3
    for _ in range(2):
        assert keys_of(batches) == [[0, 1], [2, 3], [4, 5]]
        batches._reset(loader)  # as PyTorch Geometric does


@pytest.mark.parametrize("ours_first", [False, True])
def test_it_mixes_with_another_subclass(ours_first):
    class Theirs(TorchLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, batch_size=4, **options)

    both = type("Both", (DataLoader, Theirs) if ours_first else (Theirs, DataLoader), {})
    loader = both(Samples(8, {1: fail}), on_error="skip", num_workers=1)
    assert keys_of(loader) == [[0, 2, 3], [4, 5, 6, 7]]


def test_it_can_be_pickled_and_rebuilt_from_its_attributes():
    loader = robust(Samples(8, {1: fail}), batch_size=4, num_workers=1, persistent_workers=True, retries=0, max_bad=1)
    with loader:
        expected = keys_of(loader)
        twin = pickle.loads(pickle.dumps(loader))
    with twin:
        assert (reasons(twin), twin.health.worker_pids) == ({1: "error"}, [])
        assert keys_of(twin) == expected
    names = ["on_error", "max_bad", "retries", "validate", "sample_timeout", "recovery_timeout", "on_event"]
    names += ["memory_budget", "stream_recovery", "lockstep", "log_dir"]
    options = {name: vars(loader)[name] for name in names}
    assert options.items() <= vars(DataLoader(loader.dataset, **options)).items()


def test_a_clean_run_says_nothing(workers, caplog, capfd):
    caplog.set_level("DEBUG", "robustloader")
    events = []
    batches = list(robust(Samples(), batch_size=4, num_workers=workers, on_event=events.append))
    assert (events, caplog.text, *capfd.readouterr()) == ([], "", "", "")
    assert_same(batches, clean_run(Samples(), batch_size=4, num_workers=workers))


def test_the_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        list(robust(Samples(3)))
    assert sum("enumerate(DataLoader)" in event.name for event in profile.function_events) == 4


@pytest.mark.parametrize("limit", ["unset", None, 5])
def test_seeding_a_worker_reads_no_source_and_keeps_the_traceback_limit(limit, monkeypatch):
    def look(_):
        return getattr(sys, "tracebacklimit", "unset"), list(linecache.cache)

    if limit != "unset":
        monkeypatch.setattr(sys, "tracebacklimit", limit, raising=False)
    monkeypatch.setattr(linecache, "cache", {})
    assert list(DataLoader(range(1), collate_fn=look, num_workers=1, multiprocessing_context="fork")) == [(limit, [])]
