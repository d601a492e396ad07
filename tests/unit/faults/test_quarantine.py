"""Finding quarantined keys, and when they are tried again."""

import copy

import numpy as np
import pytest

from robustloader._faults.quarantine import QuarantineList
from robustloader._faults.records import Failure


def test_when_a_quarantined_sample_is_due():
    quarantine = QuarantineList()
    for key, reason in enumerate(["error", "hang"]):
        quarantine.admit(key, Failure(reason, "", "", "", None), epoch=1, now=0)
    due = [
        quarantine.screen([0, 1, 0, 2], epoch, now)[1] for epoch, now in [(1, 1), (2, 2), (2, 3), (2, 602), (2, 603)]
    ]
    assert due == [set(), {0}, set(), {0}, set()]
    assert set(quarantine.screen([0, 1, 0, 2], 3, 604)[0]) == {1, 2}


@pytest.mark.parametrize("bad", [7, "seven", (7, 8), [7, 8], {"key": 7}, np.int64(7), np.array([7, 8])], ids=repr)
def test_a_quarantined_key_of_any_kind_is_found_among_plain_ones(bad):
    quarantine = QuarantineList()
    quarantine.admit(bad, Failure("hang", "", "", "", None), epoch=1, now=0)
    assert list(quarantine.screen([1, "two", copy.deepcopy(bad)], 1, 0)[0]) == [2]
    assert quarantine.screen([1, "two", [3]], 1, 0) == quarantine.screen([1, "two"], 1, 0) == ({}, set())
