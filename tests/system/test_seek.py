"""Seeded mixes of kills, errors, outages and resumes, over every row of the table in _fetch/stream/seek.py."""

import errno
import io
import os
import random
import time

import pytest
import torch
from support import Counter, kill_self, own_share, seed_all
from torch.utils import data

from robustloader import StatefulDataLoader, StreamBroken, guarded

ITEMS, BUFFER, SHARD, SIZE, EPOCHS = 240, 6, 10, 4, 3


class Storage:
    """Faults come at the given reads, whichever items those are for."""

    def __init__(self, folder, faults):
        folder.mkdir()
        self.folder, self.faults, self.reads = folder, faults, Counter(folder / "reads")

    def read(self, key):
        fault, down = self.faults.get(self.reads.bump()), self.folder / "down"
        if fault == "outage":
            down.touch()
        if down.exists() and time.time() < down.stat().st_mtime + 0.2:
            raise OSError(errno.EIO, "the storage is down")
        if fault == "kill":
            (self.folder / f"{os.getpid()}.killed").touch()
            kill_self()
        if fault == "error":
            raise ConnectionResetError("once")
        return key


class Stream(data.IterableDataset):
    def __init__(self, storage):
        self.storage = storage


class Restorable(Stream):
    at = 0

    def __iter__(self):
        for key in own_share(range(ITEMS))[self.at :]:
            item = self.storage.read(key) + random.random()
            self.at += 1
            yield item
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Sampling(Stream):
    def __iter__(self):
        while True:
            yield self.storage.read(random.randrange(ITEMS)) + random.random()


class Seeded(Stream):
    def __iter__(self):
        keys = own_share(range(ITEMS))
        for key in random.sample(keys, len(keys)):
            yield self.storage.read(key) + random.random()


def shuffled_by_the_clock(items):
    rng, buffer = random.Random(), []
    for item in items:
        buffer.append(item)
        if len(buffer) == BUFFER:
            yield buffer.pop(rng.randrange(BUFFER))
    yield from buffer


class BufferedWithState(Restorable):
    def __iter__(self):
        yield from shuffled_by_the_clock(self.in_order())
        self.at = 0

    def in_order(self):
        keys = own_share(range(ITEMS))
        while self.at < len(keys):
            item = self.storage.read(keys[self.at])
            self.at += 1
            yield item


class Guarded(Stream):
    def __iter__(self):
        return shuffled_by_the_clock(guarded(self.shard, own_share(range(0, ITEMS, SHARD)), flatten=True))

    def shard(self, first):
        return map(self.storage.read, range(first, first + SHARD))


class Queue(Stream):
    def __iter__(self):
        taken = Counter(self.storage.folder / "taken")
        while True:
            self.storage.read(None)
            item = taken.bump()
            with open(self.storage.folder / f"{os.getpid()}.took", "a") as log:
                print(item, file=log)
            yield item


class Unseeded(Stream):
    def __iter__(self):
        return shuffled_by_the_clock(map(self.storage.read, own_share(range(ITEMS))))


def run(kind, storage, options, resumes=()):
    """The items of each epoch, how many recoveries were inexact, and whether the loader refused to go on."""
    seed_all()
    is_endless = kind in (Sampling, Queue)
    loader, epochs, inexact, step = StatefulDataLoader(kind(storage), SIZE, **options), [], 0, 0
    try:
        for _ in range(1 if is_endless else EPOCHS):
            epochs.append([])
            batches = iter(loader)
            while (batch := next(batches, None)) is not None and not (is_endless and step == EPOCHS * ITEMS // SIZE):
                epochs[-1] += batch.tolist()
                step += 1
                if step in resumes:
                    torch.save(loader.state_dict(), saved := io.BytesIO())
                    inexact += loader.health.as_dict()["inexact_recoveries"]
                    loader.close()
                    loader = StatefulDataLoader(kind(storage), SIZE, **options)
                    loader.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
                    batches = iter(loader)
    except StreamBroken:
        if kind is not Unseeded:
            raise
        return epochs, inexact, True
    finally:
        loader.close()
    assert not loader.health.quarantine
    return epochs, inexact + loader.health.as_dict()["inexact_recoveries"], False


def schedule(seed, may_resume=True):
    rng = random.Random(seed)
    workers = seed % 3
    options = {"num_workers": workers, "persistent_workers": bool(workers) and rng.random() < 0.7}
    reads = rng.sample(range(60, EPOCHS * ITEMS, 30), rng.randint(1, 4))
    faults = {
        read + rng.randrange(10): rng.choice(["error", "outage", "kill"][: 3 if workers else 2]) for read in reads
    }
    resumes = rng.sample(range(1, EPOCHS * ITEMS // SIZE), rng.randint(0, 2) * may_resume)
    return options, faults, resumes


seeds = pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 15))])


@seeds
@pytest.mark.parametrize("kind", [Restorable, Sampling, Seeded])
@pytest.mark.slow_cases
def test_rows_1_and_2_give_a_clean_runs_items(kind, seed, tmp_path):
    options, faults, resumes = schedule(seed)
    expected = run(kind, Storage(tmp_path / "clean", {}), options)
    assert run(kind, Storage(tmp_path / "faulty", faults), options, resumes) == expected


@seeds
@pytest.mark.parametrize("kind", [BufferedWithState, Guarded])
@pytest.mark.slow_cases
def test_row_3_repeats_nothing_and_counts_what_loses_a_buffer(kind, seed, tmp_path):
    options, faults, resumes = schedule(seed)
    epochs, inexact, _ = run(kind, Storage(tmp_path / "faulty", faults), options, resumes)
    assert all(len(set(items)) == len(items) for items in epochs)
    lost = EPOCHS * ITEMS - sum(map(len, epochs))
    assert lost <= inexact * (2 * BUFFER + SIZE)


@pytest.mark.parametrize("gap", range(1, 24, 2))
@pytest.mark.slow_cases
def test_row_3_goes_on_again_before_its_next_batch(gap, tmp_path):
    epochs, inexact, _ = run(BufferedWithState, Storage(tmp_path / "faulty", {100: "error", 100 + gap: "outage"}), {})
    assert inexact and all(len(set(items)) == len(items) > ITEMS - 5 * BUFFER for items in epochs)


@seeds
def test_row_4_drops_nothing_that_a_live_worker_took_from_a_queue(seed, tmp_path):
    options, faults, _ = schedule(seed, may_resume=False)
    storage = Storage(tmp_path / "faulty", faults)
    (items,), inexact, _ = run(Queue, storage, options)
    assert len(set(items)) == len(items) and inexact
    for log in storage.folder.glob("*.took"):
        were_delivered = [int(item) in set(items) for item in log.read_text().split()]
        assert were_delivered == sorted(were_delivered, reverse=True)  # only what it held at its end is missing
    assert len(list(storage.folder.glob("*.took"))) <= max(1, options["num_workers"]) + list(faults.values()).count(
        "kill"
    )


@seeds
def test_row_5_raises_before_anything_is_repeated(seed, tmp_path):
    options, faults, resumes = schedule(seed)
    epochs, inexact, has_raised = run(Unseeded, Storage(tmp_path / "faulty", faults), options, resumes)
    assert all(len(set(items)) == len(items) for items in epochs) and not inexact
    assert all(len(items) == ITEMS for items in (epochs[:-1] if has_raised else epochs))
