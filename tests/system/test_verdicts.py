"""Failures that are the fault of the code, the worker or the fork, and what is said of each cause."""

import bdb
import contextlib
import itertools
import os
import pickle
import resource
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    HAS_GETITEMS,
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    fail,
    flat,
    hang_holding_the_gil,
    notes_of,
    own_share,
    reasons,
    robust,
    segfault,
    torch_loader,
    warnings_in,
)
from torch.utils import data

from robustloader import TooManyBadSamples, WorkerDied, guarded
from robustloader._transport import channel


class Buggy(Rows):
    def __getitem__(self, key):
        return self.load(self) if key == 7 else key


def unset_variable(_):
    for _found in ():
        pass
    return _found


@pytest.mark.parametrize(
    ("mistake", "is_bug"),
    [
        (lambda _: undefined_name, True),  # noqa: F821
        (lambda _: np.flipp, True),
        (lambda dataset: dataset.transfrom, True),
        (lambda _: None.shape, False),  # as when cv2.imread fails
        (unset_variable, False),
    ],
    ids=["name", "module", "dataset", "None", "unbound"],
)
def test_a_bug_is_raised_at_once(mistake, is_bug, workers, counter):
    tries = counter()
    loader = robust(Buggy(16, lambda dataset: tries.bump() and mistake(dataset)), batch_size=4, num_workers=workers)
    if not is_bug:
        assert len(list(loader)) == 4 and reasons(loader) == {7: "error"}
        return
    with pytest.raises((NameError, AttributeError)) as caught:
        list(loader)
    assert "sample 7" in notes_of(caught.value) and tries.value == 1 and not loader.health.quarantine


@pytest.mark.parametrize("wrap", [Rows, lambda size, load: Generated(lambda: guarded(load, own_share(range(size))))])
def test_a_typo_in_an_augmentation_is_not_drawn_away(wrap, workers):
    dataset = wrap(400, lambda key: np.flipp(key) if np.random.rand() < 0.5 else key)
    with pytest.raises(AttributeError, match="flipp"):
        list(robust(dataset, batch_size=10, num_workers=workers))


class Preempted(Exception):
    pass


class Scheduler:
    def notice(self, number, frame):
        del frame
        signal.signal(number, signal.SIG_DFL)
        raise Preempted


@pytest.mark.linux_system
@pytest.mark.parametrize("number", ["SIGUSR1", "SIGALRM"])
@pytest.mark.parametrize("step", ["__getitem__", "collate_fn"])
def test_a_signal_handlers_error_is_raised_unless_it_is_an_alarms(number, step, counter):
    number = getattr(signal, number)
    once, before = counter().first(1, lambda: signal.raise_signal(number)), signal.signal(number, Scheduler().notice)
    collate = (lambda keys: (20 in keys and once()) or torch.tensor(keys)) if step == "collate_fn" else None
    loader = robust(
        Rows(40, lambda key: (key == 20 and not collate and once()) or key), batch_size=4, collate_fn=collate
    )
    try:
        with pytest.raises(Preempted) if number == signal.SIGUSR1 else contextlib.nullcontext():
            assert flat(loader) == list(range(40))
    finally:
        signal.signal(number, before)
    assert not loader.health.quarantine


def test_a_key_beyond_the_dataset_names_the_sampler(workers):
    loader = robust(list(range(20)), sampler=[3, 19, 20, 4], batch_size=2, num_workers=workers)
    with pytest.raises(IndexError) as caught:
        list(loader)
    assert "sampler gave the key 20" in notes_of(caught.value) and not loader.health.quarantine
    inside = robust(Rows(20, lambda key: range(19)[key]), batch_size=2, num_workers=workers)
    assert len(list(inside)) == 10 and reasons(inside) == {19: "error"}


