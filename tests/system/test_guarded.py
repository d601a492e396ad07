"""`guarded`, and real streaming libraries."""

import contextlib
import itertools
import multiprocessing
import os
import random

import pytest
import torch
from support import (
    Generated,
    Samples,
    assert_same,
    clean_run,
    fail,
    give_none,
    hang_holding_the_gil,
    keys_of,
    kill_self,
    own_share,
    reasons,
    robust,
    with_kills,
)
from torch.utils.data.dataloader import default_collate

from robustloader import TooManyBadSamples, guarded

OPTIONS = {"batch_size": 4, "num_workers": 2}


def records(samples):
    def shuffled():
        keys = own_share(range(len(samples)))
        random.shuffle(keys)
        return guarded(samples.__getitem__, keys)

    return Generated(shuffled)


def shards(samples):
    return Generated(
        lambda: guarded(
            lambda shard: (samples[key] for key in range(10 * shard, 10 * shard + 10)),
            own_share(range(len(samples) // 10)),
            flatten=True,
        )
    )


def delivered(batches):
    return sorted(itertools.chain(*keys_of(batches)))


def test_outside_a_robustloader_it_just_yields():
    assert list(guarded(str, range(2))) == ["0", "1"]
    assert list(guarded(range, [1, 2], flatten=True)) == [0, 0, 1]
    with pytest.raises(ValueError, match="broken"):
        clean_run(records(Samples(9, {4: fail})))


@pytest.mark.parametrize("kind", [records, shards])
@pytest.mark.parametrize("fault", [fail, kill_self, os.abort])
@pytest.mark.slow_cases
def test_a_fault_that_passes_leaves_no_trace(kind, fault, counter):
    loader = robust(kind(Samples(60, {35: counter().first(1, fault)})), **OPTIONS)
    assert_same(list(loader), clean_run(kind(Samples(60)), **OPTIONS))
    assert not loader.health.quarantine


FAULTS = [(fail, "error"), (give_none, "none"), (os.abort, "crash"), (hang_holding_the_gil, "hang")]


@pytest.mark.parametrize(("fault", "reason"), FAULTS)
@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.slow
def test_a_bad_record_costs_only_itself(fault, reason, on_error, counter):
    tries = counter()
    timeout = 1 if reason == "hang" else "auto"
    samples = Samples(40, {17: tries.counting(fault)})
    loader = robust(records(samples), on_error=on_error, sample_timeout=timeout, **OPTIONS)
    for _ in range(2):
        batches, before = list(loader), tries.value
        keys = delivered(batches)
        assert set(keys) == set(range(40)) - {17} and len(keys) == 40 - (on_error == "skip")
        assert reasons(loader) == {17: reason}
        marked = [batch[0][at] for index, batch in enumerate(batches) for at in loader.health.substituted(index)]
        assert [keys.count(key) for key in marked] == [2] * (on_error == "replace")
    list(loader)
    assert tries.value - before == 1
    samples.faults.clear()
    assert delivered(loader) == list(range(40)) and not loader.health.quarantine


@pytest.mark.parametrize(("bad", "stops"), [(6, False), (7, True)])
@pytest.mark.slow_cases
def test_at_most_half_of_a_few_shards_may_be_bad(bad, stops, workers):
    loader = robust(shards(Samples(120, dict.fromkeys(range(25, 25 + 10 * bad, 10), fail))), num_workers=workers)
    with pytest.raises(TooManyBadSamples, match="7 of the 12 keys") if stops else contextlib.nullcontext():
        assert len(list(loader)) == 120 - 5 * bad


def test_one_call_is_no_control_for_another_with_its_own_function():
    def both():
        yield from guarded(lambda key: int(key), ["7", "8", "9"])
        yield from guarded(lambda key: int(key, 2), ["damaged", "10", "11"])

    loader = robust(Generated(both), batch_size=None, on_error="skip", recovery_timeout=2)
    assert list(loader) == [7, 8, 9, 2, 3] and reasons(loader) == {"damaged": "error"}


def test_a_none_that_a_collate_fn_refuses_is_known_by_its_position():
    samples = Samples(40, {17: give_none})
    stream = Generated(lambda: guarded(samples.__getitem__, own_share(range(40))))
    loader = robust(stream, collate_fn=lambda batch: default_collate(batch), **OPTIONS)
    keys = delivered(list(loader))
    assert set(keys) == set(range(40)) - {17} and len(keys) == 40
    assert reasons(loader) == {(1, 8): "none"}


@pytest.mark.parametrize(("fault", "reason"), [(fail, "error"), (os.abort, "crash")])
@pytest.mark.parametrize("key", [0, 36, 59])
@pytest.mark.slow_cases
def test_a_bad_shard_costs_the_rest_of_it(fault, reason, key):
    loader = robust(shards(Samples(60, {key: fault})), max_bad=1, **OPTIONS)
    for moments in ((), (3, 10)):
        assert delivered(with_kills(loader, moments)) == [k for k in range(60) if k // 10 != key // 10 or k < key]
        assert reasons(loader) == {key // 10: reason}


def test_a_record_heals(workers):
    samples = Samples(12, {5: fail})
    loader = robust(records(samples), batch_size=4, num_workers=workers)
    list(loader)
    samples.faults.clear()
    assert delivered(loader) == list(range(12)) and not loader.health.quarantine


@pytest.mark.parametrize("keys", [lambda: range(5), itertools.count, lambda: itertools.cycle(range(3))])
@pytest.mark.slow
def test_when_every_key_fails(keys, workers):
    loader = robust(Generated(lambda: guarded(lambda _: fail(), keys())), num_workers=workers)
    with pytest.raises(ValueError, match="broken"):
        list(loader)
    assert not loader.health.quarantine


def test_an_endless_run_of_bad_keys(workers):
    dataset = Generated(lambda: guarded(lambda key: key if key < 9 else fail(), itertools.count()))
    with pytest.raises(TooManyBadSamples):
        list(robust(dataset, num_workers=workers))


def test_keys_that_cannot_be_pickled():
    keys = [lambda key=key: os.abort() if key == 2 else key for key in range(4)]
    loader = robust(
        Generated(lambda: guarded(lambda key: key(), keys)), batch_size=None, num_workers=1, on_error="skip"
    )
    assert list(loader) == [0, 1, 3] and list(reasons(loader).values()) == ["crash"]


def kill_schedules(period, batches):
    """Without `fork`, each new worker of these libraries takes seconds to import them, so there are two kills."""
    if multiprocessing.get_start_method() != "fork":
        return [range(batches // 3, batches - period, batches // 3 + 1)]
    return [range(first, batches, period) for first in range(period)]


@pytest.mark.extras
@pytest.mark.parametrize("buffer_size", [0, 3, 50])
@pytest.mark.slow
def test_hugging_face(buffer_size, caplog):
    import datasets

    caplog.set_level("INFO", "robustloader")
    stream = datasets.Dataset.from_dict({"row": range(400)}).to_iterable_dataset(num_shards=8)
    stream = stream.shuffle(seed=1, buffer_size=buffer_size) if buffer_size else stream
    expected = clean_run(stream, **OPTIONS)
    assert sorted(torch.cat([batch["row"] for batch in expected]).tolist()) == list(range(400))
    for kills in kill_schedules(13, 100)[:12:3]:
        assert_same(with_kills(robust(stream, **OPTIONS), kills), expected)
    assert ("replayed" if buffer_size else "restored and checked") in caplog.text


@pytest.mark.extras
def test_a_restored_hugging_face_stream_is_whole_in_the_next_epoch(counter):
    import datasets

    once = counter().first(1, fail)
    stream = datasets.Dataset.from_dict({"row": range(100)}).to_iterable_dataset()
    loader = robust(stream.map(lambda row: (row["row"] == 70 and once()) or row), batch_size=4)
    for _ in range(2):
        assert torch.cat([batch["row"] for batch in loader]).tolist() == list(range(100))


def test_substitutes_are_marked_across_a_batchs_end_and_a_death(counter):
    faults = {2: fail, 3: fail, 4: fail, 11: fail, 12: fail, 17: counter().first(1, kill_self)}
    loader = robust(Generated(lambda: guarded(Samples(24, faults).__getitem__, range(24))), batch_size=4, num_workers=1)
    keys = keys_of(loader)
    assert keys[:2] == [[0, 1, 5, 5], [5, 5, 6, 7]] and loader.health.restarts == 1
    assert [loader.health.substituted(index) for index in range(6)] == [[2, 3], [0], [3], [0], [], []]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stream", [records, shards])
@pytest.mark.parametrize("failed_loads", [4, 7])
@pytest.mark.slow_cases
def test_an_outage_that_is_under_way_at_the_first_key_leaves_no_trace(counter, stream, workers, failed_loads):
    loads = counter()

    def storage():  # fails before any random number is drawn, as opening a file does
        if loads.bump() <= failed_loads:
            raise OSError(5, "Input/output error")

    class Stored(Samples):
        def __getitem__(self, key):
            storage()
            return super().__getitem__(key)

    options = {"batch_size": 4, "num_workers": workers}
    loader = robust(stream(Stored()), max_bad=0, **options)
    assert_same(list(loader), clean_run(stream(Samples()), **options))
    assert not loader.health.quarantine


@pytest.mark.parametrize("workers", [0, 1])
def test_first_keys_whose_files_are_really_missing_are_still_quarantined(workers):
    def load(key):
        if key < 3:
            raise FileNotFoundError(2, "No such file or directory")
        return key

    loader = robust(Generated(lambda: guarded(load, range(20))), batch_size=None, num_workers=workers, on_error="skip")
    assert list(loader) == list(range(3, 20))
    assert sorted(record.key for record in loader.health.quarantine) == [0, 1, 2]
