"""health.diagnose(). Each pipeline has one overwhelming cause, so that a busy machine doesn't change the verdict."""

import concurrent.futures
import functools
import hashlib
import itertools
import os
import pickle
import time

import pytest
import torch
from support import Generated, Rows, assert_same, clean_run, draws, kill_self, own_share, robust, warnings_in

from robustloader import DataLoader

ENDLESS = 10**6
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        hashlib.sha256(bytes(1 << 16))


def as_kind(kind, load, length=ENDLESS):
    return Rows(length, load) if kind == "map" else Generated(lambda: map(load, own_share(range(length))))


def diagnosis_of(dataset, step=0.0, seconds=0.5, **options):
    """Once the start is a small part of the whole."""
    with DataLoader(dataset, **{"batch_size": 4, "checks": None, **options}) as loader:
        for number, _ in enumerate(loader, 1):
            time.sleep(step)
            found = loader.health.diagnose()
            if number >= 12 and number / found.batches_per_second > seconds and found.waiting_for["startup"] < 0.2:
                return found
    raise AssertionError("the epoch ended")


both_kinds = pytest.mark.parametrize("kind", ["map", "stream"])


@both_kinds
@pytest.mark.slow
def test_trainer(kind, workers):
    found = diagnosis_of(as_kind(kind, int), step=0.25, num_workers=workers)
    assert (found.bottleneck, found.advice, found.gain) == ("trainer", {}, 1) and "no setting would help" in str(found)


@both_kinds
@pytest.mark.slow
def test_io(kind, workers):
    found = diagnosis_of(as_kind(kind, lambda key: time.sleep(0.06) or key), step=0.002, num_workers=workers)
    assert (
        found.bottleneck == "io" and found.advice["num_workers"] > 4 and found.gain > 2 and found.sample_seconds >= 0.06
    )
    assert "times as fast" in str(found).splitlines()[-1] and ("autotune=True" in str(found)) == (kind == "map")


@both_kinds
@pytest.mark.slow_cases
def test_cpu(kind, workers, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(4 * os.cpu_count()))
    found = diagnosis_of(as_kind(kind, lambda key: compute(0.01) or key), num_workers=workers)
    assert found.bottleneck == "cpu" and found.computing > 0.8
    assert not found.advice and "ranks share the host" in str(found) and "No setting would help" in str(found)


@needs_two_cores
def test_cpu_with_cores_to_spare():
    found = diagnosis_of(Rows(ENDLESS, lambda key: compute(0.01) or key))
    assert found.bottleneck == "cpu" and found.advice["num_workers"] >= 2 and "cores are free" in str(found)


@both_kinds
@pytest.mark.slow_cases
def test_stragglers(kind, workers):
    dataset = as_kind(kind, lambda key: time.sleep(0.4 * (key % 31 == 30)) or key)
    found = diagnosis_of(dataset, seconds=1, num_workers=workers, **{"prefetch_factor": 2} if workers else {})
    assert found.bottleneck == "stragglers"
    if kind == "map":
        key, seconds = found.slowest[0]
        assert key % 31 == 30 and seconds >= 0.4 and f"The slowest: {key} (" in str(found)


@both_kinds
@pytest.mark.slow_cases
def test_collate(kind, workers):
    found = diagnosis_of(as_kind(kind, int), num_workers=workers, collate_fn=lambda rows: compute(0.03) or rows)
    assert found.bottleneck == "collate" and "Collating takes" in str(found)


def test_sampler(workers):
    sampler = (time.sleep(0.02) or key for key in itertools.count())
    assert diagnosis_of(range(ENDLESS), sampler=sampler, num_workers=workers).bottleneck == "sampler"


class Heavy:
    def __init__(self, end):
        self.end = end

    def __reduce__(self):
        compute(0.02 * (self.end == "packing"))
        return compute, (0.02 * (self.end == "unpacking"),)


@both_kinds
@pytest.mark.parametrize("end", ["packing", "unpacking"])
@pytest.mark.slow_cases
def test_transfer(kind, end):
    found = diagnosis_of(as_kind(kind, int), num_workers=2, collate_fn=lambda _: [Heavy(end)])
    assert found.bottleneck == "transfer"


@both_kinds
def test_startup(kind):
    loader = DataLoader(as_kind(kind, int, 16), 4, num_workers=2, worker_init_fn=lambda _: time.sleep(0.3))
    assert len([*loader, *loader]) == 8
    found = loader.health.diagnose()
    assert (found.bottleneck, found.advice) == ("startup", {"persistent_workers": True})


def test_a_stream_that_is_slow_to_open_with_no_workers():
    loader = DataLoader(Generated(lambda: time.sleep(0.3) or range(8)), 4)
    list(loader)
    assert loader.health.diagnose().bottleneck == "startup"


@needs_two_cores
def test_workers_that_a_library_has_pinned_to_one_core():
    def pin(_):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    dataset = Rows(ENDLESS, lambda key: compute(0.01) or key)
    found = diagnosis_of(dataset, seconds=1, num_workers=2, worker_init_fn=pin)
    assert found.bottleneck == "cpu" and "pinned to 1 core" in str(found)
    assert "pinned" not in str(diagnosis_of(dataset, seconds=1, num_workers=2))


@pytest.mark.slow
def test_thread_pools_that_oversubscribe_the_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(max(1, os.cpu_count() // 2)))
    pool = functools.lru_cache(lambda: concurrent.futures.ThreadPoolExecutor(6))
    dataset = Rows(ENDLESS, lambda _: len(list(pool().map(compute, [0.005] * 6))))
    found = diagnosis_of(dataset, seconds=4, num_workers=2)
    assert found.bottleneck == "cpu" and "Thread pools oversubscribe the cores" in str(found)


def test_before_any_batch_and_after_many():
    loader = DataLoader(Rows(400, lambda key: time.sleep(0.002) or key))
    assert loader.health.diagnose().bottleneck == "trainer" and "no batch yet" in str(loader.health.diagnose())
    list(loader)
    assert len(loader.health.diagnose().slowest) == 10 and pickle.loads(pickle.dumps(loader.health.diagnose())).slowest


# Functions as streams


def numbers():
    for key in own_share(range(24)):
        yield key, draws()


@pytest.mark.parametrize("method", [None, "fork", "spawn"])
@pytest.mark.slow
def test_a_generator_function_is_a_stream(method, caplog):
    options = {"batch_size": 4, "num_workers": 2 if method else 0}
    loader = robust(numbers, multiprocessing_context=method, **options)
    assert_same([*loader, *loader], clean_run(Generated(numbers), 2, **options))
    assert not warnings_in(caplog)


def test_a_function_recovers_like_any_stream(counter):
    once = counter().first(1, kill_self)
    loader = robust(lambda: (once() or row if row[0] == 13 else row for row in numbers()), batch_size=4, num_workers=2)
    assert_same(list(loader), clean_run(Generated(numbers), batch_size=4, num_workers=2))
    assert loader.health.restarts == 1


def test_functions_that_are_no_streams():
    with pytest.raises(TypeError, match="called with no arguments"):
        DataLoader(lambda size: iter(range(size)))
    with pytest.raises(TypeError, match="must return an iterator, not a dict"):
        list(DataLoader(lambda: {"obs": torch.zeros(3)}))
