"""Storage that fails in a later step, in part, or only for new workers."""

import contextlib
import http.server
import itertools
import math
import mmap
import multiprocessing
import os
import random
import signal
import threading
import time
import urllib.request

import pytest
import torch
from support import (
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    fail,
    flat,
    kill,
    notes_of,
    own_share,
    reasons,
    robust,
    wait_until,
)
from test_outages import through_an_outage
from torch.utils.data import default_collate

from robustloader import DataLoader, TooManyBadSamples, guarded
from robustloader._faults import ladder
from robustloader._observe.loader_state import LoaderState


@pytest.mark.parametrize("form", ["collate_fn", "validate raises", "validate rejects", "a None field"])
@pytest.mark.slow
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


@pytest.mark.parametrize("failures", range(1, 7))
def test_a_folder_that_comes_back_just_after_the_error(failures, tmp_path):
    files, reads = Files(tmp_path), itertools.count(1)

    def load(key):
        if key == 10 and (read := next(reads)) == 1:
            files.take_down([2])
        try:
            return files(key)
        finally:
            if key == 10 and read == failures:
                files.bring_back()

    assert flat(robust(Rows(16, load), batch_size=4)) == list(range(16))


class Files:
    """Four folders of real files."""

    def __init__(self, root):
        self.root = root
        for key in range(400):
            self.path_of(key).parent.mkdir(parents=True, exist_ok=True)
            self.path_of(key).write_text(str(key))

    def path_of(self, key):
        return self.root / str(key % 4) / str(key)

    def __call__(self, key):
        return int(self.path_of(key).read_text())

    def take_down(self, parts):
        for part in parts:
            os.rename(self.root / str(part), self.root / f"{part}.away")

    def bring_back(self):
        for path in list(self.root.glob("*.away")):
            os.rename(path, path.with_suffix(""))


class Server(Files):
    """The same over HTTP, with 503 for a folder that is away."""

    url = None

    def __call__(self, key):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/{key}") as response:
            return int(response.read())

    @contextlib.contextmanager
    def serving(self):
        path_of = self.path_of

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                path = path_of(int(self.path[1:]))
                try:
                    status, body = 200, path.read_bytes()
                except FileNotFoundError:
                    status, body = 404 if path.parent.exists() else 503, b""
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            thread = threading.Thread(target=server.serve_forever, args=[0.01])
            thread.start()
            try:
                yield self
            finally:
                server.shutdown()
                thread.join()


@pytest.fixture(params=["files", "http"])
def storage(request, tmp_path):
    with Server(tmp_path / "data").serving() if request.param == "http" else contextlib.nullcontext() as server:
        yield server or Files(tmp_path / "data")


def augmented(storage, kind="map-style"):
    def load(key):
        return storage(key) + random.random()

    return Rows(400, load) if kind == "map-style" else Generated(lambda: guarded(load, own_share(range(400))))


def epoch_through_an_outage(loader, storage, parts, seconds, step, once=lambda: True):
    """It begins after that many batches, and goes on until `once` holds too."""
    values, timer = [], threading.Timer(seconds, lambda: (wait_until(once), storage.bring_back()))
    try:
        for index, batch in enumerate(itertools.chain([None], loader)):
            values += [] if batch is None else batch.tolist()
            if index == step:
                storage.take_down(parts)
                timer.start()
    finally:
        timer.cancel()
        timer.join()
    storage.bring_back()
    return values


def few_ahead(workers):
    """Or the workers may have loaded the whole epoch before the outage."""
    return {"prefetch_factor": 2} if workers else {}


def outage_cases():
    """One quick case of each sort, and every combination at the full 3 s."""
    for case in itertools.product([range(4), [2]], [0, 1], [0, 6], ["map-style", "guarded"]):
        name = f"{len(case[0])} parts-epoch {case[1]}-step {case[2]}-{case[3]}"
        yield pytest.param(*case, 3, id=f"{name}-3 s", marks=pytest.mark.slow)
        if (len(case[0]) == 4) == (case[1] == 1):
            yield pytest.param(*case, 0.4, id=name)


