"""A bad sample costs that sample only.

Checked by spoiling one sample for good: every other key arrives in its place, and each batch keeps its size, which is
what keeps DDP ranks in step. In depth: test_bad_samples.py, test_verdicts.py, test_guarded.py and test_distributed.py.
"""

import pytest
from support import Samples, fail, give_none, keys_of, reasons, robust, segfault


@pytest.mark.parametrize(("fault", "reason"), [(fail, "error"), (give_none, "none"), (segfault, "crash")])
def test_it_is_replaced_and_no_other_is_touched(fault, reason):
    loader = robust(Samples(faults={21: fault}), batch_size=4, num_workers=2)
    expected = [list(range(first, first + 4)) for first in range(0, 40, 4)]
    expected[5] = [20, 20, 22, 23]
    assert keys_of(loader) == expected
    assert reasons(loader) == {21: reason} and loader.health.substituted(5) == [1]


def test_it_comes_back_once_it_is_repaired(tmp_path, workers):
    repaired = tmp_path / "repaired"
    dataset = Samples(faults={21: lambda: None if repaired.exists() else fail()})
    loader = robust(dataset, batch_size=4, num_workers=workers)
    assert keys_of(loader)[5] == [20, 20, 22, 23]
    repaired.touch()
    assert keys_of(loader)[5] == [20, 21, 22, 23] and not loader.health.quarantine
