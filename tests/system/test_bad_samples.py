"""Samples that raise, are None, are invalid or don't collate."""

import itertools
import logging
import pickle
import sys
import threading
import traceback

import numpy as np
import pytest
import torch
from support import (
    HAS_GETITEMS,
    Rows,
    Samples,
    assert_same,
    clean_run,
    draws,
    fail,
    give_none,
    keys_of,
    notes_of,
    reasons,
    robust,
)
from torch.utils import data

import robustloader
from robustloader import TooManyBadSamples


class Pickles(data.Dataset):
    def __init__(self, folder, length=12):
        self.paths = [folder / f"{key}.pkl" for key in range(length)]
        for key in range(length):
            self.write(key)

    def write(self, key):
        self.paths[key].write_bytes(pickle.dumps((key, np.full(50, key))))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, key):
        with open(self.paths[key], "rb") as file:
            return pickle.load(file)


def test_zeroed_and_truncated_pickles(tmp_path, workers, caplog):
    dataset = Pickles(tmp_path)
    dataset.paths[2].write_bytes(bytes(100))
    dataset.paths[9].write_bytes(dataset.paths[9].read_bytes()[:200])
    loader = robust(dataset, batch_size=4, num_workers=workers)
    assert keys_of(loader) == [[0, 1, 0, 3], [4, 5, 6, 7], [8, 8, 10, 11]]
    assert [loader.health.substituted(index) for index in range(3)] == [[2], [], [1]]
    assert reasons(loader) == {2: "error", 9: "error"}
    for record in loader.health.quarantine:
        assert record.error.startswith("UnpicklingError") and "\n" not in record.error
        assert "pickle.load(file)" in record.traceback
        assert f"reading {dataset.paths[record.key]}" in caplog.text
    assert loader.health.restarts == 0
    assert str(loader.health) in caplog.text


def test_quarantine_heals(tmp_path, workers, caplog):
    dataset = Pickles(tmp_path)
    dataset.paths[2].write_bytes(b"")
    loader = robust(dataset, batch_size=4, num_workers=workers)
    list(loader)
    caplog.clear()
    assert keys_of(loader)[0] == [0, 1, 0, 3]
    assert "sample 2" not in caplog.text
    dataset.write(2)
    assert keys_of(loader)[0] == [0, 1, 2, 3]
    assert not loader.health.quarantine and loader.health.substituted(0) == []


@pytest.mark.parametrize("retries", [0, 1, 3])
@pytest.mark.slow_cases
def test_retries_and_then_one_try_in_each_epoch(retries, workers, counter):
    tries = counter()
    dataset = Rows(40, lambda key: tries.counting(fail)() if key == 21 else key)
    loader = robust(dataset, sampler=[*range(40), 21], batch_size=2, num_workers=workers, retries=retries)
    list(loader)
    assert tries.value == 1 + max(retries, 1)  # one failure convicts nobody
    list(loader)
    assert tries.value == 2 + max(retries, 1)


@pytest.mark.parametrize("key", [0, 6, 19])
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.slow_cases
def test_an_error_that_a_retry_cures_leaves_no_trace(key, batch_size, workers, counter):
    options = {"batch_size": batch_size, "num_workers": workers, "shuffle": True}
    events = []
    loader = robust(Samples(20, {key: counter().first(2, fail)}), on_event=events.append, max_bad=0, **options)
    assert_same(list(loader), clean_run(Samples(20), **options))
    assert [(event.kind, event.key) for event in events] == [("retry", key), ("summary", None)]
    assert not loader.health.quarantine


def test_a_collate_error_that_passes_leaves_no_trace(workers, counter):
    def collate(samples, fault=lambda: None):
        batch = data.default_collate(samples), draws()
        fault()
        return batch

    once = counter().first(1, fail)
    loader = robust(Samples(), batch_size=4, num_workers=workers, collate_fn=lambda samples: collate(samples, once))
    assert_same(list(loader), clean_run(Samples(), batch_size=4, num_workers=workers, collate_fn=collate))
    assert loader.health.as_dict()["retried"] == 1


def test_skip_gives_smaller_batches_and_drops_empty_ones(workers):
    loader = robust(Samples(8, dict.fromkeys([0, 1, 4], fail)), batch_size=2, num_workers=workers, on_error="skip")
    assert keys_of(loader) == [[2, 3], [5], [6, 7]]
    assert loader.health.as_dict()["skipped"] == 3


