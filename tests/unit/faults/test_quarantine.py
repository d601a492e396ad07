"""Finding quarantined keys, and when they are tried again."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

from robustloader._faults.quarantine import QuarantineList
from robustloader._faults.records import Failure


@pytest.mark.parametrize(
    ("reason", "has_workers", "accepted", "tries"),
    [
        ("error", True, False, [2, 602, 604]),
        ("error", False, False, [2, 602, 604]),
        *((reason, True, False, [2, 604]) for reason in ("crash", "hang", "memory")),
        *((reason, False, False, []) for reason in ("crash", "hang", "memory")),
        ("error", True, True, []),
        ("crash", True, True, []),
    ],
)
def test_when_a_quarantined_sample_is_due(reason, has_workers, accepted, tries):
    quarantine = QuarantineList()
    quarantine.admit(0, Failure(reason, "", "", "", None), epoch=1, now=0)
    quarantine.accept(0, accepted)
    for epoch, now in [(1, 1), (2, 2), (2, 3), (2, 602), (2, 603), (3, 604)]:
        avoid, once = quarantine.screen([0, 1, 0], epoch, now, has_workers)
        assert (set(avoid), once) == (({2}, {0}) if now in tries else ({0, 2}, set()))


FRAMES = "Traceback (most recent call last):\n" + '  File "data.py", line 7, in load\n    open(path)\n' * 100


@pytest.mark.parametrize(
    "traceback", ["", "\n\n", "  a\n  b", FRAMES, f"{FRAMES}OSError: 1\n\nDuring:\n{FRAMES}Error\n"]
)
def test_a_traceback_comes_back_whole(traceback):
    quarantine = QuarantineList()
    quarantine.admit(0, Failure("error", "", traceback, "", None), epoch=1, now=0)
    assert [record.traceback for record in pickle.loads(pickle.dumps(quarantine))] == [traceback]


def test_samples_that_fail_alike_do_not_each_keep_the_frames():
    quarantine = QuarantineList()
    tracemalloc.start()
    try:
        for key in range(2000):
            quarantine.admit(key, Failure("error", f"Error: {key}", f"{FRAMES}Error: {key}\n", "", None), 1, 0)
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size / 2000 < 1000 < len(FRAMES)


@pytest.mark.parametrize("bad", [7, "seven", (7, 8), [7, 8], {"key": 7}, np.int64(7), np.array([7, 8])], ids=repr)
def test_a_quarantined_key_of_any_kind_is_found_among_plain_ones(bad):
    quarantine = QuarantineList()
    quarantine.admit(bad, Failure("hang", "", "", "", None), epoch=1, now=0)
    assert list(quarantine.screen([1, "two", copy.deepcopy(bad)], 1, 0, True)[0]) == [2]
    assert quarantine.screen([1, "two", [3]], 1, 0, True) == quarantine.screen([1, "two"], 1, 0, True) == ({}, set())
