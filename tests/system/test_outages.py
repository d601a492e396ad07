"""Storage that fails for every sample."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
import threading
import time

import pytest
import torch
from support import (
    HAS_GETITEMS,
    NONE,
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    down_while,
    fail,
    keys_of,
    kill_self,
    notes_of,
    outage_ending_after,
    own_share,
    reasons,
    robust,
)
from test_guarded import shards
from test_streams import Sampler
from torch.utils.data import default_collate

from robustloader import LoaderError, guarded


class Together(Samples):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


KINDS = {
    "map": lambda read: Samples(120, always=read),
    "getitems": lambda read: Together(120, always=read),
    "ordered stream": lambda read: Generated(lambda: (Samples(always=read)[key] for key in own_share(range(120)))),
    "guarded": lambda read: Generated(lambda: guarded(Samples(always=read).__getitem__, own_share(range(120)))),
    "shards": lambda read: shards(Samples(120, always=read)),
    "iterator": lambda read: Generated(lambda: map(Samples(always=read).__getitem__, own_share(range(120)))),
    "slow sampler": lambda read: Sampler(
        Samples(120, always=lambda: (time.sleep(0.02 * bool(read)), read and read())[1])
    ),
    "random sampler": lambda read: Sampler(Samples(120, always=read)),
}


def through_an_outage(loader, flag, seconds, once=None):
    batches = []
    with outage_ending_after(flag, seconds, once):
        for batch in itertools.islice(loader, 30):
            batches.append(batch)
            if len(batches) == 5:
                flag.touch()
    return batches


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_cases
def test_a_short_outage_changes_no_batch(kind, workers, tmp_path):
    if kind == "getitems" and not HAS_GETITEMS:
        pytest.skip("this torch doesn't call __getitems__")
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": workers}
    expected = list(itertools.islice(robust(KINDS[kind](None), on_error="raise", **options), 30))
    events = []
    loader = robust(KINDS[kind](down_while(flag)), max_bad=0, on_event=events.append, **options)
    assert_same(through_an_outage(loader, flag, 1.5, once=lambda: events), expected)
    assert not loader.health.quarantine
    assert events[0].kind == "outage" and "Input/output error" in events[0].message


@pytest.mark.parametrize("kind", ["map", "ordered stream", "guarded", "random sampler"])
@pytest.mark.slow
def test_an_outage_that_lasts_raises_the_error(kind, workers, tmp_path):
    flag = tmp_path / "down"
    loader = robust(KINDS[kind](down_while(flag)), batch_size=4, num_workers=workers, recovery_timeout=1)
    with pytest.raises(OSError, match="Input/output error") as caught:
        through_an_outage(loader, flag, 100)
    assert "1 s (recovery_timeout)" in notes_of(caught.value)
    assert not loader.health.quarantine


@pytest.mark.parametrize("symptom", ["none", "stall"])
@pytest.mark.slow
def test_an_outage_that_does_not_raise(symptom, tmp_path):
    flag = tmp_path / "down"

    def read():
        while symptom == "stall" and flag.exists():
            time.sleep(0.01)
        return NONE if symptom == "none" and flag.exists() else None

    options = {"batch_size": 4, "num_workers": 2}
    loader = robust(Samples(120, always=read), sample_timeout=0.7, max_bad=0, **options)
    assert_same(through_an_outage(loader, flag, 4.5 if symptom == "stall" else 1), clean_run(Samples(120), **options))
    assert not loader.health.quarantine


def test_an_outage_that_gives_none_from_within_the_first_batch(workers, tmp_path):
    flag, events = tmp_path / "down", []

    def load(key):
        if key == 3 and not (tmp_path / "has begun").exists():
            (tmp_path / "has begun").touch(), flag.touch()
        return None if flag.exists() else key

    def end_the_outage(event):
        events.append(event.kind)
        flag.unlink(missing_ok=True)

    loader = robust(Rows(24, load), batch_size=8, num_workers=min(workers, 1), on_event=end_the_outage)
    assert torch.cat(list(loader)).tolist() == list(range(24))
    assert events[0] == "outage" and not loader.health.quarantine


@pytest.mark.parametrize("kind", ["map", "ordered stream", "guarded", "shards", "iterator"])
@pytest.mark.slow
def test_an_outage_at_the_start_of_a_later_epoch(kind, workers, tmp_path):
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": workers}
    expected = clean_run(KINDS[kind](None), epochs=2, **options)
    loader = robust(KINDS[kind](down_while(flag)), retries=0, **options)
    batches = list(loader)
    flag.touch()
    with outage_ending_after(flag, 1):
        batches += loader
    assert_same(batches, expected)


@pytest.mark.parametrize("kind", ["ordered stream", "guarded", "iterator", "random sampler"])
@pytest.mark.parametrize("good_reads", [0, 3])
@pytest.mark.slow
def test_an_outage_that_meets_a_streams_replacement_changes_no_batch(kind, good_reads, counter):
    """It begins after that many of the new worker's reads."""
    options, lives = {"batch_size": 4, "num_workers": 2}, counter()
    life, down_until = {}, multiprocessing.RawValue("d", 0)

    def begin(worker):
        life.update(is_replacement=worker == 0 and lives.bump() > 1, reads=0)

    def read():
        life["reads"] += 1
        if life["is_replacement"] and life["reads"] > good_reads:
            down_until.value = down_until.value or time.monotonic() + 0.7
            if time.monotonic() < down_until.value:
                raise OSError(5, "Input/output error")

    expected = list(itertools.islice(robust(KINDS[kind](None), on_error="raise", **options), 30))
    loader = robust(KINDS[kind](read), worker_init_fn=begin, max_bad=0, **options)
    batches = []
    for batch in itertools.islice(loader, 30):
        batches.append(batch)
        if len(batches) == 10:
            os.kill(loader.health.worker_pids[0], signal.SIGKILL)
    assert_same(batches, expected)
    assert loader.health.restarts == 1