@pytest.mark.parametrize(
    "collate", [lambda rows: torch.stack(rows).squeeze()[:, 0], lambda rows: torch.cat(rows).view(8, 5)]
)
def test_a_collate_fn_that_fails_on_the_short_last_batch_names_drop_last(collate, workers):
    loader = robust(
        Rows(81, lambda key: torch.full((1, 5), key)), batch_size=8, num_workers=workers, collate_fn=collate
    )
    with pytest.raises((IndexError, RuntimeError)) as caught:
        list(loader)
    assert "drop_last" in notes_of(caught.value) and not loader.health.quarantine


@pytest.mark.parametrize(("bad", "stops"), [(6, False), (7, True)])
def test_a_small_set_is_never_mostly_substitutes(bad, stops, workers):
    loader = robust(Rows(12, lambda key: fail() if key >= 12 - bad else key), batch_size=4, num_workers=workers)
    with pytest.raises(TooManyBadSamples, match="allows 6") if stops else contextlib.nullcontext():
        assert len(flat(loader)) == 12


@pytest.mark.parametrize("step", ["__getitem__", "validate", "collate_fn"])
@pytest.mark.parametrize(
    ("kind", "raise_on"), [(KeyError, LookupError), (KeyError, [OSError, KeyError]), (bdb.BdbQuit, ())]
)
@pytest.mark.slow_cases
def test_raise_on(step, kind, raise_on, workers, counter):
    tries = counter()

    def touch(key):
        if key == 6 and tries.bump():
            raise kind
        return key

    options = {
        "validate": {"validate": lambda key: touch(key) >= 0},
        "collate_fn": {"collate_fn": lambda keys: torch.tensor(list(map(touch, keys)))},
    }.get(step, {})
    loader = robust(
        Rows(12, int if options else touch), batch_size=4, num_workers=workers, raise_on=raise_on, **options
    )
    batches = iter(loader)
    next(batches)
    with pytest.raises(kind):
        next(batches)
    assert flat(batches) == [8, 9, 10, 11] and tries.value == 1 and not loader.health.quarantine


