"""Faults that come before a loader has controls, or that the controls show in another way."""

import collections
import errno
import inspect
import itertools
import multiprocessing
import random
import time

import pytest
import torch
from support import Generated, Rows, fail, flat, notes_of, own_share, robust, segfault
from torch.utils import data
from torch.utils.data import get_worker_info

from robustloader import StreamBroken, guarded


class InOneCall(Rows):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


def away_from(first, seconds, flag):
    """Whether the storage is away, which begins when that key is read."""

    def is_away(key):
        if key == first and not flag.exists():
            flag.touch()
        return flag.exists() and time.time() < flag.stat().st_mtime + seconds

    return is_away


@pytest.mark.parametrize(("kind", "collate_fn"), [(InOneCall, None), (Rows, torch.stack)])
@pytest.mark.parametrize("first", [0, 2])
def test_an_outage_that_gives_none_in_the_first_batch(kind, collate_fn, first, tmp_path):
    is_away = away_from(first, 0.5, tmp_path / "down")
    rows = kind(6400, lambda key: time.sleep(0.02) if is_away(key) else torch.tensor(key))
    loader = robust(rows, batch_size=4, collate_fn=collate_fn)
    assert flat(itertools.islice(loader, 20)) == list(range(80)) and not loader.health.quarantine


@pytest.mark.parametrize(("kind", "collate_fn"), [(InOneCall, None), (Rows, torch.stack)])
def test_such_an_outage_may_end_at_any_load(kind, collate_fn, monkeypatch):
    monkeypatch.setattr("robustloader._faults.ladder.retry_pause", lambda _: 0)
    for length in range(1, 48):
        loads = itertools.count()
        rows = kind(6400, lambda key: None if next(loads) < length else torch.tensor(key))  # noqa: B023
        loader = robust(rows, batch_size=4, collate_fn=collate_fn)
        assert flat(itertools.islice(loader, 20)) == list(range(80)) and not loader.health.quarantine, length


@pytest.mark.parametrize("is_bad", [False, True])
@pytest.mark.parametrize("early", [0, 1])
def test_a_worker_whose_keys_all_fail_tries_a_key_of_another(early, is_bad):
    """The early worker has given up on all its keys before the other has loaded one."""
    has_tried_all = multiprocessing.Event()

    def load(key):
        if get_worker_info().id != early:
            has_tried_all.wait()
        elif key % 2 == early and (is_bad or not has_tried_all.is_set()):
            tries[key] += 1
            if tries[2 + early] == 2:
                has_tried_all.set()
            fail()
        return key

    tries = collections.Counter()
    loader = robust(Generated(lambda: guarded(load, own_share(range(4)))), batch_size=2, num_workers=2)
    bad = [early, 2 + early] * is_bad
    assert sorted(flat(loader)) == sorted(set(range(4)) - set(bad))
    assert sorted(record.key for record in loader.health.quarantine) == bad


@pytest.mark.parametrize("bad_rows", [1, 4])
def test_keys_that_mean_something_else_in_each_worker_show_no_outage(bad_rows):
    has_begun, has_loaded = multiprocessing.Event(), multiprocessing.Event()

    def load(row):
        if worker := get_worker_info().id:
            has_begun.set()
            has_loaded.wait()
        elif has_begun.wait() and row:
            has_loaded.set()
        return fail() if worker and row < bad_rows else 4 * worker + row

    stream = Generated(lambda: guarded(load, range(4)))
    loader = robust(stream, batch_size=4, num_workers=2, on_error="skip", max_bad=None, recovery_timeout=5)
    if bad_rows < 4:
        assert flat(loader) == [0, 1, 2, 3, *range(4 + bad_rows, 8)]
    else:  # nor that there is none
        assert_raises_for_want_of_a_control(loader)


def assert_raises_for_want_of_a_control(loader):
    with pytest.raises(ValueError) as caught:
        list(loader)
    assert "the storage may be down" in notes_of(caught.value) and not loader.health.quarantine


@pytest.mark.parametrize("other", ["has long keys", "is stuck", "does without guarded"])
@pytest.mark.parametrize("down", [0, 1])
def test_a_worker_whose_keys_all_fail_raises_if_it_can_try_no_other(other, down):
    def produce():
        if get_worker_info().id == down:
            yield from guarded(load, "ab")
            has_given_up.set()
        elif other == "has long keys":
            yield from guarded(load, [letter * 5000 for letter in "cdefgh"])
        else:
            assert other != "is stuck" or has_given_up.wait()
            yield from range(6)

    def load(key):
        return fail() if len(key) == 1 else len(key)

    has_given_up = multiprocessing.Event()
    assert_raises_for_want_of_a_control(robust(Generated(produce), num_workers=2, recovery_timeout=1))


