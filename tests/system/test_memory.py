"""Budgets, leaks and OOM kills. Every worker here runs under a cap on its address space."""

import collections
import gc
import itertools
import logging
import multiprocessing
import os
import resource
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    GIB,
    MIB,
    V2_MOUNT,
    Rows,
    Samples,
    assert_same,
    clean_run,
    fail,
    flat,
    keys_of,
    kill_self,
    lay_out,
    reasons,
    robust,
)
from test_streams import Sampler, Stateful
from torch.utils.data import get_worker_info

from robustloader import LoaderError, WorkerDied
from robustloader._faults import quarantine
from robustloader._platform.memory import anonymous_bytes
from robustloader._processes.memory import watch

hoard = []


def cap(_):
    limit = psutil.Process().memory_info().vms + 2 * GIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


OPTIONS = {"batch_size": 4, "num_workers": 2, "worker_init_fn": cap}


def leak(size=8 * MIB):
    hoard.append(np.ones(size, np.uint8))


def allocate_for_ever():
    while True:
        leak(MIB)
        time.sleep(0.001)


def kinds_of(events):
    return [event.kind for event in events]


@pytest.mark.parametrize("kind", [Samples, lambda *args, **faults: Stateful(Samples(*args, **faults))])
@pytest.mark.parametrize("batch_size", [4, 12])
@pytest.mark.slow_cases
def test_a_leak_is_recycled_away_without_a_trace(kind, batch_size):
    options, events = {**OPTIONS, "batch_size": batch_size}, []
    size = 8 * MIB if kind is Samples else 4 * MIB  # a stream leaks again in the items that check its state
    loader = robust(kind(240, always=lambda: leak(size)), memory_budget="400MiB", on_event=events.append, **options)
    assert_same(list(loader), clean_run(kind(240), **options))
    assert set(kinds_of(events)) - {"memory", "stream"} == {"recycle", "summary"}
    assert loader.health.restarts >= 2 and not loader.health.quarantine


@pytest.mark.usefixtures("forking")
def test_inherited_and_mapped_data_cause_no_recycling(tmp_path):
    inherited = np.ones((100, 3 * MIB), np.uint8)
    mapped = np.memmap(tmp_path / "data", np.uint8, "w+", shape=inherited.shape)
    mapped[:] = 1

    class Rows(Samples):
        def __getitem__(self, key):
            return int(inherited[key, ::4096].sum() + mapped[key, ::4096].sum())

    loader = robust(Rows(100), memory_budget="100MiB", **OPTIONS)
    assert len(list(loader)) == 25 and loader.health.restarts == 0


@pytest.mark.usefixtures("forking")
def test_inherited_data_counts_once_it_is_copied():
    inherited = np.ones((100, 3 * MIB), np.uint8)

    class Rows(Samples):
        def __getitem__(self, key):
            inherited[key] = 2
            time.sleep(0.02)
            return key

    loader = robust(Rows(100), memory_budget="120MiB", **OPTIONS)
    assert len(list(loader)) == 25 and loader.health.restarts >= 1


@pytest.mark.slow
def test_a_sample_that_allocates_without_end():
    loader = robust(Samples(24, {13: allocate_for_ever}), memory_budget="300MiB", **OPTIONS)
    assert keys_of(loader)[3] == [12, 12, 14, 15]
    (record,) = loader.health.quarantine
    assert (record.key, record.reason) == (13, "memory") and "in allocate_for_ever" in record.traceback


@pytest.mark.parametrize("when", ["starting", "first sample", "every sample"])
def test_new_workers_that_alone_exceed_the_budget(when):
    def load_table():
        return None if hoard and when != "every sample" else leak(70 * MIB)

    options = {**OPTIONS, "worker_init_fn": lambda _: (cap(_), when == "starting" and load_table())}
    loader = robust(Samples(400, always=load_table), memory_budget="120MiB", **options)
    with pytest.raises(LoaderError, match="memory_budget is 120 MiB"):
        list(loader)
    assert not loader.health.quarantine


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sample_that_takes_what_a_good_one_took_is_not_blamed(workers):
    """The room runs out in the only worker's second sample, or in the first of a worker that comes late."""
    first_is_done, events = multiprocessing.Event(), []

    def grow_slowly():
        if get_worker_info().id:
            first_is_done.wait()
        if hoard and workers == 2:
            return first_is_done.set()
        for _ in range(35):
            leak(2 * MIB)
            time.sleep(0.003)

    options = {**OPTIONS, "num_workers": workers, "on_event": events.append}
    loader = robust(Samples(400, always=grow_slowly), memory_budget="120MiB", **options)
    with pytest.raises(LoaderError, match="memory_budget is 120 MiB, but new workers need"):
        list(loader)
    assert not loader.health.quarantine and "restart" not in kinds_of(events)


def test_what_worker_init_fn_keeps_is_no_excuse_for_a_sample():
    def hold_too_much():
        block = [np.ones(10 * MIB, np.uint8) for _ in range(22) if not time.sleep(0.01)]
        time.sleep(1)
        del block

    options = {**OPTIONS, "num_workers": 1, "worker_init_fn": lambda _: (cap(_), leak(200 * MIB))}
    loader = robust(Samples(8, {2: hold_too_much}), memory_budget="330MiB", **options)
    assert len(list(loader)) == 2 and reasons(loader) == {2: "memory"}