@pytest.mark.parametrize("batch_size", [1, 3])
def test_substitutes_come_from_the_sampler_and_repeat(batch_size, workers):
    mine = list(range(50, 68))
    faults = dict.fromkeys([50, 51, 52, 53, 59, 60, 61, 67], fail)
    runs = []
    for _ in range(2):
        loader = robust(Samples(100, faults), sampler=mine, batch_size=batch_size, num_workers=workers, retries=0)
        runs.append(list(loader))
    assert_same(*runs)
    delivered = list(itertools.chain(*keys_of(runs[0])))
    assert len(delivered) == len(mine) and set(delivered) == set(mine) - set(faults)
    marked = [index * batch_size + at for index in range(len(runs[0])) for at in loader.health.substituted(index)]
    assert [mine[at] for at in marked] == list(faults)


def test_the_first_substitution_in_an_evaluation_warns_once(caplog):
    for shuffle, warnings in ((True, 0), (False, 1)):
        loader = robust(Samples(12, {1: fail, 7: fail}), batch_size=4, shuffle=shuffle, retries=0)
        list(loader), list(loader)
        assert caplog.text.count("count duplicates") == warnings


@pytest.mark.parametrize("batch_size", [None, 4])
def test_none_and_stop_iteration_are_faults(batch_size, workers):
    dataset = Samples(12, {3: give_none, 6: lambda: next(iter(()))})
    loader = robust(dataset, batch_size=batch_size, num_workers=workers)
    assert len(list(loader)) == len(loader)
    assert reasons(loader) == {3: "none", 6: "error"}


def test_raise_keeps_torchs_behaviour_for_none_and_stop_iteration(workers):
    dataset = Samples(12, {3: give_none, 6: lambda: next(iter(()))})
    batches = list(robust(dataset, batch_size=None, num_workers=workers, on_error="raise"))
    assert len(batches) == 6
    assert_same(batches, clean_run(Samples(6, {3: give_none}), batch_size=None, num_workers=workers))


def test_none_is_left_to_a_collate_fn_that_takes_it(workers, caplog):
    def drop_nones(samples):
        return data.default_collate([sample for sample in samples if sample is not None])

    options = {"batch_size": 4, "num_workers": workers, "collate_fn": drop_nones}
    loader = robust(Samples(12, {5: give_none}), **options)
    assert_same(list(loader), clean_run(loader.dataset, **options))
    assert not loader.health.quarantine and not caplog.text


def test_a_collate_fn_that_changes_its_samples_before_it_fails(workers):
    class Dicts(Samples):
        def __getitem__(self, key):
            return None if key == 2 else {"key": key, "x": torch.ones(2)}

    def collate(samples):
        return [(sample.pop("key"), sample["x"].add_(1).tolist()) for sample in samples]

    loader = robust(Dicts(4), batch_size=4, num_workers=workers, collate_fn=collate)
    assert list(loader) == [[(key, [2, 2]) for key in (0, 1, 0, 3)]]
    assert reasons(loader) == {2: "none"}


class Clouds(data.Dataset):
    def __init__(self, odd):
        self.odd = odd

    def __len__(self):
        return 12

    def __getitem__(self, key):
        obs = {"xyz": np.zeros((1250, 3), np.float32), "step": np.int64(key) + np.zeros(1, np.int64)}
        obs.update(self.odd.get(key, {}))
        return {"key": key, "obs": {name: value for name, value in obs.items() if value is not ...}}


@pytest.mark.parametrize("key", [4, 6])
@pytest.mark.parametrize(
    ("change", "description"),
    [
        ({"xyz": np.zeros((1200, 3), np.float32)}, "obs.xyz is (1200, 3); the others are (1250, 3)"),
        ({"xyz": ...}, "obs.xyz is missing; the others are present"),
        ({"xyz": None}, "obs.xyz is None; the others are of type ndarray"),
        ({"step": np.array(["one"])}, "obs.step is <U3; the others are int64"),
    ],
    ids=["shape", "key", "none", "dtype"],
)
@pytest.mark.slow_cases
def test_a_sample_that_differs_from_the_majority(key, change, description, workers):
    loader = robust(Clouds({key: change}), batch_size=4, num_workers=workers)
    if "missing" in description and key == 4:  # collating goes by the first sample's keys, and succeeds
        assert "xyz" not in list(loader)[1]["obs"]
        return
    for _ in range(2):
        assert [batch["obs"]["xyz"].shape for batch in loader] == [(4, 1250, 3)] * 3
        assert [(r.key, r.reason, r.error) for r in loader.health.quarantine] == [(key, "collate", description)]