@pytest.mark.parametrize("wrap", [map, guarded])
def test_raise_on_does_not_end_a_stream_quietly(wrap, workers):
    stream = Generated(lambda: wrap(lambda key: 1 // (key - 6), own_share(range(40))))
    batches = iter(robust(stream, batch_size=2, num_workers=workers, raise_on=ZeroDivisionError))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            list(batches)


@pytest.mark.parametrize("value", ["KeyError", KeyError(), [KeyError, int]])
def test_raise_on_takes_only_exception_classes(value):
    with pytest.raises(ValueError, match="raise_on must be an exception class"):
        robust(Samples(), raise_on=value)


def limit_descriptors(_=None, spare=40):
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + spare, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def test_a_worker_that_runs_out_of_descriptors_is_replaced(caplog):
    readers = {}

    def load(key):
        if key not in readers:  # so a sample that has loaded before still does
            readers[key] = os.open(os.devnull, os.O_RDONLY)
        return Samples()[key]

    options = {"batch_size": 4, "num_workers": 2}
    loader = robust(Rows(600, load), worker_init_fn=limit_descriptors, **options)
    assert_same(list(loader), clean_run(Samples(600), **options))
    assert not loader.health.quarantine and "ran out of file descriptors" in warnings_in(caplog)[0]


@pytest.mark.slow
def test_with_no_workers_that_is_raised_and_named(program):
    source = """
        import os, resource, robustloader
        from support import Rows, notes_of
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        loader = robustloader.DataLoader(Rows(500, lambda _: os.open(os.devnull, os.O_RDONLY)), batch_size=4)
        try:
            list(loader)
        except OSError as error:
            print(notes_of(error), len(loader.health.quarantine))
    """
    assert program(source).succeed().split("so no sample is to blame")[1].endswith(" 0\n")


def test_memory_is_first_tried_in_a_new_worker(caplog):
    cache = []

    def load(key):
        cache.append(key)
        if len(cache) > 50 or key == 77:
            raise MemoryError
        return key

    loader = robust(Rows(200, load), batch_size=4, num_workers=1)
    assert set(flat(loader)) == set(range(200)) - {77} and reasons(loader) == {77: "error"}
    assert "ran out of memory" in warnings_in(caplog)[0]


@pytest.mark.parametrize("step", ["__getitem__", "validate", "collate_fn"])
@pytest.mark.usefixtures("forking")
@pytest.mark.slow_cases
def test_a_deadlock_after_fork_is_named(step, caplog):
    with ThreadPoolExecutor(1) as pool:

        def tokenize(texts):
            return [len(texts[0])] if len(texts) == 1 else list(pool.map(len, texts))

        tokenize(["used", "first"])
        dataset = Rows(400, lambda key: tokenize(["a"] * (1 + key % 2)) if step == "__getitem__" else "text")
        options = {"validate": {"validate": lambda _: bool(tokenize("ab"))}, "collate_fn": {"collate_fn": tokenize}}
        loader = robust(dataset, batch_size=8, num_workers=2, sample_timeout=0.5, **options.get(step, {}))
        with pytest.raises(WorkerDied, match=r"(?s)spawn.*in tokenize"):
            list(loader)
    assert not loader.health.quarantine and "spawn" in warnings_in(caplog)[0]


@pytest.mark.linux_code
@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize("kind", ["map-style", "stream", "worker_init_fn"])
@pytest.mark.slow_cases
def test_a_lock_that_was_held_at_the_fork_is_survived(kind):
    lock = threading.Lock()

    def load(key):
        with lock:
            return key

    dataset = Generated(lambda: map(load, own_share(range(80)))) if kind == "stream" else Rows(80, load)
    loader = robust(dataset, batch_size=8, num_workers=2, worker_init_fn=load if kind == "worker_init_fn" else None)
    with lock:  # as another thread of the trainer may, for a moment
        batches = iter(loader)
    assert sorted(flat(batches)) == list(range(80)) and not loader.health.quarantine


@pytest.mark.linux_code
def test_one_sample_that_deadlocks_is_a_bad_sample():
    loader = robust(Rows(40, lambda key: threading.Event().wait() if key == 21 else key), batch_size=4, num_workers=2)
    assert len(flat(loader)) == 40 and reasons(loader) == {21: "hang"}


@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.parametrize(("bad", "batch_size"), [(300, 100), (300, 1), (4300, 64)])
@pytest.mark.slow
def test_a_bad_first_episode(bad, batch_size, on_error, workers, monkeypatch):
    monkeypatch.setattr("robustloader._fetch.keyed.judge._SECONDS_TO_SEARCH", 100)  # whatever the machine's speed
    sampler = range(bad + 200)  # the rest is validation data, say
    dataset = Rows(20_000, lambda key: fail() if key < bad else key)
    options = {"batch_size": batch_size, "num_workers": workers, "on_error": on_error, "retries": 0}
    loader = robust(dataset, sampler=sampler, max_bad=bad, **options)
    delivered = flat(loader)
    assert set(delivered) == set(sampler[bad:]) and len(delivered) == (len(sampler) if on_error == "replace" else 200)
    assert sorted(reasons(loader)) == list(range(bad))


@pytest.mark.parametrize("keys", [list(map(str, range(600))), range(600)], ids=["text keys", "guarded"])
@pytest.mark.slow_cases
def test_a_bad_first_episode_that_only_the_sampler_can_get_past(keys, workers):
    def load(key):
        return fail() if int(key) < 200 else int(key)

    dataset = Rows(600, load) if type(keys) is list else Generated(lambda: guarded(load, own_share(keys)))
    sampler = keys if type(keys) is list else None
    loader = robust(dataset, sampler=sampler, batch_size=10, num_workers=workers, max_bad=None, retries=0)
    assert set(flat(loader)) == set(range(200, 600))


@pytest.mark.parametrize("fault", [segfault, hang_holding_the_gil])
@pytest.mark.slow
def test_a_first_episode_that_kills_workers(fault):
    dataset = Rows(400, lambda key: fault() if key < 10 else key)
    loader = robust(dataset, batch_size=4, num_workers=1, sample_timeout=0.7)
    assert set(flat(loader)) == set(range(10, 400)) and sorted(reasons(loader)) == list(range(10))


def test_early_crashes_in_a_later_epoch():
    dataset = Samples(40)
    loader = robust(dataset, batch_size=4, num_workers=1)
    list(loader)
    dataset.faults.update(dict.fromkeys(range(3), segfault))
    assert len(list(loader)) == 10 and reasons(loader) == dict.fromkeys(range(3), "crash")


@pytest.mark.parametrize("fault", [fail, segfault, hang_holding_the_gil])
@pytest.mark.slow
def test_three_convictions_at_a_line_do_not_convict_a_fourth_sample(fault, counter):
    once, events = counter().first(1, bool), []
    dataset = Rows(60, lambda key: fault() if 20 <= key < 24 or (key == 40 and once() is not None) else key)
    loader = robust(dataset, batch_size=6, num_workers=1, sample_timeout=1, on_event=events.append)
    assert 40 in flat(loader) and sorted(reasons(loader)) == list(range(20, 24))
    stalls = [
        float(event.message.split("for ")[1].split()[0])
        for event in events
        if event.kind == "restart" and "hung" in event.message
    ]
    assert all(seconds >= 1 for seconds in stalls[:6]) and all(seconds < 1 for seconds in stalls[6:])


@pytest.mark.slow
def test_a_slow_sample_elsewhere_keeps_its_whole_time_limit():
    def load(key):
        if 8 <= key < 12:
            hang_holding_the_gil()
        return time.sleep(0.4 * (key == 30)) or key

    loader = robust(Rows(40, load), batch_size=4, num_workers=1, sample_timeout=1)
    assert len(flat(loader)) == 40 and sorted(reasons(loader)) == [8, 9, 10, 11] and loader.health.restarts == 8


def test_an_outage_at_a_line_with_convictions_blames_no_more(tmp_path, counter):
    down = counter()

    def load(key):
        is_down = (key == 30 or down.value) and down.bump() <= 4
        return segfault() if key in (9, 10, 11) or is_down else key

    loader = robust(Rows(40, load), batch_size=4, num_workers=1)
    assert set(flat(loader)) == set(range(40)) - {9, 10, 11} and sorted(reasons(loader)) == [9, 10, 11]


@pytest.mark.parametrize("odd", [range(10, 13), range(3)], ids=["later", "first"])
def test_the_odd_shape_is_the_minoritys(odd, workers, caplog):
    loader = robust(Rows(64, lambda key: np.zeros(1 + (key in odd))), batch_size=8, num_workers=workers, max_bad=None)
    for _ in range(2):
        assert {batch.shape for batch in loader} == {(8, 1)} and reasons(loader) == dict.fromkeys(odd, "collate")
    assert "the sample is (2,); the others are (1,)" in warnings_in(caplog)[0]
    assert "collate_fn" in warnings_in(caplog)[0]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("rotated", "is_blamed"), [(83, False), (91, True)], ids=["new bucket", "known bucket"])
def test_a_misfit_is_blamed_only_by_a_form_that_earlier_batches_had(rotated, is_blamed, is_stream, workers):
    def load(key):  # 80 to 95 are tall
        return torch.full((2, 3) if key < 80 or key == rotated else (3, 2), key)

    dataset = Generated(lambda: map(load, range(96))) if is_stream else Rows(96, load)
    loader = robust(dataset, batch_size=8, num_workers=min(workers, 1))
    if is_blamed:
        assert set(flat(batch[:, 0, 0] for batch in loader)) == set(range(96)) - {rotated}
        return
    with pytest.raises(RuntimeError, match="equal size") as caught:
        list(loader)
    assert "is (2, 3); the others are (3, 2)" in notes_of(caught.value) and not loader.health.quarantine


@pytest.fixture
def episodes(tmp_path):
    """Six files of 100 frames, of which the second and the fourth are cut short."""
    paths = [tmp_path / f"episode{number}.pkl" for number in range(6)]
    for number, path in enumerate(paths):
        path.write_bytes(
            pickle.dumps(list(range(100 * number, 100 * number + 100)))[: 50 if number in (1, 3) else None]
        )
    return paths


@pytest.mark.parametrize("reading", ["an open file", "bytes"])
@pytest.mark.slow_cases
def test_a_bad_file_is_one_incident(reading, episodes, workers, caplog):
    def load(key):
        if reading == "bytes":
            return pickle.loads(episodes[key // 100].read_bytes())[key % 100]
        with open(episodes[key // 100], "rb") as file:
            return pickle.load(file)[key % 100]

    events = []
    loader = robust(
        Rows(600, load), batch_size=20, shuffle=True, num_workers=workers, max_bad=None, on_event=events.append
    )
    assert len(flat(loader)) == 600
    assert len(warnings_in(caplog)) == 5 and [event.kind for event in events].count("quarantine") == 200
    assert f"keys 100-199 in {episodes[1]}" in str(loader.health) and f"keys 300-399 in {episodes[3]}" in str(
        loader.health
    )
    assert ("(reading " in warnings_in(caplog)[0]) == (reading == "an open file")


def test_a_file_that_was_only_to_hand_is_not_said_to_be_the_one(episodes, tmp_path, workers, caplog):
    labels = tmp_path / "labels.txt"
    labels.write_text("cat")

    def load(key):
        raw = episodes[key == 9].read_bytes()
        with open(labels) as file:
            file.read()
        return pickle.loads(raw)[key]

    list(robust(Rows(16, load), batch_size=4, num_workers=workers))
    assert f"(files in use: {labels}, {episodes[1]})" in warnings_in(caplog)[0]


def test_a_message_has_the_root_error_and_the_underlying_key(workers, caplog):
    def load(key):
        try:
            return pickle.loads(b"\0") if key == 142 else key
        except Exception as error:
            raise RuntimeError("applying transform <Load>") from error

    loader = robust(
        data.Subset(data.Subset(Rows(200, load), range(100, 200)), range(35, 60)), batch_size=5, num_workers=workers
    )
    list(loader)
    assert "sample 7 (142 in the underlying dataset): RuntimeError" in warnings_in(caplog)[0]
    assert "(caused by UnpicklingError" in next(iter(loader.health.quarantine)).error
    assert "key 142 of the underlying dataset" in str(loader.health)


@pytest.mark.parametrize(("max_bad", "weight", "stops"), [(0.01, 200, True), (0.01, 10, False), (10, 200, False)])
def test_a_share_also_limits_the_draws_that_are_lost(max_bad, weight, stops, workers):
    sampler = data.WeightedRandomSampler([weight] * 5 + [1] * 995, 4000)
    dataset = Rows(1000, lambda key: fail() if key < 5 else key)
    loader = robust(dataset, sampler=sampler, batch_size=50, num_workers=workers, max_bad=max_bad, retries=0)
    if stops:
        with pytest.raises(TooManyBadSamples, match=r"draws of this epoch.*allows 400"):
            list(loader)
    else:
        assert len(list(loader)) == 80


@pytest.mark.parametrize(("has_length", "total"), [(True, 50), (False, 25 + 100)])
def test_a_loop_that_catches_everything_ends(has_length, total, workers, caplog):
    sampler = range(100) if has_length else (key for key in range(100))
    dataset = Rows(100, lambda key: 1 // (key % 5))
    batches, depths = (
        iter(robust(dataset, sampler=sampler, batch_size=2, num_workers=workers, max_bad=10, retries=0)),
        [],
    )
    for steps in itertools.count():
        try:
            next(batches)
        except StopIteration:
            break
        except TooManyBadSamples as error:
            depths.append(len(traceback.extract_tb(error.__traceback__)))
        assert steps < total
    assert steps == total and len(set(depths[1:])) == 1
    assert caplog.records[-1].levelname == "ERROR" and "ends short, after 25 batches" in caplog.text


@pytest.mark.parametrize("refills", [3, 10])
def test_a_sampler_that_the_trainer_refills(refills, workers):
    class WorkQueue:
        def __init__(self):
            self.todo, self.calls = [[0], [1]], 0

        def __iter__(self):
            return self

        def __next__(self):
            self.calls += 1
            if not self.todo:
                raise StopIteration
            return self.todo.pop(0)

    def epoch(kind):
        queue, seen = WorkQueue(), []
        for batch in kind(range(100), batch_sampler=queue, num_workers=workers):
            seen.append(int(batch))
            queue.todo += [[len(seen) + 1]] * (len(seen) < refills)
        return seen, queue.calls

    assert epoch(robust) == epoch(torch_loader)


def test_ctrl_c_while_a_message_is_read_is_logged_with_its_restarts(monkeypatch, caplog):
    options = {"batch_size": 4, "num_workers": 2}
    loader = robust(Samples(80), **options)
    batches = iter(loader)
    seen, receive = [next(batches)], channel.Channel.receive

    def interrupted(self):
        monkeypatch.setattr(channel.Channel, "receive", receive)
        receive(self)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(channel.Channel, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert_same([*seen, *batches], clean_run(Samples(80), **options))
    assert "such as Ctrl-C" in warnings_in(caplog)[0] and loader.health.restarts == 2


def test_when_no_worker_of_a_stream_can_produce(counter, caplog):
    dry = counter()

    def produce():
        while not dry.value:
            yield os.urandom(4)
        raise ValueError("the buffer is empty")

    loader = robust(Generated(produce), batch_size=None, num_workers=2, recovery_timeout=1.5)
    batches = iter(loader)
    list(itertools.islice(batches, 6))
    pids = loader.health.worker_pids
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
        dry.bump()
    with pytest.raises(ValueError, match="empty") as caught:
        list(batches)
    assert "No other worker has delivered" in notes_of(caught.value)
    assert loader.health.restarts == 2 and "carry on" not in caplog.text


def test_one_sample_that_is_bad_in_three_epochs_is_one_conviction(counter):
    once = counter()

    def load(key):
        if key == 2 or (key == 9 and once.bump() == 4):
            raise OSError("image file is truncated")
        return key

    with robust(Rows(12, load), batch_size=4, num_workers=1, persistent_workers=True) as loader:
        assert [flat(loader)[9] for _ in range(4)] == [9] * 4 and reasons(loader) == {2: "error"}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_sample_that_fails_alone_in_a_small_batch(batch_size, workers):
    loader = robust(
        range(12), batch_size=batch_size, num_workers=workers, collate_fn=lambda keys: [6 // (7 - key) for key in keys]
    )
    assert len(list(loader)) == 12 // batch_size and reasons(loader) == {7: "collate"}


@pytest.mark.skipif(not HAS_GETITEMS, reason="this torch doesn't call __getitems__")
def test_getitems_that_pads_to_the_longest_of_each_call(workers):
    class Padded(Rows):
        def __getitems__(self, keys):
            return [torch.full([max(keys) + 1], self[key]) for key in keys]

    loader = robust(Padded(16, lambda key: fail() if key == 10 else key), batch_size=8, num_workers=workers)
    assert [batch.shape for batch in loader] == [(8, 8), (8, 16)] and reasons(loader) == {10: "error"}


def test_an_error_that_was_only_being_handled_is_not_the_cause(caplog):
    def load(key):
        try:
            return {}[key]
        except KeyError:
            return fail() if key == 3 else np.flaot if key == 6 else key

    with pytest.raises(AttributeError, match="flaot"):
        list(robust(Rows(8, load), batch_size=4, shuffle=False))
    assert "broken (while handling KeyError: 3)" in warnings_in(caplog)[0]