@pytest.mark.usefixtures("forking")
def test_free_memory_in_the_trainers_heap_hides_none_of_a_workers():
    """A worker inherits those pages. It copies them as it allocates, or drops them as it trims."""
    kept = [bytes(range(256)) * 256 for _ in range(4000)][::1500]
    loader = robust(Samples(40, always=lambda: None if hoard else leak(70 * MIB)), memory_budget="120MiB", **OPTIONS)
    with pytest.raises(LoaderError, match="memory_budget is 120 MiB"):
        list(loader)
    del kept


@pytest.mark.slow
def test_when_no_sample_fits_the_budget_is_named():
    loader = robust(Samples(always=allocate_for_ever), memory_budget="100MiB", **OPTIONS)
    with pytest.raises(LoaderError, match="memory_budget") as caught:
        list(loader)
    assert "spawn" not in str(caught.value) and not loader.health.quarantine


class Container:
    """A cgroup v2 tree with a 1 GiB limit, whose usage follows a worker's real memory."""

    def __init__(self, root):
        self.root, self.others = root, 0
        self.write({"proc/self/cgroup": "0::/", "proc/self/mountinfo": V2_MOUNT, "sys/fs/cgroup/memory.max": GIB})
        self.write({"sys/fs/cgroup/memory.events": "oom_kill 0"})
        self.charge()

    def write(self, files):
        lay_out(self.root, files)

    def charge(self, *_):
        self.write({"sys/fs/cgroup/memory.current": self.others + sum(each.nbytes for each in hoard)})

    def leak(self, size=4 * MIB, pause=0.04):
        leak(size)
        self.charge()
        time.sleep(pause)

    def oom_kill(self, file="sys/fs/cgroup/memory.events"):
        self.write({file: f"oom_kill {int((self.root / file).read_text().split()[1]) + 1}"})
        kill_self()

    @property
    def options(self):
        return {"batch_size": 4, "num_workers": 1, "worker_init_fn": lambda _: (cap(_), self.charge())}


@pytest.fixture
def container(tmp_path, monkeypatch, forking):
    monkeypatch.setattr(watch, "SYSTEM_ROOT", str(tmp_path))
    return Container(tmp_path)


@pytest.mark.parametrize("is_killed_as_a_group", [0, 1])
def test_workers_are_the_kernels_first_choice_unless_the_job_would_die_too(is_killed_as_a_group, container):
    container.write({"sys/fs/cgroup/memory.oom.group": is_killed_as_a_group})
    with robust(Samples(), persistent_workers=True, **OPTIONS) as loader:
        list(loader)
        pids = [*loader.health.worker_pids, loader.health.supervisor_pid, os.getpid()]
        *workers, supervisor, trainer = (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in pids)
    assert workers == [trainer if is_killed_as_a_group else 1000] * 2 and supervisor == trainer


def test_health_gives_the_workers_memory_without_the_slow_count(program):
    source = """
        from support import *

        def fill(_):
            globals()["table"] = np.ones(100 << 20, np.uint8)

        if __name__ == "__main__":
            opened = []
            sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
            with robust(Samples(), num_workers=2, worker_init_fn=fill, persistent_workers=True) as loader:
                list(loader)
                wait_until(lambda: 200 << 20 <= loader.health.as_dict()["worker_memory_bytes"] < 260 << 20)
            assert opened and not [path for path in opened if "smaps" in path]
    """
    program(source).succeed()


@pytest.mark.parametrize("file", ["memory.max", "memory.high"])
@pytest.mark.slow
def test_auto_warns_early_and_recycles_at_the_brink(file, container):
    container.write({"sys/fs/cgroup/memory.max": "max", f"sys/fs/cgroup/{file}": GIB})
    container.others, events = 400 * MIB, []
    loader = robust(Samples(160, always=container.leak), on_event=events.append, **container.options)
    assert_same(list(loader), clean_run(Samples(160), batch_size=4, num_workers=1))
    assert kinds_of(events)[0] == "memory" and "recycle" in kinds_of(events)
    assert "MiB a second" in events[0].message and "(1 GiB) will be reached in" in events[0].message
    assert loader.health.restarts <= 2


def test_auto_does_not_wait_for_the_end_of_a_long_batch(container):
    def load(key):
        if key == 0 or (hoard and key >= 400):  # only the first process leaks
            container.leak(MIB)
        if key == 799 and hoard:
            container.oom_kill()
        return key

    container.others, events = 1000 * MIB, []
    loader = robust(Rows(800, load), on_event=events.append, **{**container.options, "batch_size": 400})
    assert flat(loader) == list(range(800)) and "recycle" in kinds_of(events) and loader.health.restarts == 1
    assert not any("OOM killer" in event.message for event in events)