def test_with_no_clear_majority_the_original_error_is_raised(workers):
    short = {"xyz": np.zeros((1200, 3), np.float32)}
    loader = robust(Clouds(dict.fromkeys([0, 1, 4, 5, 6, 7], short)), batch_size=4, num_workers=workers)
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="equal size") as caught:
        next(batches)
    assert "obs.xyz is (1200, 3) in 2, (1250, 3) in 2 of 4 samples" in str(caught.value) + notes_of(caught.value)
    assert "collate_fn" in str(caught.value) + notes_of(caught.value)
    assert len(list(batches)) == 2 and not loader.health.quarantine


def test_a_difference_that_the_collate_fn_handles_is_not_blamed(workers):
    samples = [{"words": [1] * (2 if key == 1 else 5), **({} if key == 3 else {"label": key})} for key in range(6)]

    def pad(batch):
        return [sample["label"] for sample in batch], [(sample["words"] + [0] * 5)[:5] for sample in batch]

    loader = robust(samples, batch_size=6, num_workers=workers, collate_fn=pad)
    assert next(iter(loader))[0] == [0, 1, 2, 0, 4, 5]
    assert reasons(loader) == {3: "collate"}


class OneWay:
    def __reduce__(self):
        return fail, ()


@pytest.mark.parametrize("batch_size", [None, 1, 4])
@pytest.mark.parametrize("content", [threading.Lock, OneWay], ids=["pickling", "unpickling"])
def test_a_sample_that_cannot_cross(content, batch_size):
    loader = robust(Samples(8, {5: content}), batch_size=batch_size, num_workers=2, collate_fn=lambda samples: samples)
    assert len(list(loader)) == len(loader)
    (record,) = loader.health.quarantine
    assert (record.key, record.reason) == (5, "collate") and "can't be pickled" in record.error


@pytest.mark.skipif(not HAS_GETITEMS, reason="this torch doesn't call __getitems__")
def test_getitems_loses_only_the_bad_sample(workers, counter):
    class Together(Samples):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    options = {"batch_size": 4, "num_workers": workers}
    loader = robust(Together(12, {2: fail, 9: give_none}), **options)
    for _ in range(2):
        assert keys_of(loader) == [[0, 1, 0, 3], [4, 5, 6, 7], [8, 8, 10, 11]]
        assert reasons(loader) == {2: "error", 9: "none"}
    passing = robust(Together(12, {6: counter().first(2, fail)}), **options)
    assert_same(list(passing), clean_run(Together(12), **options))


@pytest.mark.parametrize("no", [lambda: False, lambda: np.False_, lambda: torch.tensor(False), fail])
def test_validate(no, workers):
    def validate(sample):
        return no() if sample[0] == 6 else [True, None, np.True_, torch.tensor(True)][sample[0] % 4]

    loader = robust(Samples(8), batch_size=4, num_workers=workers, validate=validate)
    assert keys_of(loader) == [[0, 1, 2, 3], [4, 5, 4, 7]]
    assert reasons(loader) == {6: "invalid"}


@pytest.mark.parametrize("result", [lambda _: 0, lambda _: 1, lambda _: "yes", lambda _: torch.ones(2).bool()])
def test_validate_must_return_a_boolean(result, workers):
    loader = robust(Samples(), num_workers=workers, validate=result)
    with pytest.raises(TypeError, match="True, False or None"):
        next(iter(loader))
    assert not loader.health.quarantine


def test_all_finite():
    good = {"a": [torch.ones(2), np.arange(3), "nan", None, 1.5], "b": (torch.eye(2).to_sparse(), np.array(["x"]))}
    assert robustloader.all_finite(good) is True
    nan = float("nan")
    for bad in (
        nan,
        complex(0, float("inf")),
        np.float16("inf"),
        np.array([1, nan]),
        np.array([(1, nan)], [("a", int), ("b", float)]),
        np.array([None, nan], object),
        torch.tensor([nan]).bfloat16(),
        torch.tensor([nan]).to_sparse(),
    ):
        assert robustloader.all_finite({**good, "c": [(bad,)]}) is False


