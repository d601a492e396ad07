"""Failures that are the random draw's fault, and not the sample's."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from support import (
    HAS_GETITEMS,
    Counter,
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    fail,
    flat,
    give_none,
    hang_holding_the_gil,
    own_share,
    reasons,
    robust,
    segfault,
    warnings_in,
    with_kills,
)
from torch.utils.data import default_collate

from robustloader import TooManyBadSamples, guarded

# Not the bound methods themselves: pickling one for a spawned worker would copy its generator.
GENERATORS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(1).item(),
}


class Together(Rows):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


def unlucky(rate, fault=fail, draw=GENERATORS["random"]):
    return lambda key: fault() if draw() < rate else key


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("rate", [0.03, 0.5])
@pytest.mark.slow
def test_an_error_blames_no_sample_and_is_logged_once(generator, rate, workers, caplog):
    dataset = Rows(600, unlucky(rate, draw=GENERATORS[generator]))
    loader = robust(dataset, batch_size=20, num_workers=workers, max_bad=0)
    assert flat(loader) == list(range(600)) and not loader.health.quarantine
    first, *counts, summary = warnings_in(caplog)
    assert "drawn again" in first and len(counts) <= 2
    assert "random draws failed" in summary and "% of 600 samples" in summary


@pytest.mark.parametrize("step", ["None", "validate", "shape", "collate_fn", "__getitems__", "guarded"])
@pytest.mark.slow_cases
def test_in_any_step(step, workers):
    if step == "__getitems__" and not HAS_GETITEMS:
        pytest.skip("this torch doesn't call __getitems__")
    dataset, options = {
        "None": (Rows(200, unlucky(0.05, lambda: None)), {}),
        "validate": (Rows(200, unlucky(0.05, lambda: -1)), {"validate": lambda sample: sample >= 0}),
        "shape": (Rows(200, lambda key: torch.full([2] if random.random() < 0.03 else [], key)), {}),
        "collate_fn": (range(200), {"collate_fn": lambda keys: unlucky(0.3)(default_collate(keys))}),
        "__getitems__": (Together(200, unlucky(0.05)), {}),
        "guarded": (Generated(lambda: guarded(unlucky(0.05), own_share(range(200)))), {}),
    }[step]
    events = []
    loader = robust(dataset, batch_size=10, num_workers=workers, max_bad=0, on_event=events.append, **options)
    assert sorted(flat(loader)) == list(range(200)) and not loader.health.quarantine
    assert {event.kind for event in events} == {"redraw", "summary"}


@pytest.mark.parametrize("step", ["__getitem__", "collate_fn", "guarded", "hang"])
@pytest.mark.slow
def test_a_draw_that_kills_the_worker(step):
    def load(key):
        return unlucky(0.05, hang_holding_the_gil if step == "hang" else segfault)(key)

    dataset = {"collate_fn": range(120), "guarded": Generated(lambda: guarded(load, range(120)))}.get(step)
    collate = (lambda keys: unlucky(0.15, segfault)(default_collate(keys))) if step == "collate_fn" else None
    timeout = 0.7 if step == "hang" else "auto"
    loader = robust(
        dataset or Rows(120, load), batch_size=6, num_workers=1, max_bad=0, collate_fn=collate, sample_timeout=timeout
    )
    assert flat(loader) == list(range(120)) and not loader.health.quarantine
    assert "random draw" in str(loader.health)


@pytest.mark.slow
def test_a_draw_that_hangs_and_then_an_outage_in_the_same_batch(tmp_path):
    first_draw, down = tmp_path / "draw", tmp_path / "down"

    def load(key):
        draw = str(random.random())
        if key == 7 and not first_draw.exists():
            first_draw.write_text(draw)
        if key == 10 and not down.exists():
            down.touch()
        if (key == 7 and draw == first_draw.read_text()) or (down.exists() and time.time() < down.stat().st_mtime + 3):
            hang_holding_the_gil()
        return key

    loader = robust(Rows(18, load), batch_size=6, num_workers=1, sample_timeout=0.7, recovery_timeout=15)
    assert flat(loader) == list(range(18)) and not loader.health.quarantine


# A generator retries only outages once it has needed a new draw, since each retry costs a replay.
@pytest.mark.parametrize("fault", [segfault, fail])
@pytest.mark.parametrize(
    ("kind", "error"),
    [*itertools.product(["map-style", "guarded"], [ConnectionError, ValueError]), ("generator", ConnectionError)],
)
@pytest.mark.slow_cases
def test_a_fault_that_passes_during_a_new_draw_leaves_no_trace(fault, kind, error, tmp_path):
    def run(failures):
        first_draw, tries = tmp_path / f"draw-{failures}", Counter(tmp_path / f"tries-{failures}")

        def load(key):
            draw = random.random()
            if key == 9 and not first_draw.exists():
                first_draw.write_text(str(draw))
            if key == 9 and str(draw) == first_draw.read_text():
                fault()
            if key == 9 and tries.bump() <= failures:
                raise error("not just now")
            return key, draw

        streams = {"guarded": lambda: guarded(load, range(16)), "generator": lambda: (load(key) for key in range(16))}
        dataset = Generated(streams[kind]) if kind in streams else Rows(16, load)
        events = []
        loader = robust(dataset, batch_size=4, num_workers=1, on_event=events.append)
        batches = list(loader)
        assert not loader.health.quarantine and tries.value > failures
        return batches, sum(event.kind == "redraw" for event in events)

    assert_same(run(6 if error is ConnectionError else 2), run(0))


@pytest.mark.parametrize("faults", [(fail, fail, fail), (segfault, segfault, fail, fail)], ids=["errors", "crashes"])
@pytest.mark.slow_cases
def test_several_unlucky_draws_with_passing_errors_between_them(faults, tmp_path):
    reads, draws = Counter(tmp_path / "reads"), tmp_path / "draws"
    draws.touch()

    def load(key):
        if key == 9 and len(draws.read_text().split()) == 2 and reads.bump() <= 2:
            raise OSError("not just now")
        draw, seen = str(random.random()), draws.read_text().split()
        if key == 9 and draw not in seen:
            draws.write_text(" ".join(seen := [*seen, draw]))
        if key == 9 and seen.index(draw) < len(faults):
            faults[seen.index(draw)]()
        return key

    loader = robust(Rows(16, load), batch_size=4, num_workers=1)
    assert flat(loader) == list(range(16)) and not loader.health.quarantine and reads.value >= 3


@pytest.mark.parametrize("bad", [None, 42])
def test_a_collate_fn_whose_draws_fail_for_a_few_samples(bad, workers):
    def collate(keys):
        return default_collate([unlucky(1 if key == bad else 0.5 * (key % 8 == 1))(key) for key in keys])

    loader = robust(range(120), batch_size=4, num_workers=workers, collate_fn=collate, on_error="skip", max_bad=None)
    assert flat(loader) == [key for key in range(120) if key != bad] and "random draws" in str(loader.health)
    assert reasons(loader) == ({bad: "collate"} if bad else {})


def test_samples_that_no_draw_of_the_collate_fn_suits_together_are_quarantined(workers):
    bad = range(32, 40)

    def collate(keys):
        return default_collate([unlucky(0.8 * (key in bad))(key) for key in keys])

    loader = robust(range(96), batch_size=16, num_workers=workers, collate_fn=collate, on_error="skip", max_bad=None)
    assert sorted([*flat(loader), *reasons(loader)]) == list(range(96)) and set() < set(reasons(loader)) <= set(bad)


def test_a_collate_fn_that_draws_and_always_fails_is_not_redrawn_for_each_sample():
    calls = []

    def collate(keys):
        calls.append(random.random())
        fail()

    with pytest.raises(ValueError, match="this sample is broken"):
        next(iter(robust(range(32), batch_size=32, num_workers=0, collate_fn=collate)))
    assert len(calls) < 32 * 10


@pytest.mark.parametrize("bad", [0, 9])
def test_a_sample_that_fails_at_a_new_line_each_time(bad, workers):
    def load(key):
        return eval(compile("1 / 0", f"<generated {time.monotonic_ns()}>", "eval")) if key == bad else key

    loader = robust(Rows(16, load), batch_size=4, num_workers=workers, on_error="skip")
    assert flat(loader) == [key for key in range(16) if key != bad] and list(reasons(loader)) == [bad]


def test_the_generators_move_on_past_a_bad_sample_as_if_it_had_loaded(workers):
    options = {"batch_size": 4, "num_workers": workers}
    ours, theirs = list(robust(Samples(40, {5: fail}), **options)), clean_run(Samples(40), **options)
    assert_same(ours[2:], theirs[2:])


def test_a_kill_after_new_draws_leaves_no_trace():
    def load(key):
        return unlucky(0.1)(key) + random.random()

    options = {"batch_size": 4, "num_workers": 2}
    expected = list(robust(Rows(200, load), **options))
    assert_same(with_kills(robust(Rows(200, load), **options), [5, 20, 31]), expected)


@pytest.mark.parametrize("fault", [fail, give_none])
def test_a_fault_that_passes_is_not_given_a_new_draw(fault, workers, counter):
    options = {"batch_size": 4, "num_workers": workers}
    loader = robust(Samples(40, {22: counter().first(1, fault)}), **options)
    assert_same(list(loader), clean_run(Samples(40), **options))
    assert loader.health.as_dict()["retried"] == 1


def test_a_dataset_that_begins_to_draw_in_the_batch_that_fails_is_exact_or_counted(workers, counter):
    def dataset(fault):
        return Rows(40, lambda key: key + (random.random() if key >= 20 else 0.0) + ((key == 22 and fault()) or 0))

    options, events = {"batch_size": 4, "num_workers": workers}, []
    loader = robust(dataset(counter().first(1, fail)), on_event=events.append, **options)
    values = flat(loader)
    assert list(map(int, values)) == list(range(40)) and len({value % 1 for value in values[20:]}) == 20
    assert loader.health.as_dict()["inexact_recoveries"] == (values != flat(clean_run(dataset(int), **options)))
    assert [event.key for event in events if event.kind == "retry"] == [22]


@pytest.mark.parametrize("wrap", [Rows, lambda size, load: Generated(lambda: guarded(load, own_share(range(size))))])
@pytest.mark.slow_cases
def test_an_augmentation_that_fails_half_of_the_time_is_not_switched_off(wrap, workers):
    loader = robust(wrap(2000, unlucky(0.5)), batch_size=20, num_workers=workers)
    with pytest.raises(TooManyBadSamples, match="only with new random numbers") as caught:
        list(loader)
    assert isinstance(caught.value.__cause__, ValueError) and not loader.health.quarantine


def test_a_sample_that_seeds_the_generators_gets_no_more_of_the_same(counter):
    tries = counter()

    def load(key):
        np.random.seed(key)
        return tries.counting(fail)() if key == 5 else np.random.rand()

    loader = robust(Rows(12, load), batch_size=4, retries=0)
    assert len(list(loader)) == 3 and reasons(loader) == {5: "error"} and tries.value == 3  # two from its first state


def test_new_persistent_workers_draw_new_numbers():
    with robust(Rows(8, lambda _: random.random()), batch_size=4, num_workers=2, persistent_workers=True) as loader:
        first = flat(loader)
        loader.retries = 1
        assert not set(first) & set(flat(loader))


def test_a_none_from_the_draw_in_guarded(workers):
    stream = Generated(lambda: guarded(unlucky(0.2, lambda: None), own_share(range(60))))
    assert sorted(flat(robust(stream, batch_size=5, num_workers=workers, max_bad=0))) == list(range(60))