@pytest.mark.parametrize("is_bad", [False, True])
@pytest.mark.parametrize("in_order", [{}, {"in_order": False}])
def test_the_others_go_on_until_they_come_to_their_keys(is_bad, in_order):
    def produce():
        yield from range(100, 140 if get_worker_info().id else 104)
        if get_worker_info().id:
            has_ended.wait()
        yield from guarded(load, own_share(range(2)))
        has_ended.set()

    def load(key):
        return fail() if not key and (is_bad or not has_ended.is_set()) else key

    if in_order and "in_order" not in inspect.signature(data.DataLoader).parameters:
        pytest.skip("this torch has no in_order")
    has_ended = multiprocessing.Event()
    loader = robust(Generated(produce), batch_size=2, num_workers=2, **in_order)
    if is_bad:
        assert sorted(flat(loader)) == sorted([1, *range(100, 104), *range(100, 140)])
        assert [record.key for record in loader.health.quarantine] == [0]
    else:
        with pytest.raises(StreamBroken, match="loads now"):
            list(loader)


@pytest.mark.slow
def test_it_waits_for_a_worker_that_is_slow_to_begin():
    def produce():
        time.sleep(7 * get_worker_info().id)
        yield from guarded(lambda key: key if time.time() > began + 6.5 else fail(), own_share(range(8)))

    began = time.time()
    loader = robust(Generated(produce), batch_size=2, num_workers=2)
    assert sorted(flat(loader)) == list(range(8)) and not loader.health.quarantine


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unlucky_draw_that_fails_a_whole_first_call_is_made_again(workers):
    def load(key):
        draws.append(random.random())
        return fail() if draws[-1] == draws[0] else key

    draws = []
    loader = robust(Generated(lambda: (each for key in range(4) for each in guarded(load, [key]))), num_workers=workers)
    assert flat(loader) == list(range(4)) and not loader.health.quarantine


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_bad", [False, True])
def test_a_first_call_of_guarded_whose_keys_all_fail(workers, is_bad):
    def episodes():
        for episode in range(8):
            is_down[:] = [not episode]
            yield from guarded(load, [2 * episode, 2 * episode + 1])

    def load(key):
        return fail() if is_down[0] or (is_bad and key < 2) else key

    is_down = []
    loader = robust(Generated(episodes), batch_size=2, num_workers=workers)
    if is_bad:
        assert flat(loader) == list(range(2, 16)) and len(loader.health.quarantine) == 2
    else:
        with pytest.raises(StreamBroken, match=r"the key 0 failed with .*, and loads now"):
            list(loader)
        assert not loader.health.quarantine


def test_controls_that_fail_in_another_way_show_an_outage(tmp_path):
    is_away = away_from(68, 0.5, tmp_path / "down")
    raising = Rows(68, lambda key: fail() if is_away(key) else key)
    silent = Rows(60, lambda key: None if is_away(68 + key) else 68 + key)
    assert flat(robust(data.ConcatDataset([raising, silent]), batch_size=4)) == list(range(128))


def test_a_control_that_the_dataset_no_longer_has_shows_none(counter):
    values, crash = list(range(32)), counter().first(1, segfault)
    rows = Rows(32, lambda key: (len(values) == 16 and key == 1 and crash()) or values[key])
    loader = robust(rows, batch_size=4, num_workers=1, recovery_timeout=2)
    list(loader)
    del values[16:]
    rows.length = 16
    assert flat(loader) == values and loader.health.restarts == 1


def test_flaky_reads_under_getitems_need_no_call_that_passes_whole():
    reads = itertools.count()

    def read(key):
        if next(reads) % 30 == 29:
            raise OSError(errno.EAGAIN, "try again")
        return key

    loader = robust(InOneCall(192, read), batch_size=64)
    assert flat(loader) == list(range(192)) and not loader.health.quarantine


def test_samples_that_load_out_of_order_are_counted(tmp_path):
    is_away = away_from(0, 1.6, tmp_path / "down")
    rows = Rows(16, lambda key: time.sleep(0.15) or fail() if is_away(key) and key < 15 else random.random())
    loader = robust(rows, batch_size=16, max_bad=None)
    assert len(flat(loader)) == 16 and loader.health.as_dict()["inexact_recoveries"] == 1


@pytest.mark.parametrize("draws", [False, True])
def test_so_are_keys_of_guarded_if_they_draw(draws):
    tried = set()

    def load(key):
        tried.add(key)
        return key + (draws and random.random()) if 1 in tried else fail()

    loader = robust(Generated(lambda: guarded(load, range(8))), batch_size=4)
    assert list(map(int, flat(loader))) == list(range(8))
    assert loader.health.as_dict()["inexact_recoveries"] == draws


class Slotted:
    __slots__ = ("values",)

    def __init__(self, key):
        self.values = torch.full((2,), key)


def test_a_substitute_shares_no_tensor_through_a_slot():
    loader = robust(Rows(8, lambda key: fail() if key == 5 else Slotted(key)), batch_size=None, num_workers=1)
    assert [sample.values.mul_(10)[0].item() for sample in loader] == [0, 10, 20, 30, 40, 60, 60, 70]