@pytest.mark.parametrize(
    ("max_bad", "length", "allowed"), [(0, 40, 0), (3, 40, 3), (0.01, 40, 10), (0.07, 200, 14), (1, 40, 1)]
)
@pytest.mark.slow_cases
def test_max_bad(max_bad, length, allowed, workers):
    def epoch(bad):
        faults = dict.fromkeys(range(1, 2 * bad, 2), fail)
        return robust(Samples(length, faults), batch_size=4, num_workers=workers, max_bad=max_bad, retries=0)

    loader = epoch(allowed)
    assert len(list(loader)) == len(list(loader)) == length // 4
    batches = iter(epoch(allowed + 1))
    for _ in range(2):  # and again, rather than end as if the epoch were whole
        with pytest.raises(TooManyBadSamples, match=f"{allowed + 1} bad sample.*raise max_bad") as caught:
            list(batches)
        assert isinstance(caught.value.__cause__, ValueError)


def test_known_bad_samples_count_and_the_commonest_error_is_the_cause():
    dataset = Samples(12, {1: give_none, 5: fail, 6: fail})
    loader = robust(dataset, batch_size=4, max_bad=3, recovery_timeout=0.2)
    list(loader)
    dataset.faults[10] = fail
    with pytest.raises(TooManyBadSamples, match="3 x ValueError") as caught:
        list(loader)
    assert str(caught.value.__cause__) == "this sample is broken"


