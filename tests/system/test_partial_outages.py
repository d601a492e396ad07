"""Storage that fails in a later step, in part, or only for new workers."""

import math
import mmap
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
from support import (
    Rows,
    Samples,
    assert_same,
    clean_run,
    fail,
    flat,
    kill,
    notes_of,
    outage_ending_after,
    reasons,
    robust,
    wait_until,
)
from test_outages import through_an_outage
from torch.utils.data import default_collate

from robustloader import TooManyBadSamples


@pytest.mark.parametrize("form", ["collate_fn", "validate raises", "validate rejects", "a None field"])
def test_an_outage_in_any_step_and_form(form, workers, tmp_path):
    flag = tmp_path / "down"

    def load(key):
        return {"sample": Samples()[key], "image": None if form == "a None field" and flag.exists() else 1.0}

    extra = {
        "collate_fn": {"collate_fn": lambda samples: fail() if flag.exists() else default_collate(samples)},
        "validate raises": {"validate": lambda _: fail() if flag.exists() else True},
        "validate rejects": {"validate": lambda _: not flag.exists()},
    }.get(form, {})
    options, events = {"batch_size": 4, "num_workers": workers}, []
    expected = clean_run(Rows(120, load), **options)
    loader = robust(Rows(120, load), max_bad=0, on_event=events.append, **options, **extra)
    assert_same(through_an_outage(loader, flag, 0.5, once=lambda: events), expected)
    assert events[0].kind == "outage" and not loader.health.quarantine


def test_a_mapped_file_that_is_away_for_a_moment(tmp_path):
    path, flag = tmp_path / "rows", tmp_path / "down"
    path.write_bytes(bytes(range(120)))

    def load(key):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
            if flag.exists():
                os.kill(os.getpid(), signal.SIGBUS)
            return pages[key]

    loader = robust(Rows(120, load), batch_size=4, num_workers=2, max_bad=0)
    assert flat(through_an_outage(loader, flag, 1)) == list(range(120)) and loader.health.restarts > 2


def two_folders(flag, fault=fail, key_of=lambda key: key):
    """Every fifth sample is in the folder that goes away."""
    return Rows(400, lambda key: fault() if int(key) % 5 == 0 and flag.exists() else key_of(key))


@pytest.mark.parametrize("form", ["error", "None", "text keys"])
def test_part_of_the_storage_is_waited_for(form, workers, tmp_path):
    flag, events = tmp_path / "down", []
    dataset = two_folders(flag, (lambda: None) if form == "None" else fail, int)
    keys = list(map(str if form == "text keys" else int, range(400)))
    loader = robust(dataset, sampler=keys, batch_size=8, num_workers=workers, retries=0, on_event=events.append)
    list(loader)
    flag.touch()
    with outage_ending_after(flag, 0.3, once=lambda: any(event.kind == "outage" for event in events)):
        delivered = flat(loader)
    assert len(delivered) == 400 and len(set(delivered)) >= 390 and not loader.health.quarantine


def test_part_of_the_storage_that_crashes_workers(tmp_path):
    flag, events = tmp_path / "down", []
    dataset = two_folders(flag, lambda: os.kill(os.getpid(), signal.SIGBUS))
    loader = robust(dataset, batch_size=8, num_workers=2, max_bad=3, on_event=events.append)
    list(loader)
    flag.touch()
    with outage_ending_after(flag, 0.3, once=lambda: any(event.kind == "outage" for event in events)):
        assert len(flat(loader)) == 400 and not loader.health.quarantine


def test_part_of_the_storage_that_stays_away(workers, tmp_path):
    flag = tmp_path / "down"
    loader = robust(two_folders(flag), batch_size=8, num_workers=workers, retries=0, recovery_timeout=0.5)
    list(loader)
    flag.touch()
    with pytest.raises(TooManyBadSamples, match=r"had loaded earlier.*0\.5 s \(recovery_timeout\)"):
        list(loader)


def test_samples_that_never_loaded_are_not_waited_for(workers, tmp_path):
    flag, events = tmp_path / "down", []
    flag.touch()
    with pytest.raises(TooManyBadSamples):
        list(robust(two_folders(flag), batch_size=8, num_workers=workers, retries=0, on_event=events.append))
    assert "outage" not in {event.kind for event in events}