def test_auto_takes_no_jump_in_a_workers_size_for_fast_growth_unless_the_room_falls_too(container):
    """Copied pages are counted only now and then, long after the cgroup was charged for them."""
    container.others = 700 * MIB
    dataset = Samples(48, {24: lambda: leak(100 * MIB)}, always=lambda: time.sleep(0.04))
    loader = robust(dataset, **container.options)
    assert len(list(loader)) == 12 and loader.health.restarts == 0


@pytest.mark.parametrize("why", ["wouldn't help", "could lose its state", None])
@pytest.mark.slow_cases
def test_auto_does_not_always_recycle_at_the_brink(why, container, caplog):
    container.others = 1000 * MIB
    container.charge()
    samples = Samples(40, always=lambda: container.leak(1 if why == "wouldn't help" else 4 * MIB))
    dataset = Stateful(samples) if why == "could lose its state" else samples
    loader = robust(dataset, memory_budget=why and "auto", **container.options)
    assert len(list(loader)) == 10 and loader.health.restarts == 0
    assert why in caplog.text if why else not caplog.text


@pytest.mark.slow
def test_auto_stops_a_sample_that_is_running_away(container):
    def run_away():
        while True:
            container.leak(pause=0.02)

    container.others = 300 * MIB
    loader = robust(Samples(12, {6: run_away}), **container.options)
    assert len(list(loader)) == 3 and reasons(loader) == {6: "memory"}


@pytest.mark.slow
def test_an_oom_kill_is_explained_and_two_convict(container, caplog):
    container.write({"sys/fs/cgroup/memory.high": 900 * MIB})  # tighter, but not what kills

    def grow_and_be_killed():
        leak(100 * MIB)
        time.sleep(0.6)  # two of the supervisor's looks
        container.oom_kill()

    loader = robust(Samples(12, {6: grow_and_be_killed}), **container.options)
    assert len(list(loader)) == 3 and reasons(loader) == {6: "memory"}
    message = caplog.records[0].getMessage()
    assert "killed by the kernel's OOM killer" in message and "cgroup" in message and "(1 GiB)" in message
    assert float(message.split(" to ")[1].split(" MiB")[0]) >= 100


@pytest.mark.parametrize("evidence", ["none", "host", "nothing counted"])
def test_a_sigkill_whose_cause_cannot_be_proved(evidence, container):
    if evidence != "none":
        (container.root / "sys/fs/cgroup/memory.events").unlink()
    if evidence == "host":
        container.write({"proc/vmstat": "oom_kill 5"})
    die = (lambda: container.oom_kill("proc/vmstat")) if evidence == "host" else kill_self
    loader = robust(Samples(12, {6: die}), **container.options)
    with pytest.raises(WorkerDied, match="The sender is unknown") as caught:
        list(loader)
    assert ("probably" in str(caught.value)) == (evidence == "host") and not loader.health.quarantine
    assert "from 0 " not in str(caught.value)


@pytest.mark.parametrize("kind", ["map", "stream"])
@pytest.mark.usefixtures("forking")
@pytest.mark.slow
def test_the_trainer_and_the_supervisor_keep_nothing_for_each_batch(kind, monkeypatch):
    """One key in 50 is bad, so there are events too."""
    monkeypatch.setattr(quarantine, "_MOST_POSITIONS", 20)
    monkeypatch.setattr("robustloader._fetch.stream_history._EARLY_FINGERPRINTS", 100)
    monkeypatch.setattr("robustloader._fetch.stream_history._RECENT_FINGERPRINTS", 10)
    monkeypatch.setattr("robustloader._observe.loader_state._MOST_SUBSTITUTIONS", 20)
    monkeypatch.setattr("robustloader._observe.loader_state._MOST_BATCHES_KEPT", 20)
    monkeypatch.setattr(logging.getLogger("robustloader"), "disabled", True)  # pytest keeps the records
    samples = Samples(50, {7: fail})
    options = {"sampler": itertools.cycle(range(50))} if kind == "map" else {}
    kinds = collections.Counter()
    options["on_event"] = lambda event: kinds.update([event.kind])
    with robust(samples if kind == "map" else Sampler(samples), max_bad=None, **options, **OPTIONS) as loader:
        batches, sizes = iter(loader), []
        tracemalloc.start()
        try:
            for number in (500, 5000):
                assert sum(1 for _ in itertools.islice(batches, number)) == number
                gc.collect()
                sizes.append((tracemalloc.get_traced_memory()[0], anonymous_bytes(loader.health.supervisor_pid)))
        finally:
            tracemalloc.stop()
    assert (loader.health.as_dict()["substituted"] if kind == "map" else kinds["resample"] + kinds["quarantine"]) > 300
    assert sizes[1][0] - sizes[0][0] < 80_000 and sizes[1][1] - sizes[0][1] < MIB


def test_what_a_new_worker_needs_is_not_taken_for_a_runaway():
    def load_table_and_leak():
        leak(2 * MIB if hoard else 150 * MIB)

    events = []
    loader = robust(Samples(200, always=load_table_and_leak), memory_budget="400MiB", on_event=events.append, **OPTIONS)
    assert len(list(loader)) == 50 and set(kinds_of(events)) == {"recycle", "summary"}
