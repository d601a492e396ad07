"""autotune=True with real workers. tests/unit/core/test_autotune.py has its decisions."""

import itertools
import logging
import os
import time

import numpy as np
import psutil
import pytest
import torch
from support import (
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    draws,
    fail,
    is_gone,
    kill,
    kill_self,
    reasons,
    robust,
    seed_all,
    segfault,
    wait_until,
    warnings_in,
)
from test_resume import through_a_file
from torch.utils import data

from robustloader import DataLoader, StatefulDataLoader
from robustloader._tuning import autotune

ENDLESS = 10**6


def wait():
    time.sleep(0.02)


@pytest.fixture
def retires_soon(monkeypatch):
    monkeypatch.setattr(autotune, "_SECONDS_BEFORE_RETIRING", 0.2)


def until(batches, condition, step=0.0):
    """The batches that come before the condition holds."""
    seen = []
    while not condition():
        seen.append(next(batches))
        time.sleep(step)
    return seen


def with_no_workers(dataset, number, **options):
    return list(itertools.islice(robust(dataset, seeding="sample", **options), number))


@pytest.mark.parametrize(("first", "method"), [(0, None), (2, "fork"), (1, "spawn")])
@pytest.mark.slow
def test_workers_are_added_and_retired_and_no_batch_changes(first, method, retires_soon, caplog):
    caplog.set_level(logging.INFO, "robustloader")
    options = {"num_workers": first, "multiprocessing_context": method, "max_workers": 5}
    with robust(Samples(ENDLESS, always=wait), autotune=True, **options) as loader:
        batches, health, seen = iter(loader), loader.health, []
        for _ in range(1 + (method == "fork")):
            seen += until(batches, lambda: len(health.worker_pids) == 5)
            pids = health.worker_pids
            seen += until(batches, lambda: len(health.worker_pids) <= 2, step=0.1)
            wait_until(lambda: is_gone(pids[2]))  # noqa: B023
        assert health.restarts == 0
    assert_same(seen, with_no_workers(Samples(ENDLESS), len(seen)))
    assert not warnings_in(caplog)
    assert "to 5 workers, since the trainer waits" in caplog.text and "since the rest were idle" in caplog.text


@pytest.mark.slow
def test_faults_while_it_tunes(counter, retires_soon):
    faults = {30: fail, 50: segfault, 70: counter().first(1, kill_self), 90: counter().first(1, fail)}
    with robust(Samples(ENDLESS, faults, wait), batch_size=2, autotune=True, max_workers=6) as loader:
        batches, health = iter(loader), loader.health
        seen = until(batches, lambda: len(health.worker_pids) == 6 and health.as_dict()["batches"] > 50)
        kill(health.supervisor_pid)
        seen += until(batches, lambda: 0 < len(health.worker_pids) <= 3, step=0.1)
        kill(health.supervisor_pid)
        seen += list(itertools.islice(batches, 20))
    assert reasons(loader) == {30: "error", 50: "crash"}
    assert_same(seen, with_no_workers(Samples(ENDLESS, {30: fail, 50: fail}), len(seen), batch_size=2))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_later_epoch_starts_where_the_last_one_ended(persistent):
    dataset = Rows(ENDLESS, lambda _: wait() or data.get_worker_info().num_workers)
    with DataLoader(dataset, num_workers=1, autotune=True, max_workers=4, persistent_workers=persistent) as loader:
        assert set(map(int, until(iter(loader), lambda: len(loader.health.worker_pids) == 4))) == {4}
        batches = iter(loader)
        assert len(loader.health.worker_pids) == 4 and next(batches) == 4
        loader.autotune = False
        batches = iter(loader)
        assert len(loader.health.worker_pids) == 1 and next(batches) == 1


def test_it_keeps_within_the_memory_budget():
    class Heavy(Samples):
        cache = None

        def __getitem__(self, key):
            self.cache = np.ones(60 << 20, np.uint8) if self.cache is None else self.cache
            return wait() or key

    events = []
    with DataLoader(Heavy(ENDLESS), autotune=True, memory_budget="400MiB", on_event=events.append) as loader:
        batches = iter(loader)
        until(batches, lambda: len(loader.health.worker_pids) >= 3)
        list(itertools.islice(batches, 200))
        assert sum(psutil.Process(pid).memory_full_info().uss for pid in loader.health.worker_pids) <= 400 << 20
    assert {event.kind for event in events} == {"autotune"} and max(event.details["workers"] for event in events) <= 5


def test_ranks_that_compute_keep_to_their_share_of_the_cores(monkeypatch, retires_soon):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    with DataLoader(Rows(ENDLESS, lambda _: sum(range(200_000))), num_workers=3, autotune=True) as loader:
        batches = iter(loader)
        until(batches, lambda: len(loader.health.worker_pids) == 1)
        assert sum(1 for _ in itertools.islice(batches, 20)) == 20


@pytest.mark.parametrize(("fault", "words"), [(fail, "ValueError: this sample is broken"), (segfault, "SIGSEGV")])
def test_it_does_without_added_workers_that_cannot_start(fault, words, caplog):
    options = {"num_workers": 2, "autotune": True, "worker_init_fn": lambda worker: worker >= 3 and fault()}
    with robust(Samples(ENDLESS, always=wait), **options) as loader:
        batches = iter(loader)
        seen = until(batches, lambda: warnings_in(caplog) and len(loader.health.worker_pids) == 3)
        seen += itertools.islice(batches, 30)
        loader.health._loader_state.timings.tuned_workers = 6  # as if an earlier epoch had had them
        batches = iter(loader)
        until(batches, lambda: len(loader.health.worker_pids) == 3)
        assert sum(1 for _ in itertools.islice(batches, 30)) == 30
    (warning,) = warnings_in(caplog)
    assert "could not start" in warning and words in warning
    assert_same(seen, with_no_workers(Samples(ENDLESS), len(seen)))


def test_a_worker_that_was_asked_for_must_start():
    with pytest.raises(ValueError, match="broken"):
        list(DataLoader(Samples(), num_workers=2, autotune=True, worker_init_fn=lambda _: fail()))


@pytest.mark.slow
def test_a_generators_next_order_does_not_depend_on_the_workers():
    def orders(most):
        options = {"generator": torch.Generator().manual_seed(0), "max_workers": most, "persistent_workers": True}
        with DataLoader(Rows(100, lambda key: wait() or key), shuffle=True, autotune=True, **options) as loader:
            return [list(map(int, itertools.islice(loader, number))) for number in (92, 5)]

    assert orders(1) == orders(16)


def test_a_state_moves_between_tuned_and_fixed_workers():
    def make(**options):
        seed_all()
        return StatefulDataLoader(Samples(150, always=wait if options.get("autotune") else None), 1, True, **options)

    expected, seen, state = list(make(seeding="sample")), [], None
    for options in (
        {"autotune": True},
        {"autotune": True},
        {"num_workers": 2, "seeding": "sample"},
        {"autotune": True},
    ):
        with make(**options) as loader:
            loader.load_state_dict(state)
            seen += itertools.islice(loader, 40)
            state = through_a_file(loader.state_dict())
    assert_same(seen, expected)


def test_a_stream_is_left_as_it_is(workers, caplog):
    stream = Generated(lambda: (draws() for _ in range(8)))
    assert_same(list(robust(stream, num_workers=workers, autotune=True)), clean_run(stream, num_workers=workers))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("option", [{"autotune": "yes"}, {"max_workers": 0}, {"max_workers": 2.5}])
def test_wrong_values_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        DataLoader(range(4), **option)