def test_a_timeout_during_the_wait_loses_nothing(tmp_path):
    flag = tmp_path / "down"
    loader = robust(two_folders(flag), batch_size=8, num_workers=1, max_bad=0, retries=0, timeout=1)
    list(loader)
    flag.touch()
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    flag.unlink()
    loader.timeout = batches._timeout = 0
    assert flat(batches) == list(range(400))


@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_a_timeout_while_a_batch_that_killed_workers_is_redone_loses_nothing(on_error, tmp_path):
    flag, events, is_slow = tmp_path / "down", [], tmp_path / "slow"

    def load(key):
        if 16 <= key < 24 and flag.exists():
            os._exit(9)
        if key == 16:
            wait_until(lambda: not is_slow.exists())
        return key

    def on_event(event):
        events.append(event.kind)
        if event.kind == "outage":
            flag.unlink(missing_ok=True)
        if event.kind == "recovered" and "part of the storage" in event.message:
            is_slow.touch()

    options = {"batch_size": 4, "num_workers": 2, "max_bad": 2, "timeout": 0.5}
    loader = robust(Rows(32, load), on_error=on_error, on_event=on_event, **options)

    def epoch():
        batches = iter(loader)
        while True:
            try:
                yield next(batches)
            except StopIteration:
                return
            except RuntimeError as error:
                assert "timed out" in str(error)
                if is_slow.exists():
                    is_slow.unlink()
                    events.append("interrupted")

    list(epoch())
    flag.touch()
    assert flat(epoch()) == list(range(32)) and "interrupted" in events


def test_a_sample_of_an_odd_shape_does_not_end_the_wait_for_the_others(workers, tmp_path):
    flag, changed, events = tmp_path / "down", tmp_path / "changed", []

    def load(key):
        return fail() if key in (16, 17) and flag.exists() else torch.full((1 + (key == 5 and changed.exists()),), key)

    loader = robust(Rows(40, load), batch_size=4, num_workers=workers, max_bad=2, retries=0, on_event=events.append)
    list(loader)
    flag.touch(), changed.touch()
    with outage_ending_after(flag, 1.5, once=lambda: any(event.kind == "outage" for event in events)):
        assert len(list(loader)) == 10 and reasons(loader) == {5: "collate"}


def test_a_functions_name_does_not_make_a_stall_a_lock(tmp_path):
    flag = tmp_path / "down"

    def acquire_frame(key):
        while flag.exists():
            time.sleep(0.01)  # for a lock
        return key

    loader = robust(Rows(120, acquire_frame), batch_size=4, num_workers=1, sample_timeout=0.5)
    assert flat(through_an_outage(loader, flag, 2)) == list(range(120))


@pytest.mark.extras
@pytest.mark.usefixtures("forking")
def test_new_workers_that_find_no_reader_slot_in_lmdb(tmp_path):
    import lmdb

    with lmdb.open(str(tmp_path / "db"), max_readers=2) as env, env.begin(write=True) as transaction:
        transaction.put(b"key", b"7")
    held, readers = {}, multiprocessing.Value("i", 0)

    def load(_):
        if "env" not in held:
            held["env"] = lmdb.open(str(tmp_path / "db"), max_readers=2, readonly=True)
        if "transaction" not in held:
            held["transaction"] = held["env"].begin()
            readers.value += 1
        return int(held["transaction"].get(b"key"))

    loader = robust(Rows(4000, load), batch_size=4, num_workers=2)
    with pytest.raises(lmdb.ReadersFullError) as caught:
        for index, _ in enumerate(loader):
            if index == 5:
                wait_until(lambda: readers.value == 2)
                kill(loader.health.worker_pids[1])  # its slot stays taken
    assert "the storage is up" in notes_of(caught.value)
    assert loader.health.restarts < 10 and not reasons(loader)


def test_a_long_outage_takes_few_restarts(tmp_path):
    flag = tmp_path / "down"
    dataset = Rows(120, lambda key: fail() if flag.exists() else torch.tensor(key))
    loader = robust(dataset, batch_size=4, num_workers=1, recovery_timeout=4, retries=0)
    with pytest.raises(ValueError, match="broken") as caught:
        through_an_outage(loader, flag, 100)
    assert loader.health.restarts <= 9 and "readers or connections" in notes_of(caught.value)


