"""Datasets that edit their stored arrays in place, which is harmless while each sample is loaded once."""

import numpy as np
import pytest
import torch
from support import Rows, assert_same, down_while, fail, kill_self, outage_ending_after, reasons, robust, segfault
from torch.utils.data import default_collate

from robustloader import all_finite


@pytest.fixture(params=["shared", "copied"])
def boxes(request):
    """Makes a dataset whose samples are all 50 at their first load. They share the stored array, or don't."""
    is_shared = request.param == "shared"

    def make(length, fault, draws=True):
        stored = [np.full(4, 0.5) for _ in range(length)]

        def load(key):
            noise = np.random.rand() if draws else 0.0
            if (spoiled := fault(key)) is not False:
                return spoiled
            stored[key] *= 100
            return {"boxes": stored[key] if is_shared else torch.tensor(stored[key]), "noise": noise}

        return Rows(length, load)

    return make


def values_in(batches):
    return {value for batch in batches for value in batch["boxes"].flatten().tolist()}


FAULTS = {"error": fail, "none": lambda: None, "collate": lambda: {"boxes": np.zeros(3), "noise": 0.0}}


@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)], ids=["default", "own"])
def test_a_bad_sample_changes_no_other(reason, collate_fn, boxes, workers):
    dataset = boxes(96, lambda key: key % 32 == 19 and FAULTS[reason]())
    loader = robust(dataset, batch_size=8, shuffle=True, num_workers=workers, collate_fn=collate_fn, retries=1)
    assert values_in(list(loader)) == {50} and reasons(loader) == dict.fromkeys([19, 51, 83], reason)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("bad", [range(40), range(50, 62)], ids=["first", "later"])
def test_nor_do_the_spares_for_a_whole_batch(batch_size, bad, boxes, workers):
    dataset = boxes(120, lambda key: key in bad and fail())
    loader = robust(dataset, batch_size=batch_size, num_workers=workers, max_bad=None, retries=0)
    assert values_in(list(loader)) == {50} and sorted(reasons(loader)) == list(bad)


def test_nor_does_an_outage(boxes, workers, tmp_path):
    flag, begun = tmp_path / "down", tmp_path / "begun"

    def fault(key):
        if key == 22 and not begun.exists():
            begun.touch(), flag.touch()
        return bool(down_while(flag)())

    loader = robust(boxes(48, fault), batch_size=4, num_workers=workers)
    with outage_ending_after(flag, 0.5):
        assert values_in(list(loader)) == {50} and not loader.health.quarantine


def test_a_sample_that_shows_that_the_storage_is_back_has_its_own_seed(boxes, counter, tmp_path):
    flag = tmp_path / "down"
    begin = counter().first(1, lambda: (flag.touch(), kill_self()))

    def fault(key):
        if key == 400:
            begin()
        if key == 402:  # which the new worker loads out of turn, when 400 and the known good keys have failed
            flag.unlink(missing_ok=True)
        return bool(down_while(flag)())

    options = {"batch_size": 4, "num_workers": 1, "seeding": "sample"}
    assert_same(list(robust(boxes(440, fault), **options)), list(robust(boxes(440, lambda key: False), **options)))


def test_nor_does_the_search_for_a_sample_that_crashes_the_collate_fn(boxes):
    def collate(samples):
        return segfault() if "deadly" in samples else default_collate(samples)

    loader = robust(boxes(16, lambda key: key == 6 and "deadly"), batch_size=4, num_workers=1, collate_fn=collate)
    assert values_in(list(loader)) == {50} and reasons(loader) == {6: "crash"}


def test_nor_does_a_known_good_key_from_the_epoch_before(boxes):
    bad = set()
    loader = robust(boxes(16, lambda key: key in bad and fail(), draws=False), batch_size=4, num_workers=1)
    list(loader)
    bad.add(0)
    assert values_in(list(loader)) == {50} and reasons(loader) == {0: "error"}


def test_the_samples_before_a_bad_one_are_not_loaded_again(workers, counter):
    loads = [counter() for _ in range(16)]
    dataset = Rows(16, lambda key: loads[key].bump() + np.random.rand() + (key == 14 and fail()))
    list(robust(dataset, batch_size=8, num_workers=min(workers, 1)))
    assert [each.value for each in loads[1:14]] == [1] * 13  # sample 0 shows that the storage is up


@pytest.mark.parametrize("bad", [(0, 2), (0, 1, 3, 5), (7,)])
@pytest.mark.parametrize("fault", ["error", "invalid"])
def test_a_dataset_that_fills_one_buffer_for_every_sample(bad, fault, workers):
    buffer = np.zeros(4)

    def load(key):
        buffer[:] = key if key not in bad else np.nan if fault == "invalid" else fail()
        return buffer, key

    loader = robust(Rows(16, load), num_workers=workers, validate=all_finite, retries=0, recovery_timeout=2)
    assert all(data.unique().tolist() == label.tolist() for data, label in loader)
    assert reasons(loader) == dict.fromkeys(bad, fault)


@pytest.mark.parametrize("bad", [[5], [0, 1, 2, 3]], ids=["odd", "first batch"])
def test_a_dataset_that_appends_to_its_stored_lists(bad, workers):
    tokens = [[key] * (3 + (bad == [key])) for key in range(48)]

    def load(key):
        tokens[key].append(-1)
        return fail() if len(bad) > 1 and key in bad else torch.tensor(tokens[key])

    loader = robust(Rows(48, load), batch_size=4, num_workers=workers, retries=0)
    assert {batch.shape for batch in loader} == {(4, 4)} and sorted(reasons(loader)) == bad


@pytest.mark.parametrize("edit", ["pop", "convert"])
def test_samples_that_can_be_loaded_only_once_are_no_outage(edit, workers):
    records = [{"x": None if key == 13 else np.full(2, key)} for key in range(40)]

    def load(key):
        record = records[key]
        record["y" if edit == "pop" else "x"] = torch.from_numpy(record.pop("x") if edit == "pop" else record["x"])
        return dict(record)

    loader = robust(Rows(40, load), batch_size=4, num_workers=workers, recovery_timeout=2)
    assert len(list(loader)) == 10 and reasons(loader) == {13: "error"}
