"""Seeded schedules of faults, through the real policy and no process. unit/ runs a share of them, and system/ all."""

import functools
import logging
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from simulation import World
from support import Generated, own_share

from robustloader import DataLoader, TooManyBadSamples, WorkerDied, guarded
from robustloader._faults.blame import DEATHS_WITHOUT_PROGRESS

PASSING = ["kill", "crash", "hang", "memory", "supervisor", "error", "outage", "long outage"]
LASTING = ["error", "none", "crash", "hang"]
TWO_OUTAGES = {3: "long outage", 4: "kill", 7: "outage", 8: "memory", 10: "long outage"}
ONCE_FAILED = [
    (1, 3, 2, {1: "error", 2: "hang"}, {6: "outage"}, [22, 235, 244, 64, 66, 80, 72, 226]),
    (1, 6, 1, {5: "crash"}, TWO_OUTAGES, [181, 83, 29, 46, 19, 66, 87, 72]),
    (1, 3, 1, {0: "none", 1: "error"}, {6: "kill"}, [46, 140, 54, 196, 64, 112, 128, 248]),
    (3, 4, 1, {1: "hang"}, {8: "kill", 9: "hang", 14: "crash", 17: "crash"}, [70, 0, 91, 158, 166, 39, 165, 207]),
    (3, 4, 2, {7: "none", 9: "none"}, {6: "outage", 8: "outage"}, [44, 176, 183, 188, 177, 73, 44, 46]),
]
TWO_FAILED_REPLAYS = (3, 6, 2, {}, {17: "supervisor", 18: "error", 25: "error"}, [119, 219, 171, 51, 36, 224, 180, 7])


class Scheduled:
    """Passing faults come at the given loads, whichever samples those are for."""

    def __init__(self, world, length, passing, lasting):
        self.world, self.clock = world, world.clock
        self.length, self.passing, self.lasting = length, passing, lasting
        self.loads = self.deaths = 0
        self.down_until = -math.inf
        self.struck = Counter()
        self.is_proven = False

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        self.loads += 1
        fault = self.passing.get(self.loads)
        if fault in ("outage", "long outage") and self.is_proven:  # before that, raising is the right answer
            self.down_until = self.clock.now + (0.05 if fault == "outage" else 1.5)
        if self.clock.now < self.down_until:
            self.struck[key, True] += 1
            raise OSError("the storage is down")
        if fault in ("kill", "supervisor"):
            self.deaths += 1
            self.world.kill_supervisor() if fault == "supervisor" else self.world.kill_worker(None)
        if fault in ("crash", "hang", "memory", "error") and key not in self.lasting:
            self.struck[key, fault == "error"] += 1
            if self.struck[key, fault == "error"] == 1:  # twice on one sample is a bad sample
                return self._fail(fault)
        return self._fail(self.lasting[key]) if key in self.lasting else key

    def _fail(self, fault):
        if fault == "error":
            raise ValueError("broken")
        if fault != "none":
            self.deaths += 1
            self.world.kill_worker(fault)


def collate(samples):
    return [int(sample) for sample in samples]


@st.composite
def schedules(draw):
    """Read from one string of bytes, since Hypothesis takes longer over many small draws than the loader does."""
    size, batches, prefetch, bad, passing, *rest = draw(st.binary(min_size=29, max_size=29))
    size, batches = 1 + size % 3, 3 + batches % 4
    lasting = {rest[at] % (size * batches): LASTING[rest[at + 1] % 4] for at in range(0, 2 * (bad % 3), 2)}
    loads = 2 * size * batches
    faults = {1 + rest[at] % loads: PASSING[rest[at + 1] % 8] for at in range(4, 6 + 2 * (passing % 6), 2)}
    return size, batches, 1 + prefetch % 2, lasting, faults, rest[16:]


def run_schedules(monkeypatch, count, check, examples=()):
    """`check` gets a world and a schedule, and says whether the epoch was whole."""
    monkeypatch.setattr(logging.getLogger("robustloader"), "disabled", True)
    monkeypatch.setattr(DataLoader, "check_worker_number_rationality", lambda _: None)
    world, were_whole = World(monkeypatch), []

    @settings(max_examples=count, phases=[Phase.explicit, Phase.generate])  # short enough unshrunk
    @given(schedules())
    def run(schedule):
        were_whole.append(check(world, schedule))

    for schedule in examples:
        run = example(schedule)(run)
    run()
    assert len(were_whole) >= count and sum(were_whole) > 0.95 * count


def run_epoch(loader, samples, outages_after=1):
    """Each batch with its substituted positions, and whether that is all of them."""
    delivered = []
    try:
        for batch in loader:
            delivered.append((batch, loader.health.substituted(len(delivered))))
            samples.is_proven = len(delivered) >= outages_after
    except WorkerDied as error:
        looks_like_a_fork_hazard = "Three different samples" in str(error)  # raised in its turn
        assert samples.deaths >= (3 if looks_like_a_fork_hazard else DEATHS_WITHOUT_PROGRESS)
        return delivered, False
    except TooManyBadSamples:
        raise AssertionError(f"good samples were blamed: {loader.health.quarantine}") from None
    return delivered, True


