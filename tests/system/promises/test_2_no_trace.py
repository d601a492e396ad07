"""A fault that passes leaves no trace.

Checked by making a real fault once, and comparing every byte with torch's run that had none.
In depth: test_deaths.py, test_outages.py, test_streams.py and test_resume.py.
"""

import pytest
from support import Generated, Samples, assert_same, clean_run, fail, kill_self, own_share, robust, segfault

OPTIONS = {"batch_size": 4, "num_workers": 2}


def as_a_stream(samples):
    return Generated(lambda: (samples[key] for key in own_share(range(len(samples)))))


@pytest.mark.parametrize("fault", [fail, kill_self, segfault])
@pytest.mark.parametrize("form", [lambda samples: samples, as_a_stream], ids=["map-style", "stream"])
def test_a_fault_that_comes_once(counter, form, fault):
    reached = counter()
    loader = robust(form(Samples(faults={21: reached.first(1, fault)})), **OPTIONS)
    assert_same(list(loader), clean_run(form(Samples()), **OPTIONS))
    assert reached.value > 1 and not loader.health.quarantine and not loader.health.as_dict()["inexact_recoveries"]


def test_an_outage_of_all_the_storage(counter):
    loads = counter()

    def read():
        if 20 < loads.bump() <= 32:
            raise OSError(5, "Input/output error")

    loader = robust(Samples(always=read), **OPTIONS)
    assert_same(list(loader), clean_run(Samples(), **OPTIONS))
    assert loads.value >= 52 and not loader.health.quarantine
