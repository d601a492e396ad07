"""10,000 seeded schedules of faults, through the real policy and no process."""

import logging
import math
from collections import Counter

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from simulation import Die, World

from robustloader import DataLoader, TooManyBadSamples, WorkerDied
from robustloader._core.blame import DEATHS_WITHOUT_PROGRESS

SCHEDULES_EACH = 2500
PASSING = ["kill", "crash", "hang", "memory", "supervisor", "error", "outage", "long outage"]
LASTING = ["error", "none", "crash", "hang"]
TWO_OUTAGES = {3: "long outage", 4: "kill", 7: "outage", 8: "memory", 10: "long outage"}


class Scheduled:
    """Passing faults come at the given loads, whichever samples those are for."""

    def __init__(self, clock, length, passing, lasting):
        self.clock, self.length, self.passing, self.lasting = clock, length, passing, lasting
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
            raise Die(None, fault == "supervisor")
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
            raise Die(fault)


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


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.timeout(600)
def test_no_batch_is_lost_or_doubled_no_good_sample_is_blamed_and_every_schedule_ends(monkeypatch, on_error, workers):
    monkeypatch.setattr(logging.getLogger("robustloader"), "disabled", True)
    monkeypatch.setattr(DataLoader, "check_worker_number_rationality", lambda _: None)
    world, endings = World(monkeypatch), Counter()

    @settings(max_examples=SCHEDULES_EACH, phases=[Phase.explicit, Phase.generate])  # short enough unshrunk
    @example((1, 3, 2, {1: "error", 2: "hang"}, {6: "outage"}, [22, 235, 244, 64, 66, 80, 72, 226]))
    @example((1, 6, 1, {5: "crash"}, TWO_OUTAGES, [181, 83, 29, 46, 19, 66, 87, 72]))
    @example((1, 3, 1, {0: "none", 1: "error"}, {6: "kill"}, [46, 140, 54, 196, 64, 112, 128, 248]))
    @given(schedules())
    def check(schedule):
        size, batches, prefetch, lasting, passing, world.turns = schedule
        world.steps = 0
        dataset = Scheduled(world.clock, size * batches, passing, lasting)
        options = {"num_workers": workers, "prefetch_factor": prefetch, "on_error": on_error, "max_bad": len(lasting)}
        loader, delivered = DataLoader(dataset, size, collate_fn=collate, **options), []
        try:
            for batch in loader:
                delivered.append((batch, loader.health.substituted(len(delivered))))
                dataset.is_proven = True
        except WorkerDied as error:
            looks_like_a_fork_hazard = "Three different samples" in str(error)  # raised in its turn
            assert dataset.deaths >= (3 if looks_like_a_fork_hazard else DEATHS_WITHOUT_PROGRESS)
            ending = "gave up"
        except TooManyBadSamples:
            raise AssertionError(f"good samples were blamed: {loader.health.quarantine}") from None
        else:
            ending = "whole"
        endings[ending] += 1
        blamed = {record.key: record.reason for record in loader.health.quarantine}
        assert blamed.keys() == lasting.keys() if ending == "whole" else blamed.keys() <= lasting.keys()
        expected = [list(range(size * batch, size * (batch + 1))) for batch in range(batches)]
        if on_error == "skip":
            expected = [good for batch in expected if (good := [key for key in batch if key not in lasting])]
        assert len(delivered) == len(expected) or (ending == "gave up" and len(delivered) < len(expected))
        for (batch, substituted), clean in zip(delivered, expected):
            assert len(batch) == len(clean) and not lasting.keys() & batch
            assert substituted == [at for at, key in enumerate(clean) if key != batch[at]]
            assert substituted == [at for at, key in enumerate(clean) if key in lasting]

    check()
    assert sum(endings.values()) >= SCHEDULES_EACH and endings["whole"] > 0.95 * SCHEDULES_EACH