@pytest.mark.parametrize(("parts", "epoch", "step", "kind", "seconds"), list(outage_cases()))
@pytest.mark.slow_cases
def test_a_short_outage_of_all_or_any_part_leaves_no_trace(parts, epoch, step, kind, seconds, storage, workers):
    options, events = {"batch_size": 16, "num_workers": workers, **few_ahead(workers)}, []
    clean = flat(clean_run(augmented(storage, kind), epochs=1 + epoch, **options))
    loader = robust(augmented(storage, kind), on_event=events.append, **options)
    values = flat(loader) if epoch else []
    assert values + epoch_through_an_outage(loader, storage, parts, seconds, step, lambda: events) == clean
    assert events[0].kind == "outage" and not loader.health.quarantine


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [("map-style", 0), ("map-style", 4), ("guarded", 2)])
def test_a_minutes_outage_of_one_part_costs_a_few_samples(kind, workers, storage):
    options = {"shuffle": kind == "map-style", **few_ahead(workers)}
    loader = robust(augmented(storage, kind), batch_size=8, num_workers=workers, max_bad=None, **options)
    values = epoch_through_an_outage(loader, storage, [2], 60, 3)
    lost = set(range(400)) - set(map(int, values))
    assert len(values) == 400 and lost == reasons(loader).keys() and 0 < len(lost) <= 5 * max(workers, 1)
    assert sorted(map(int, flat(loader))) == list(range(400)) and not loader.health.quarantine


@pytest.mark.slow_cases
def test_a_few_missing_or_corrupt_files_are_not_waited_for(storage, workers):
    storage.path_of(0).unlink(), storage.path_of(77).unlink(), storage.path_of(200).write_text("damaged")
    events = []
    loader = robust(Rows(400, storage), batch_size=16, num_workers=workers, on_event=events.append)
    assert len(flat(loader)) == 400 and reasons(loader).keys() == {0, 77, 200}
    assert "outage" not in {event.kind for event in events}


@pytest.mark.usefixtures("forking")
def test_dead_links_cost_one_recovery_timeout_in_all(workers, monkeypatch):
    monkeypatch.setattr(ladder, "_FIRST_WAIT", 0.2)
    dead, events = set(range(50, 400, 10)), []

    def load(key):
        if key in dead:
            raise ConnectionRefusedError
        return key

    options = {"max_bad": None, "recovery_timeout": 1, "on_event": events.append}
    loader = robust(Rows(400, load), batch_size=8, num_workers=workers, **options)
    list(loader)
    assert 0 < [event.kind for event in events].count("outage") <= 4 * max(workers, 1)
    events.clear()
    dead.add(55)  # new workers know that the time is spent
    assert len(flat(loader)) == 400 and reasons(loader).keys() == dead
    assert "outage" not in {event.kind for event in events}
    dead.discard(50)  # until one of them loads again
    list(loader)
    dead.add(56)
    list(loader)
    assert "outage" in {event.kind for event in events}


def test_an_outage_while_the_files_of_earlier_samples_are_open(tmp_path, workers):
    storage, opened = Files(tmp_path / "data"), {}

    def load(key):
        if key not in opened:
            opened[key] = storage(key)
        return opened[key]

    loader = robust(Rows(400, load), batch_size=8, shuffle=True, num_workers=workers, **few_ahead(workers))
    assert sorted(epoch_through_an_outage(loader, storage, range(4), 0.5, 2)) == list(range(400))


@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.slow
def test_storage_that_is_away_from_the_start_is_waited_for_only_in_a_job_that_has_had_data(
    has_trained, tmp_path, workers, monkeypatch
):
    monkeypatch.setattr(ladder, "_FIRST_WAIT", 0.1)
    monkeypatch.setattr(LoaderState, "any_has_delivered", False)
    storage = Files(tmp_path / "data")
    list(DataLoader(range(has_trained)))
    loader = robust(Rows(400, storage), batch_size=16, num_workers=workers)
    with contextlib.nullcontext() if has_trained else pytest.raises(FileNotFoundError):
        assert epoch_through_an_outage(loader, storage, range(4), 3 if has_trained else 100, 0) == list(range(400))
    assert not loader.health.quarantine


@pytest.mark.slow_cases
def test_part_of_the_storage_that_stays_away_ends_the_run(storage, workers):
    storage.take_down([2])
    with pytest.raises(TooManyBadSamples):
        list(robust(Rows(400, storage), batch_size=8, num_workers=workers, recovery_timeout=0.3))


def test_a_timeout_during_the_wait_loses_nothing(tmp_path):
    storage = Files(tmp_path / "data")
    storage.take_down([2])
    batches = iter(robust(Rows(400, storage), batch_size=8, num_workers=1, max_bad=0, timeout=1))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    storage.bring_back()
    batches._timeout = 0
    assert flat(batches) == list(range(400))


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

    loader = robust(Rows(4000, load), batch_size=4, num_workers=2, recovery_timeout=2)
    with pytest.raises(lmdb.ReadersFullError) as caught:
        for index, _ in enumerate(loader):
            if index == 5:
                wait_until(lambda: readers.value == 2)
                kill(loader.health.worker_pids[1])  # its slot stays taken
    assert "readers or connections" in notes_of(caught.value)
    assert loader.health.restarts < 10 and not reasons(loader)


@pytest.mark.slow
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