def test_an_endless_epoch_allows_a_share_of_recent_samples():
    class Endless(data.Dataset):
        def __getitem__(self, key):
            return fail() if key % (200 if key < 30000 else 10) == 1 else key

    logging.disable(logging.WARNING)
    try:
        batches = iter(robust(Endless(), sampler=itertools.count(), batch_size=100, retries=0))
        assert len(list(itertools.islice(batches, 300))) == 300
        with pytest.raises(TooManyBadSamples):
            list(itertools.islice(batches, 20))
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.parametrize(("length", "batch_size"), [(5, 2), (10000, 1), (10000, 2000)])
@pytest.mark.slow_cases
def test_when_everything_fails_the_original_error_is_raised(length, batch_size, on_error, workers, counter):
    tries = counter()
    dataset = Rows(length, lambda _: tries.counting(fail)())
    loader = robust(dataset, batch_size=batch_size, num_workers=min(workers, 1), on_error=on_error, max_bad=0)
    with pytest.raises(ValueError, match="this sample is broken") as caught:
        next(iter(loader))
    assert "fail" in [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert not loader.health.quarantine
    assert workers or tries.value <= 3 * 32


@pytest.mark.slow
def test_an_endless_sampler_over_a_few_broken_samples(workers):
    with pytest.raises(ValueError, match="this sample is broken"):
        next(iter(robust(Samples(3, always=fail), sampler=itertools.cycle(range(3)), num_workers=workers)))


@pytest.mark.parametrize("batch_size", [1, 8])
def test_thirty_one_failures_at_the_start_are_only_bad_samples(batch_size, workers):
    dataset = Samples(40, dict.fromkeys(range(31), fail))
    loader = robust(dataset, batch_size=batch_size, num_workers=workers, max_bad=None, retries=0)
    assert len(list(loader)) == len(loader) and len(loader.health.quarantine) == 31


def test_stop_iteration_from_every_sample_is_not_an_empty_epoch(workers):
    with pytest.raises(robustloader.LoaderError, match="StopIteration"):
        list(robust(Samples(always=lambda: next(iter(()))), num_workers=workers))


def test_sys_exit_costs_a_sample_in_a_worker_and_propagates_in_the_trainer():
    dataset = Samples(8, {5: sys.exit})
    loader = robust(dataset, batch_size=4, num_workers=2)
    assert len(list(loader)) == 2 and reasons(loader) == {5: "error"}
    with pytest.raises(SystemExit):
        list(robust(dataset, batch_size=4))


def test_a_length_that_raises_means_no_length(workers):
    class Unsized(Samples):
        def __len__(self):
            raise NotImplementedError

    loader = robust(Unsized(faults={1: fail}), batch_size=2, num_workers=workers)
    object.__setattr__(loader, "batch_sampler", data.BatchSampler((key for key in range(4)), 2, False))
    assert keys_of(loader) == [[0, 0], [2, 3]]


@pytest.mark.skipif(not HAS_GETITEMS, reason="this torch doesn't call __getitems__")
@pytest.mark.parametrize("fault", [fail, give_none])
def test_getitems_that_sorts_its_keys_in_place(fault, workers):
    class Sorted(Samples):
        def __getitems__(self, keys):
            keys.sort()
            return [self[key] for key in keys]

    loader = robust(Sorted(8, {1: fault}), batch_sampler=[[3, 2, 1, 0], [7, 4, 6, 5]], num_workers=workers)
    assert keys_of(loader) == [[3, 2, 3, 0], [4, 5, 6, 7]]
    assert list(reasons(loader)) == [1] and loader.health.substituted(0) == [2]


@pytest.mark.skipif(not HAS_GETITEMS, reason="this torch doesn't call __getitems__")
@pytest.mark.parametrize("container", [tuple, torch.stack, lambda rows: {"rows": rows}])
def test_validate_reaches_the_samples_of_getitems_or_says_that_it_cannot(container, workers):
    class Rows(Samples):
        def __getitems__(self, keys):
            return container([torch.tensor(float("nan") if key == 2 else float(key)) for key in keys])

    options = {"validate": robustloader.all_finite, "collate_fn": lambda rows: torch.stack(list(rows))}
    loader = robust(Rows(4), batch_size=4, num_workers=workers, **options)
    if isinstance(container([torch.ones(1)]), dict):
        with pytest.raises(TypeError, match="one sample for each key"):
            list(loader)
    else:
        assert [batch.tolist() for batch in loader] == [[0, 1, 0, 3]] and reasons(loader) == {2: "invalid"}


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_bad_first_sample_in_a_dataset_whose_keys_have_changed(batch_size, workers):
    table, keys = {"a": 1, "b": 2, "c": 3}, list("abc")
    dataset = type("Table", (), {"__getitem__": lambda _, key: 6 // table[key]})()
    loader = robust(dataset, sampler=keys, batch_size=batch_size, num_workers=workers, recovery_timeout=1)
    list(loader)
    table.clear(), table.update(x=0, y=2, z=3)
    keys[:] = "xyz"
    assert torch.cat(list(loader)).tolist() in ([3, 3, 2], [2, 3, 2]) and reasons(loader) == {"x": "error"}


def test_substitutes_for_a_whole_batch_come_from_one_bucket(workers):
    dataset = Samples(9, {key: fail if key >= 6 else lambda key=key: torch.ones(1 + key // 2) for key in range(9)})
    loader = robust(dataset, batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7, 8]], num_workers=workers)
    assert [len(batch) for batch in loader] == [2, 2, 2, 3]


def test_persistent_workers_follow_a_changed_option():
    with robust(Samples(8, {5: fail}), batch_size=4, num_workers=2, persistent_workers=True, max_bad=0) as loader:
        with pytest.raises(TooManyBadSamples):
            list(loader)
        loader.max_bad = None
        assert keys_of(loader)[1] == [4, 4, 6, 7]
        loader.on_error = "skip"
        assert keys_of(loader)[1] == [4, 6, 7]


def test_a_peek_does_not_hide_the_running_epochs_substitutes():
    loader = robust(Samples(8, {5: fail}), batch_size=4)
    for index, _ in enumerate(loader):
        assert loader.health.substituted(index) == [1] * index
        next(iter(loader))


class Flaky:
    failures = iter(())

    def __reduce__(self):
        return Flaky.rebuild, ()

    @staticmethod
    def rebuild():
        return next(Flaky.failures, str)()


def test_unpickling_that_fails_once_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(Flaky, "failures", iter([fail]))
    loader = robust(Samples(8), batch_size=4, num_workers=1, collate_fn=lambda s: (data.default_collate(s), Flaky()))
    assert_same([batch for batch, _ in loader], clean_run(Samples(8), batch_size=4, num_workers=1))
    assert loader.health.as_dict()["retried"] == 1


def test_an_error_whose_getattr_raises(workers):
    class Odd(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    def throw():
        raise Odd

    loader = robust(Samples(8, {5: throw}), batch_size=4, num_workers=workers)
    assert len(list(loader)) == 2 and reasons(loader) == {5: "error"}