def check_bad_samples(on_error, workers, world, schedule):
    size, batches, prefetch, lasting, passing, turns = schedule
    world.begin(turns)
    dataset = Scheduled(world, size * batches, passing, lasting)
    options = {"num_workers": workers, "prefetch_factor": prefetch, "on_error": on_error, "max_bad": len(lasting)}
    loader = DataLoader(dataset, size, collate_fn=collate, **options)
    delivered, is_whole = run_epoch(loader, dataset)
    blamed = {record.key: record.reason for record in loader.health.quarantine}
    assert blamed.keys() == lasting.keys() if is_whole else blamed.keys() <= lasting.keys()
    expected = [list(range(size * batch, size * (batch + 1))) for batch in range(batches)]
    if on_error == "skip":
        expected = [good for batch in expected if (good := [key for key in batch if key not in lasting])]
    assert len(delivered) == len(expected) or (not is_whole and len(delivered) < len(expected))
    for (batch, substituted), clean in zip(delivered, expected):
        assert len(batch) == len(clean) and not lasting.keys() & batch
        assert substituted == [at for at, key in enumerate(clean) if key != batch[at]]
        assert substituted == [at for at, key in enumerate(clean) if key in lasting]
    return is_whole


def draws():
    return random.random(), np.random.random(), torch.rand(()).item()


class Drawing(Scheduled):
    def __getitem__(self, key):
        self.clock.sleep(0.02)  # or a stream's search would make hundreds of loads in each outage
        before = draws()  # so that a fault leaves the generators moved
        return super().__getitem__(key), *before


def shuffled_share(samples):
    keys = own_share(range(len(samples)))
    random.shuffle(keys)
    return keys


def stream_of(samples):
    for key in shuffled_share(samples):
        yield samples[key]


DATASETS = {
    "keyed": lambda samples: samples,
    "stream": lambda samples: Generated(lambda: stream_of(samples)),
    "eager stream": lambda samples: Generated(lambda: (samples[key] for key in shuffled_share(samples))),
    "guarded": lambda samples: Generated(lambda: guarded(samples.__getitem__, shuffled_share(samples))),
}


def drawing_epoch(kind, workers, world, size, batches, prefetch=1, passing=None, turns=(0,), outages_after=1):
    world.begin(turns)
    samples = Drawing(world, size * batches, passing or {}, lasting={})
    options = {"num_workers": workers, "prefetch_factor": prefetch, "generator": torch.Generator().manual_seed(7)}
    loader = DataLoader(DATASETS[kind](samples), size, collate_fn=list, max_bad=0, **options)
    delivered, is_whole = run_epoch(loader, samples, outages_after)
    assert not loader.health.quarantine and not any(substituted for _, substituted in delivered)
    return [batch for batch, _ in delivered], is_whole


@functools.lru_cache(maxsize=None)
def clean_epoch(kind, workers, world, size, batches):
    clean, _ = drawing_epoch(kind, workers, world, size, batches)
    keys, *numbers = zip(*(item for batch in clean for item in batch))
    assert sorted(keys) == list(range(size * batches))
    assert all(len(set(drawn)) == len(keys) for drawn in numbers)  # no two workers draw alike
    return clean


def check_passing_faults(kind, workers, world, schedule, early_outages=False):
    """The outage waits until each worker has known good keys. unit/engine/test_schedules.py has earlier ones."""
    size, batches, prefetch, _, passing, turns = schedule
    # Storage that is up only while a known good key is tried can't be told from an unlucky draw.
    later_outages = [load for load, fault in passing.items() if fault.endswith("outage")][1:]
    passing = {load: fault for load, fault in passing.items() if load not in later_outages}
    outages_after = 1 if early_outages else 2 * workers if kind == "guarded" else max(2, workers)
    batches += outages_after - 1
    clean = clean_epoch(kind, workers, world, size, batches)
    delivered, is_whole = drawing_epoch(kind, workers, world, size, batches, prefetch, passing, turns, outages_after)
    assert delivered == (clean if is_whole else clean[: len(delivered)])
    return is_whole


@pytest.mark.timeout(600)
@pytest.mark.parametrize("workers", [1, 3])
class Schedules:
    """A subclass says how many of the 10,000 to run."""

    share = None

    @pytest.mark.parametrize("on_error", ["replace", "skip"])
    def test_no_batch_is_lost_or_doubled_no_good_sample_is_blamed_and_every_schedule_ends(
        self, monkeypatch, on_error, workers
    ):
        check = functools.partial(check_bad_samples, on_error, workers)
        run_schedules(monkeypatch, round(1900 * self.share), check, ONCE_FAILED)

    @pytest.mark.parametrize("kind", ["keyed", "stream", "guarded"])
    def test_passing_faults_leave_the_items_and_random_numbers_of_a_clean_run(self, monkeypatch, kind, workers):
        check = functools.partial(check_passing_faults, kind, workers)
        run_schedules(monkeypatch, round(400 * self.share), check, [TWO_FAILED_REPLAYS])
