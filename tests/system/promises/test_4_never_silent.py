"""Never silent, never stuck: what can't be repaired raises with its true cause, and a clean run prints nothing.

Checked by reading the log and the errors. A test that is stuck fails at its deadline.
In depth: test_errors.py, test_deadlocks.py, test_checks.py and test_report.py.
"""

import traceback

import pytest
from support import Samples, fail, hang_holding_the_gil, reasons, robust, warnings_in

from robustloader import TooManyBadSamples


def test_a_clean_run_prints_nothing(workers, caplog, capfd):
    assert len(list(robust(Samples(), batch_size=4, num_workers=workers))) == 10
    assert not caplog.records and tuple(capfd.readouterr()) == ("", "")


def test_a_bad_sample_is_named(workers, caplog):
    list(robust(Samples(faults={21: fail}), batch_size=4, num_workers=workers))
    assert "sample 21: ValueError: this sample is broken" in warnings_in(caplog)[0]


def test_a_broken_dataset_raises_its_own_error_with_the_workers_frames():
    with pytest.raises(ValueError, match="this sample is broken") as raised:
        list(robust(Samples(always=fail), batch_size=4, num_workers=2))
    assert "fail" in [frame.name for frame in traceback.extract_tb(raised.tb)]


def test_too_many_bad_samples_end_the_epoch():
    with pytest.raises(TooManyBadSamples, match="this sample is broken"):
        list(robust(Samples(faults=dict.fromkeys([9, 21], fail)), batch_size=4, max_bad=1))


def test_a_hang_ends():
    loader = robust(Samples(faults={21: hang_holding_the_gil}), batch_size=4, num_workers=2, sample_timeout=1)
    assert len(list(loader)) == 10 and reasons(loader) == {21: "hang"}
