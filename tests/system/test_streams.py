"""Streams whose workers die or whose generators raise."""

import collections
import itertools
import multiprocessing
import os
import random
import time
import traceback

import numpy as np
import pytest
import torch
from support import (
    Generated,
    Samples,
    assert_same,
    clean_run,
    down_while,
    draws,
    fail,
    give_none,
    keys_of,
    kill,
    kill_self,
    outage_ending_after,
    own_share,
    reasons,
    robust,
    segfault,
    wait_until,
    with_kills,
)
from torch.utils import data

from robustloader import StreamBroken, TooManyBadSamples, WorkerDied

OPTIONS = {"batch_size": 4, "num_workers": 2}


class Ordered(data.IterableDataset):
    """Shuffled by the global generator, so a replay repeats it."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        keys = own_share(range(len(self.samples)))
        random.shuffle(keys)
        for key in keys:
            yield self.samples[key]


class Unseeded(Ordered):
    def __iter__(self):
        keys = own_share(range(len(self.samples)))
        random.SystemRandom().shuffle(keys)
        for key in keys:
            yield self.samples[key]


class Buffered(Ordered):
    """A shuffle buffer, whose new iterators look much like a random sampler's."""

    def __iter__(self):
        buffer = []
        for key in own_share(range(len(self.samples))):
            buffer.append(key)
            if len(buffer) > 100:
                at = random.randrange(len(buffer))
                buffer[at], buffer[-1] = buffer[-1], buffer[at]
                yield self.samples[buffer.pop()]
        for key in buffer:
            yield self.samples[key]


class Stateful(Ordered):
    """Like Hugging Face's, it keeps a loaded state for every later iterator."""

    start = at = 0

    def __iter__(self):
        self.at = self.start
        for key in own_share(range(len(self.samples)))[self.start :]:
            self.at += 1
            yield self.samples[key]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Lying(Stateful):
    def state_dict(self):
        return {"at": self.at + 1}


class Walker:
    """An iterator that can go on after an error, and has the state."""

    def __init__(self, samples):
        self.samples, self.keys, self.at = samples, own_share(range(len(samples))), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.keys):
            raise StopIteration
        self.at += 1
        return self.samples[self.keys[self.at - 1]]

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


def walked(samples):
    return Generated(lambda: Walker(samples))


class Sampler(Ordered):
    length = None

    def __iter__(self):
        draws = (self.samples[np.random.randint(len(self.samples))] for _ in range(self.length or 0))
        return self.for_ever() if self.length is None else draws

    def for_ever(self):
        while True:
            yield self.samples[np.random.randint(len(self.samples))]


def noisy_collate(samples):
    return [*data.default_collate(samples), draws()]


@pytest.mark.parametrize("kind", [Ordered, Stateful, Lying, walked])
@pytest.mark.slow
def test_killed_at_every_position(kind, counter):
    options = {"batch_size": 5, "num_workers": 2, "collate_fn": noisy_collate}
    expected = clean_run(kind(Samples(53)), **options)
    for first in range(27):
        deadly = {key: counter().first(1, kill_self) for key in range(first, 53, 27)}  # one in each worker's share
        loader = robust(kind(Samples(53, deadly)), **options)
        assert_same(list(loader), expected)
        assert loader.health.restarts == len(deadly)


@pytest.mark.parametrize("kind", [Ordered, Stateful, walked])
@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 3, "drop_last": True}])
@pytest.mark.slow
def test_killed_again_and_again_over_persistent_epochs(kind, options):
    options = {**options, "num_workers": 2, "persistent_workers": True}
    expected = clean_run(kind(Samples(100)), epochs=3, **options)
    with robust(kind(Samples(100)), **options) as loader:
        assert_same([batch for _ in range(3) for batch in with_kills(loader, range(1, 100, 9))], expected)


@pytest.mark.parametrize("kind", [Stateful, walked])
@pytest.mark.slow
def test_a_restore_does_not_start_from_the_beginning(kind, counter):
    loads = counter()
    loader = robust(
        kind(Samples(2000, {1901: counter().first(1, kill_self)}, lambda: loads.bump() and None)), **OPTIONS
    )
    assert_same(list(loader), clean_run(kind(Samples(2000)), **OPTIONS))
    assert 2000 < loads.value < 2500


class SlowToSave(Stateful):
    def state_dict(self):
        self.calls.bump()
        time.sleep(0.1)
        return super().state_dict()


def test_a_slow_state_dict_is_called_seldom(counter):
    dataset = SlowToSave(Samples(800))
    dataset.calls = counter()
    assert len(list(robust(dataset, **OPTIONS))) == 200
    assert 0 < dataset.calls.value < 30  # 100 if it were called as often as a quick one