def test_worker_init_fn_may_need_the_storage_too(tmp_path):
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": 2}
    read = down_while(flag)
    loader = robust(Samples(120, always=read), worker_init_fn=lambda _: read(), **options)
    assert_same(through_an_outage(loader, flag, 1), clean_run(Samples(120), **options))


@pytest.mark.parametrize(("reason", "fault"), [("error", fail), ("none", lambda: None)])
def test_bad_samples_in_a_new_workers_first_batch_do_not_hide_an_outage(reason, fault, counter, tmp_path):
    flag, events = tmp_path / "down", []
    begin = counter().first(1, lambda: (flag.touch(), kill_self()))

    def load(key):
        if key == 400:
            begin()
        return fault() if key in (402, 403) else down_while(flag)() or key

    loader = robust(Rows(440, load), batch_size=4, num_workers=1, on_event=events.append)
    with outage_ending_after(flag, 0, once=lambda: any(event.kind == "outage" for event in events)):
        assert len(list(loader)) == 110 and reasons(loader) == {402: reason, 403: reason}


def test_a_bad_sample_is_still_found_after_an_outage(workers, tmp_path):
    flag = tmp_path / "down"
    loader = robust(Samples(120, {41: fail}, always=down_while(flag)), batch_size=4, num_workers=workers)
    assert len(through_an_outage(loader, flag, 0.5)) == 30 and reasons(loader) == {41: "error"}


@pytest.mark.parametrize("where", ["collate_fn", "validate", "another thread", "the first batch"])
@pytest.mark.slow
def test_a_stall_anywhere_blames_no_sample(where, tmp_path):
    flag, begun = tmp_path / "down", tmp_path / "begun"

    def stall(*_):
        while flag.exists():
            threading.Event().wait(100) if where == "another thread" else time.sleep(0.01)

    def go_down():
        if not begun.exists():
            begun.touch(), flag.touch()

    options = {"batch_size": 4, "num_workers": 2}
    extra = {"collate_fn": lambda samples: stall() or default_collate(samples)} if where == "collate_fn" else {}
    extra.update({"validate": stall} if where == "validate" else {})
    faults = {2 if where == "the first batch" else 22: lambda: go_down() or (None if extra else stall())}
    loader = robust(Samples(40, faults, None if extra else stall), sample_timeout=0.5, **options, **extra)
    with outage_ending_after(flag, 4):
        batches = list(loader)
    if where == "the first batch" and loader.health.as_dict()["inexact_recoveries"]:  # a worker had no control yet
        assert keys_of(batches) == keys_of(clean_run(Samples(40), **options))
    else:
        assert_same(batches, clean_run(Samples(40), **options))
    assert not loader.health.quarantine


def test_an_outage_that_ends_while_the_trainer_is_away(tmp_path):
    flag, events = tmp_path / "down", []
    options = {"batch_size": 4, "num_workers": 1}
    loader = robust(Samples(120, always=down_while(flag)), recovery_timeout=1, timeout=0.3, **options)
    loader.on_event = events.append
    batches = iter(loader)
    seen = [next(batches)]
    flag.touch()
    while not events:
        with contextlib.suppress(LoaderError):  # the timeout
            seen.append(next(batches))
    time.sleep(1.5)  # validation, say
    flag.unlink()
    while len(seen) < 30:
        with contextlib.suppress(LoaderError):
            seen.append(next(batches))
    assert_same(seen, clean_run(Samples(120), **options))


@pytest.mark.slow
def test_a_worker_that_a_thread_keeps_from_leaving(tmp_path):
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": 1}
    dataset = Samples(120, always=down_while(flag))
    loader = robust(dataset, worker_init_fn=lambda _: threading.Thread(target=time.sleep, args=[99]).start(), **options)
    assert_same(through_an_outage(loader, flag, 0.5), clean_run(Samples(120), **options))


@pytest.mark.parametrize("spare", range(20, 28))
@pytest.mark.slow_cases
def test_a_dataset_that_leaks_descriptors(spare):
    def limit(_):
        highest = max(map(int, os.listdir("/proc/self/fd")))
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + spare, highest + spare))

    class Leaky(Samples):
        def __getitem__(self, key):
            os.open(os.devnull, os.O_RDONLY)
            return torch.ones(10_000 + 300 * key)[: 10_000 + 1200 * (key // 4)]

    loader = robust(Leaky(160), batch_size=4, num_workers=1, worker_init_fn=limit, retries=0)
    assert len(list(loader)) == 40 and not loader.health.quarantine


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("begins_at", [40, 41, 46, 47])
@pytest.mark.slow_cases
def test_an_outage_with_the_very_message_of_the_bad_samples_blames_no_good_one(counter, workers, begins_at):
    failed_loads, has_begun, bad = counter(), counter(), range(9, 33, 4)

    class Stored(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, key):
            if key == begins_at:
                has_begun.bump()
            if key in bad or (has_begun.value and failed_loads.bump() <= 12):
                raise OSError("unable to read")
            return key

    loader = robust(Stored(), batch_size=8, num_workers=workers, on_error="skip", max_bad=None)
    assert torch.cat(list(loader)).tolist() == [key for key in range(64) if key not in bad]
    assert sorted(record.key for record in loader.health.quarantine) == list(bad)