@pytest.mark.wrong_data
def test_an_outage_is_seen_through_a_generator_of_the_datasets_own(workers, tmp_path):
    flag, events, rng = tmp_path / "down", [], random.Random(0)
    dataset = Rows(120, lambda key: math.nan if flag.exists() else key + rng.random())
    options = {"validate": math.isfinite, "max_bad": 0, "on_event": events.append, "recovery_timeout": 10}
    loader = robust(dataset, batch_size=4, num_workers=workers, **options)
    assert list(map(int, flat(through_an_outage(loader, flag, 0.3, once=lambda: events)))) == list(range(120))


def test_a_collate_fn_that_needs_a_full_batch_is_no_outage(workers):
    options = {"collate_fn": lambda keys: torch.tensor(keys).view(2, 4), "validate": lambda key: key % 8 != 3}
    loader = robust(range(64), batch_size=8, num_workers=workers, recovery_timeout=2, **options)
    assert len(list(loader)) == 8 and reasons(loader) == dict.fromkeys(range(3, 64, 8), "invalid")


def test_oversampled_samples_that_are_away_are_waited_for(workers, tmp_path):
    flag, events = tmp_path / "down", []
    dataset = Rows(100, lambda key: fail() if key < 5 and flag.exists() else key)
    sampler = torch.utils.data.WeightedRandomSampler([19] * 5 + [1] * 95, 800)
    loader = robust(dataset, batch_size=8, sampler=sampler, num_workers=workers, retries=0, on_event=events.append)
    list(loader)
    flag.touch()
    with outage_ending_after(flag, 0.3, once=lambda: any(event.kind == "outage" for event in events)):
        assert len(list(loader)) == 100 and not loader.health.quarantine


def second_epoch_through(outcomes, workers, counter, recovery_timeout=3):
    """After the first epoch, sample 21's loads fail (F) or work (w) in this order. Any later ones work."""
    loads, outcomes = counter(), "w" + outcomes

    def load(key):
        return fail() if key == 21 and outcomes[loads.bump() - 1 :].startswith("F") else key

    options = {"batch_size": 4, "num_workers": workers, "max_bad": 0, "retries": 0}
    loader = robust(Rows(40, load), recovery_timeout=recovery_timeout, **options)
    list(loader)
    return flat(loader)


@pytest.mark.parametrize("outage", ["FFFFw", "FFFFww"])
def test_storage_that_fails_again_as_soon_as_it_is_back(outage, workers, counter):
    assert second_epoch_through(3 * outage, workers, counter) == list(range(40))


@pytest.mark.timeout(60)
def test_an_unlimited_recovery_timeout_does_not_lengthen_the_pauses(counter):
    assert second_epoch_through(2 * "FFFFw", 0, counter, float("inf")) == list(range(40))


def test_storage_that_never_stays_up_long_enough_ends_the_run(workers, counter):
    with pytest.raises(TooManyBadSamples, match="1 of them had loaded earlier in this run and now fail on and off"):
        second_epoch_through(1000 * "FFFFw", workers, counter)


@pytest.mark.parametrize("batch_size", [4, None])
def test_storage_that_fails_on_and_off_for_a_while_costs_no_sample(batch_size, workers, counter, tmp_path):
    flag, loads, events = tmp_path / "unreliable", counter(), []

    def load(key):
        return fail() if key == 21 and flag.exists() and loads.bump() % 5 else key

    options = {"batch_size": batch_size, "num_workers": workers, "max_bad": 0, "retries": 0}
    loader = robust(Rows(40, load), on_event=events.append, **options)
    clean = str(list(loader))
    flag.touch()
    with outage_ending_after(flag, 3, once=lambda: any(event.kind == "outage" for event in events)):
        assert str(list(loader)) == clean and not loader.health.quarantine


def test_with_seeding_by_sample_a_partial_outage_leaves_the_augmentation_as_it_was(workers, tmp_path):
    flag, events = tmp_path / "down", []

    def load(key):
        return (key, random.random(), fail() if 16 <= key < 24 and flag.exists() else random.random())

    def after_an_epoch():
        options = {"batch_size": 4, "num_workers": workers, "max_bad": 0, "seeding": "sample"}
        loader = robust(Rows(40, load), on_event=events.append, **options)
        list(loader)
        return loader

    clean, loader = list(after_an_epoch()), after_an_epoch()
    flag.touch()
    with outage_ending_after(flag, 0.3, once=lambda: any(event.kind == "outage" for event in events)):
        assert_same(list(loader), clean)