class SlowToUnpickle(Ordered):
    def __setstate__(self, state):
        time.sleep(2)
        vars(self).update(state)


@pytest.mark.slow
def test_a_replacement_that_is_slow_to_start_keeps_its_turns(monkeypatch):
    monkeypatch.setattr("robustloader._engine.pool.FIRST_ITEM_WAIT", 1.0)
    loader = robust(SlowToUnpickle(Samples(80)), multiprocessing_context="spawn", **OPTIONS)
    assert_same(with_kills(loader, [2]), clean_run(Ordered(Samples(80)), **OPTIONS))


def test_a_lost_supervisor():
    loader, batches = robust(Ordered(Samples(200)), **OPTIONS), []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 20:
            kill(loader.health.supervisor_pid)
    assert_same(batches, clean_run(Ordered(Samples(200)), **OPTIONS))


@pytest.mark.parametrize("kind", [Ordered, Stateful, Buffered])
@pytest.mark.parametrize("key", [0, 2, 151])
@pytest.mark.slow
def test_an_error_that_passes_leaves_no_trace(kind, key, workers, counter):
    options = {"batch_size": 4, "num_workers": workers}
    expected = clean_run(kind(Samples(300)), epochs=2, **options)
    loader = robust(kind(Samples(300, {key: counter().first(1, fail)})), **options)
    assert_same([*loader, *loader], expected)
    assert not loader.health.quarantine


def chained(samples):
    return Generated(lambda: itertools.chain(Ordered(samples), [samples[0]]))


def sliced(samples):
    return Generated(lambda: itertools.islice(map(samples.__getitem__, own_share(range(len(samples)))), 10**6))


@pytest.mark.parametrize("kind", [Ordered, Stateful, Buffered, Unseeded, chained, sliced])
@pytest.mark.slow_cases
def test_a_bad_record_breaks_a_finite_stream(kind, workers):
    batches = iter(robust(kind(Samples(600, {151: fail})), batch_size=4, num_workers=workers))
    for _ in range(2):
        with pytest.raises(StreamBroken, match="guarded") as caught:
            collections.deque(itertools.islice(batches, 2000), 0)
        assert type(caught.value.__cause__) is ValueError


def test_a_worker_that_cannot_read_its_first_item_points_to_the_storage_too(tmp_path):
    def items():
        if data.get_worker_info().id:
            (tmp_path / "unmounted" / "shard").read_bytes()
        yield from range(8)

    with pytest.raises(StreamBroken, match=r"before its first item.*Check that its storage is up.*guarded"):
        list(robust(Generated(items), **OPTIONS))


def test_a_record_that_crashes_breaks_a_finite_stream():
    with pytest.raises(StreamBroken, match=r"SIGSEGV.*guarded"):
        list(robust(Ordered(Samples(60, {31: segfault})), **OPTIONS))


@pytest.mark.usefixtures("forking")
def test_a_stream_that_can_be_read_only_once(workers):
    dataset = Generated(lambda: items)
    items = (Samples(faults={9: fail})[key] for key in range(20))
    with pytest.raises(StreamBroken):
        list(robust(dataset, batch_size=2, num_workers=workers))


@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.slow_cases
def test_bad_items_from_an_iterator_that_goes_on(on_error, workers):
    samples = Samples(12, {0: fail, 5: give_none, 11: fail})
    loader = robust(
        walked(samples), batch_size=4, num_workers=min(workers, 1), on_error=on_error, validate=lambda s: s[0] != 6
    )
    if on_error == "skip":
        assert keys_of(loader) == [[1, 2, 3], [4, 7], [8, 9, 10]]
    else:
        assert keys_of(loader) == [[1, 1, 2, 3], [4, 4, 7, 7], [8, 9, 10, 8]]
        assert [loader.health.substituted(index) for index in range(3)] == [[0], [1, 2], [3]]
    assert reasons(loader) == {(0, 0): "error", (0, 5): "none", (0, 6): "invalid", (0, 11): "error"}


def test_bad_items_one_at_a_time(workers):
    loader = robust(Generated(lambda: [None, 1, None, None, 4, None]), batch_size=None, num_workers=min(workers, 1))
    assert list(loader) == [1, 1, 4, 4, 4, 4]
    assert [index for index in range(6) if loader.health.substituted(index)] == [0, 2, 3, 5]


@pytest.mark.parametrize("length", [5, 10**9])
@pytest.mark.slow_cases
def test_a_stream_of_nothing_but_bad_items(length, workers):
    loader = robust(Generated(lambda: itertools.repeat(None, length)), batch_size=2, num_workers=workers)
    with pytest.raises(TypeError, match="None"):
        list(loader)
    assert not loader.health.quarantine


