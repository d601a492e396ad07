"""Storage that fails for every sample."""

import itertools
import time

import pytest
from support import (
    HAS_GETITEMS,
    NONE,
    Generated,
    Samples,
    assert_same,
    clean_run,
    down_while,
    fail,
    notes_of,
    outage_ending_after,
    own_share,
    reasons,
    robust,
)
from test_streams import Sampler

from robustloader import guarded


class Together(Samples):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


KINDS = {
    "map": lambda read: Samples(120, always=read),
    "getitems": lambda read: Together(120, always=read),
    "ordered stream": lambda read: Generated(lambda: (Samples(always=read)[key] for key in own_share(range(120)))),
    "guarded": lambda read: Generated(lambda: guarded(Samples(always=read).__getitem__, own_share(range(120)))),
    "random sampler": lambda read: Sampler(Samples(120, always=read)),
}


def through_an_outage(loader, flag, seconds):
    batches = []
    with outage_ending_after(flag, seconds):
        for batch in itertools.islice(loader, 30):
            batches.append(batch)
            if len(batches) == 5:
                flag.touch()
    return batches


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_outage_changes_no_batch(kind, workers, tmp_path, caplog):
    if kind == "getitems" and not HAS_GETITEMS:
        pytest.skip("this torch doesn't call __getitems__")
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": workers}
    expected = list(itertools.islice(robust(KINDS[kind](None), on_error="raise", **options), 30))
    loader = robust(KINDS[kind](down_while(flag)), max_bad=0, **options)
    assert_same(through_an_outage(loader, flag, 1.5), expected)
    assert not loader.health.quarantine
    assert "the storage or the worker is at fault" in caplog.text


@pytest.mark.parametrize("kind", ["map", "ordered stream", "guarded", "random sampler"])
def test_an_outage_that_lasts_raises_the_error(kind, workers, tmp_path):
    flag = tmp_path / "down"
    loader = robust(KINDS[kind](down_while(flag)), batch_size=4, num_workers=workers, recovery_timeout=1)
    with pytest.raises(OSError, match="Input/output error") as caught:
        through_an_outage(loader, flag, 100)
    assert "1 s (recovery_timeout)" in notes_of(caught.value)
    assert not loader.health.quarantine


@pytest.mark.parametrize("symptom", ["none", "stall"])
def test_an_outage_that_does_not_raise(symptom, tmp_path):
    flag = tmp_path / "down"

    def read():
        while symptom == "stall" and flag.exists():
            time.sleep(0.01)
        return NONE if symptom == "none" and flag.exists() else None

    options = {"batch_size": 4, "num_workers": 2}
    loader = robust(Samples(120, always=read), sample_timeout=0.7, max_bad=0, **options)
    assert_same(through_an_outage(loader, flag, 4.5 if symptom == "stall" else 1), clean_run(Samples(120), **options))
    assert not loader.health.quarantine


def test_an_outage_at_the_start_of_a_later_epoch(workers, tmp_path):
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": workers, "shuffle": True}
    read = down_while(flag)
    expected = clean_run(Samples(), epochs=2, **options)
    loader = robust(Samples(always=read), retries=0, **options)
    batches = list(loader)
    flag.touch()
    with outage_ending_after(flag, 1):
        batches += loader
    assert_same(batches, expected)


def test_worker_init_fn_may_need_the_storage_too(tmp_path):
    flag, options = tmp_path / "down", {"batch_size": 4, "num_workers": 2}
    read = down_while(flag)
    loader = robust(Samples(120, always=read), worker_init_fn=lambda _: read(), **options)
    assert_same(through_an_outage(loader, flag, 1), clean_run(Samples(120), **options))


def test_a_bad_sample_is_still_found_after_an_outage(workers, tmp_path):
    flag = tmp_path / "down"
    loader = robust(Samples(120, {41: fail}, always=down_while(flag)), batch_size=4, num_workers=workers)
    assert len(through_an_outage(loader, flag, 0.5)) == 30 and reasons(loader) == {41: "error"}