def test_raise_does_not_take_an_error_for_the_end(workers):
    batches = iter(robust(Stateful(Samples(40, {9: fail})), batch_size=2, num_workers=workers, on_error="raise"))
    with pytest.raises(ValueError, match="broken"):
        list(batches)
    with pytest.raises(StreamBroken):
        list(batches)


def test_recovery_can_be_turned_off(counter):
    with pytest.raises(ValueError, match="broken"):
        list(robust(Sampler(Samples(9, {3: fail})), stream_recovery="raise"))
    with pytest.raises(StreamBroken, match="SIGKILL") as caught:
        list(robust(Ordered(Samples(40, {9: counter().first(1, kill_self)})), stream_recovery="raise", **OPTIONS))
    assert isinstance(caught.value, WorkerDied)


def noise_for_ever():
    while True:
        yield os.urandom(8)


def unproven_noise():
    return iter(lambda: os.urandom(8), None)


@pytest.mark.parametrize(
    ("make", "mode", "survives"),
    [
        (noise_for_ever, "auto", True),
        (unproven_noise, "restart", True),
        (unproven_noise, "auto", False),
        (noise_for_ever, "replay", False),
    ],
)
@pytest.mark.slow_cases
def test_only_a_stream_that_never_ends_is_restarted(make, mode, survives):
    loader = robust(Generated(make), num_workers=1, stream_recovery=mode)
    batches = iter(loader)

    def kill_and_go_on():
        list(itertools.islice(batches, 5))
        kill(loader.health.worker_pids[0])
        list(itertools.islice(batches, 20))

    if survives:
        for _ in range(6):
            kill_and_go_on()
        assert loader.health.as_dict()["inexact_recoveries"] == 6
    else:
        with pytest.raises(StreamBroken, match=r'state_dict.*guarded.*stream_recovery="restart"'):
            kill_and_go_on()


@pytest.mark.parametrize("fault", [kill_self, fail])
@pytest.mark.parametrize("mode", ["auto", "restart"])
def test_nothing_that_is_read_from_a_queue_is_thrown_away(fault, mode, counter):
    taken, once = counter(), counter().first(1, fault)

    def from_queue():
        while True:
            if taken.value == 100:
                once()
            yield taken.bump()

    loader = robust(Generated(from_queue), batch_size=4, num_workers=1, stream_recovery=mode)
    assert torch.cat(list(itertools.islice(loader, 50))).tolist() == list(range(1, 201))


@pytest.mark.parametrize(("kind", "mode"), [(Ordered, "auto"), (Ordered, "replay"), (Sampler, "auto")])
@pytest.mark.slow
def test_a_replay_may_outlast_recovery_timeout(kind, mode, counter):
    died = counter()

    def slow_after_the_death():
        if died.value:
            wait_until(lambda: ticks.bump() % 3 == 0)

    ticks = counter()
    options = {"batch_size": 4, "num_workers": 1}
    expected = list(itertools.islice(robust(kind(Samples(240)), on_error="raise", **options), 60))
    loader = robust(
        kind(Samples(240, always=slow_after_the_death)), recovery_timeout=0.4, stream_recovery=mode, **options
    )
    batches = iter(loader)
    seen = list(itertools.islice(batches, 50))
    died.bump()
    kill(loader.health.worker_pids[0])
    assert_same([*seen, *itertools.islice(batches, 10)], expected)


@pytest.mark.parametrize("failing_draw", [1, 2, 3, 50])
def test_a_draw_that_fails_once_costs_a_random_sampler_nothing(failing_draw, workers, counter):
    made, options = counter(), {"batch_size": 4, "num_workers": min(workers, 1)}
    expected = list(itertools.islice(robust(Sampler(Samples()), **options), 30))
    loader = robust(Sampler(Samples(always=lambda: fail() if made.bump() == failing_draw else None)), **options)
    assert_same(list(itertools.islice(loader, 30)), expected)
    assert not loader.health.quarantine


@pytest.mark.parametrize("fault", [kill_self, fail])
@pytest.mark.slow
def test_late_in_a_run_a_random_sampler_needs_no_long_replay(fault, workers, counter):
    if fault is kill_self and not workers:
        pytest.skip("there is no worker to kill")
    made, options = counter(), {"batch_size": 16, "num_workers": min(workers, 1)}
    expected = list(itertools.islice(robust(Sampler(Samples()), **options), 500))
    loader = robust(Sampler(Samples(always=lambda: fault() if made.bump() == 7000 else None)), **options)
    assert_same(list(itertools.islice(loader, 500)), expected)
    assert made.value < 16 * 500 + 2000


@pytest.mark.slow
def test_a_random_sampler_with_bad_draws_survives_kills_exactly(caplog):
    dataset = Sampler(Samples(100, {7: fail}))
    dataset.length = 600
    expected = list(robust(dataset, max_bad=None, **OPTIONS))
    assert len(expected) == 300
    assert_same(with_kills(robust(dataset, max_bad=None, **OPTIONS), range(5, 300, 31)), expected)
    assert "not exact" not in caplog.text


@pytest.mark.slow
def test_a_draw_that_crashes_costs_a_random_sampler_that_draw():
    loader = robust(Sampler(Samples(300, {7: segfault})), max_bad=None, batch_size=64, num_workers=1)
    assert len(list(itertools.islice(loader, 60))) == 60
    assert set(reasons(loader).values()) == {"crash"}


def test_a_buffer_in_which_most_draws_fail(workers):
    loader = robust(Sampler(Samples(50, dict.fromkeys(range(35), fail))), batch_size=4, num_workers=workers)
    with pytest.raises(TooManyBadSamples) as caught:
        list(itertools.islice(loader, 100))
    assert type(caught.value.__cause__) is ValueError


def test_an_empty_buffer(workers):
    loader = robust(Sampler(Samples(0)), batch_size=4, num_workers=workers)
    with pytest.raises(ValueError, match="high") as caught:
        next(iter(loader))
    assert "for_ever" in [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert not loader.health.quarantine


@pytest.mark.parametrize("unable", ["raises", "blocks"])
@pytest.mark.slow
def test_the_others_carry_on_while_a_new_worker_cannot_produce(unable, counter):
    dry, tries = multiprocessing.Value("b", 0, lock=False), counter()

    def produce():
        worker = data.get_worker_info().id
        if worker == 1 and dry.value:
            tries.bump()
            fail() if unable == "raises" else wait_until(lambda: not dry.value)
        while True:
            yield worker, os.urandom(4)

    loader = robust(Generated(produce), batch_size=None, num_workers=2)
    batches = iter(loader)
    list(itertools.islice(batches, 6))
    dry.value = 1
    kill(loader.health.worker_pids[1])
    assert {worker for worker, _ in itertools.islice(batches, 6, 200)} == {0}
    if unable == "raises":
        wait_until(lambda: next(batches) and tries.value > 20)
        assert loader.health.restarts == 1  # the later tries follow no death
    dry.value = 0
    wait_until(lambda: next(batches)[0] == 1)
    assert sorted(worker for worker, _ in itertools.islice(batches, 10, 30)) == [0] * 10 + [1] * 10


@pytest.mark.slow
def test_a_worker_that_never_produces_again_is_not_a_short_epoch(counter):
    died = counter()

    def produce():
        for key in range(30):
            if data.get_worker_info().id == 1 and (died.value or key == 9):
                fail() if died.bump() > 1 else kill_self()
            yield key

    with pytest.raises(ValueError, match="broken"):
        list(robust(Generated(produce), recovery_timeout=0.5, **OPTIONS))


@pytest.mark.parametrize("kind", [Ordered, Stateful])
@pytest.mark.parametrize("key", [0, 30])
def test_recovery_in_the_trainers_process_leaves_its_draws_alone(kind, key, counter):
    def train(loader):
        return [(batch, draws()) for batch in loader]

    expected = train(robust(kind(Samples(60)), batch_size=4))
    assert_same(train(robust(kind(Samples(60, {key: counter().first(1, fail)})), batch_size=4)), expected)


def test_ctrl_c_during_a_recovery_is_not_the_end(counter):
    def interrupt():
        raise KeyboardInterrupt

    loads = counter()
    dataset = Ordered(Samples(60, always=lambda: {30: fail, 40: interrupt}.get(loads.bump(), lambda: None)()))
    batches, seen = iter(robust(dataset, batch_size=4)), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert sorted(itertools.chain(*keys_of([*seen, *batches]))) == list(range(60))


class Counting(Ordered):
    """Shuffles by an epoch that it counts itself, and then takes its share."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, 0

    def __iter__(self):
        self.epoch += 1
        for key in own_share(random.Random(self.epoch).sample(range(len(self.samples)), len(self.samples))):
            yield self.samples[key]


@pytest.mark.parametrize("fault", ["error", "kill", "kill between epochs"])
def test_a_dataset_that_counts_its_epochs_stays_in_step(fault, counter):
    options, met = {**OPTIONS, "persistent_workers": True}, counter()
    strike = {"error": fail, "kill": kill_self}.get(fault, lambda: None)
    expected = clean_run(Counting(Samples(60)), epochs=3, **options)
    batches = []
    with robust(Counting(Samples(60, {7: lambda: strike() if met.bump() == 2 else None})), **options) as loader:
        for _ in range(3):
            batches += loader
            if fault == "kill between epochs":
                kill(loader.health.worker_pids[0])
    assert_same(batches, expected)


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.slow_cases
def test_an_early_error_in_a_dataset_that_resumes_from_its_own_position(passes, workers, counter):
    class Resuming(Stateful):
        def __iter__(self):
            while self.at < 60:
                yield self.samples[self.at]
                self.at += 1

        def __init__(self, samples):
            self.samples, self.at = samples, 0

        def load_state_dict(self, state):
            self.at = state["at"]

    options = {"batch_size": 32, "num_workers": min(workers, 1)}
    loader = robust(Resuming(Samples(60, {20: counter().first(1 if passes else 99, fail)})), **options)
    if passes:
        assert_same(list(loader), clean_run(Resuming(Samples(60)), **options))
    else:
        with pytest.raises(StreamBroken, match="item 20"):
            list(loader)


def test_a_queue_whose_first_record_is_bad(counter):
    taken = counter()

    def from_queue():
        while (item := taken.bump()) <= 20:
            yield fail() if item == 1 else item

    assert list(robust(Generated(from_queue), batch_size=None, num_workers=1)) == list(range(2, 21))


@pytest.mark.slow
def test_a_slow_finite_random_sampler_keeps_its_length():
    dataset = Sampler(Samples(100, {7: fail}, always=lambda: time.sleep(0.001)))
    dataset.length = 1200
    assert len(list(robust(dataset, batch_size=4, max_bad=None))) == 300


def test_a_long_run_of_bad_records_is_not_an_outage(workers):
    samples = Samples(40, dict.fromkeys(range(10, 30), fail))
    loader = robust(walked(samples), batch_size=4, num_workers=min(workers, 1), on_error="skip", max_bad=20)
    assert list(itertools.chain(*keys_of(loader))) == [*range(10), *range(30, 40)]
    assert len(loader.health.quarantine) == 20


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("load", [1, 2, 7])
def test_a_stream_that_shuffles_before_it_returns_its_iterator_survives_an_early_error(counter, workers, load):
    def stream(samples):
        def make():
            keys = own_share(range(40))
            random.shuffle(keys)
            return (samples[key] for key in keys)

        return Generated(make)

    loads, options = counter(), {"batch_size": 4, "num_workers": workers}
    loader = robust(stream(Samples(always=lambda: (loads.bump() == load and fail()) or None)), **options)
    assert_same(list(loader), clean_run(stream(Samples()), **options))
    assert loads.value > 40 and not loader.health.quarantine


def test_a_stream_that_always_kills_its_supervisor_ends_the_run():
    def kill_supervisor():
        kill(os.getppid())
        time.sleep(60)  # the kernel ends this worker with its supervisor

    def in_order():
        samples = Samples(faults={10: kill_supervisor})
        return (samples[key] for key in range(40))

    with pytest.raises(WorkerDied, match="supervisor"):
        list(robust(Generated(in_order), batch_size=4, num_workers=1))


def test_killing_a_worker_whose_share_has_ended_costs_nothing_in_any_epoch():
    dataset = Generated(lambda: range(30 if data.get_worker_info().id else 2))
    with robust(dataset, batch_size=2, num_workers=2, persistent_workers=True, stream_recovery="raise") as loader:
        for epoch in range(4):
            for number, _ in enumerate(loader):
                if number == 8:
                    kill(loader.health.worker_pids[0])
                    wait_until(lambda epoch=epoch: loader.health.restarts > epoch)
            assert number == 15


@pytest.mark.parametrize(("kind", "is_said"), [(Ordered, True), (Stateful, False)])
def test_diagnose_says_when_a_replay_would_take_long(kind, is_said):
    loader = robust(kind(Samples(60, always=lambda: time.sleep(0.005))), batch_size=4, recovery_timeout=0.1)
    list(loader)
    assert ("replaying its stream would take about" in str(loader.health.diagnose())) == is_said


def test_health_shows_an_outage(workers, tmp_path):
    flag = tmp_path / "down"
    loader = robust(Ordered(Samples(400, always=down_while(flag))), batch_size=4, num_workers=min(workers, 1))
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    flag.touch()
    with outage_ending_after(flag, 0, once=lambda: loader.health.as_dict()["seconds_since_batch"] > 1.5):
        assert len(list(batches)) == 97
    assert loader.health.as_dict()["outage_seconds"] > 0
