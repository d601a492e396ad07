"""Workers and supervisors that are killed, crash, freeze or hang."""

import copy
import errno
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time

import psutil
import pytest
import torch
from support import (
    HAS_GETITEMS,
    Large,
    Samples,
    assert_same,
    clean_run,
    exit_abruptly,
    fail,
    freeze,
    hang_holding_the_gil,
    is_gone,
    keys_of,
    kill,
    kill_self,
    notes_of,
    reasons,
    robust,
    seed_all,
    segfault,
    torch_loader,
    wait_until,
)
from torch.utils import data

from robustloader import LoaderError, TooManyBadSamples, WorkerDied
from robustloader._faults import hangs
from robustloader._platform.system import is_linux
from robustloader._processes import progress

if is_linux():
    from robustloader._transport.channel import Channel as WorkersEnd
else:
    from robustloader._transport.pipes import WorkersEnd

OPTIONS = {"batch_size": 4, "num_workers": 2}
CRASHES = [segfault, os.abort, exit_abruptly]
HANGS = [freeze, hang_holding_the_gil]
KILLED, SEGFAULT = ("another program", "0xC0000005") if psutil.WINDOWS else ("SIGKILL", "SIGSEGV")


def with_its_stack(hang):
    """Only Linux's code gets a stack from a worker that is frozen or holds the GIL."""
    return pytest.param(hang, marks=pytest.mark.linux_code)


def timeout_for(fault):
    return 1 if fault in HANGS else "auto"


class Augmented(Large):
    def __getitem__(self, key):
        return super().__getitem__(key), Samples()[key]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_sigkill_at_random_moments(persistent):
    options = {**OPTIONS, "shuffle": True, "persistent_workers": persistent}
    seed_all()
    reference = torch_loader(Augmented(400), **options)
    expected = [copy.deepcopy(batch) for _ in range(3) for batch in reference]  # torch's own hold a descriptor each
    del reference
    loader = robust(Augmented(400), **options)
    turn, done = threading.Semaphore(0), threading.Event()

    def killer():
        chance = random.Random(1)
        while turn.acquire() and not done.is_set():
            time.sleep(chance.uniform(0, 0.004))
            if pids := loader.health.worker_pids:
                kill(chance.choice(pids))

    thread = threading.Thread(target=killer)
    thread.start()
    try:
        with loader:
            for index, batch in enumerate(itertools.chain(loader, loader, loader)):
                assert_same(batch, expected[index])
                if index % 7 == 0:
                    turn.release()
    finally:
        done.set()
        turn.release()
        thread.join()
    assert index == 299
    assert loader.health.restarts >= 10 and not loader.health.quarantine


@pytest.mark.parametrize("fault", [kill_self, *CRASHES, *HANGS])
@pytest.mark.parametrize("on_error", ["replace", "raise"])
@pytest.mark.slow_cases
def test_one_death_leaves_no_trace(fault, on_error, counter, caplog):
    dataset = Samples(40, {22: counter().first(1, fault)})
    loader = robust(dataset, on_error=on_error, sample_timeout=timeout_for(fault), **OPTIONS)
    assert_same(list(loader), clean_run(Samples(40), **OPTIONS))
    assert loader.health.restarts == 1 and not loader.health.quarantine
    assert "worker 1 sample 22" in caplog.text


@pytest.mark.parametrize("moment", ["pickling", "written", "queued"])
def test_a_kill_halfway_through_a_send(moment, counter):
    once = counter().first(1, kill_self)

    class Tripwire:
        def __reduce__(self):
            if moment == "pickling":
                once()
            return str, ("tripwire",)

    def trap_sending(worker):
        send = WorkersEnd.send

        def deadly_send(self, *message):
            if moment == "queued":  # the trainer hasn't read it yet
                send(self, *message)
                once()
            elif moment == "written":  # the batch is in the arena, and its description isn't sent
                once()
                send(self, *message)
            else:
                send(self, *message)

        WorkersEnd.send = deadly_send

    def collate(samples):
        return data.default_collate(samples), bytes(300_000), Tripwire()

    loader = robust(Augmented(), collate_fn=collate, worker_init_fn=trap_sending, **OPTIONS)
    assert_same([batch[0] for batch in loader], clean_run(Augmented(), **OPTIONS))
    assert loader.health.restarts == 1


@pytest.mark.parametrize("fault", [*CRASHES, *map(with_its_stack, HANGS)])
@pytest.mark.slow
def test_twice_on_one_sample_and_on_two_new_draws_quarantines_it(fault, counter):
    tries = counter()
    loader = robust(Samples(12, {6: tries.counting(fault)}), sample_timeout=timeout_for(fault), **OPTIONS)
    for deaths in (4, 5):  # it gets one try in the next epoch
        assert keys_of(loader) == [[0, 1, 2, 3], [4, 5, 4, 7], [8, 9, 10, 11]]
        assert tries.value == loader.health.restarts == deaths
    (record,) = loader.health.quarantine
    assert (record.key, record.reason) == (6, "hang" if fault in HANGS else "crash")
    assert "in __getitem__" in record.traceback and "pytest" not in record.traceback
    assert fault is os.abort or f"in {fault.__name__}" in record.traceback
    loader.dataset.faults.clear()
    assert keys_of(loader)[1] == [4, 5, 6, 7] and not loader.health.quarantine


def test_with_no_workers_the_verdict_on_a_deadly_sample_stands_until_it_is_released():
    loader = robust(Samples(12, {6: segfault}), **OPTIONS)
    list(loader)
    loader.num_workers = 0
    assert keys_of(loader)[1] == [4, 5, 4, 7]
    loader.dataset.faults.clear()
    assert loader.health.quarantine.release(6) and not loader.health.quarantine.release(6)
    assert keys_of(loader)[1] == [4, 5, 6, 7]


def test_sigkill_blames_no_sample(counter):
    loader = robust(Samples(40, {22: counter().first(4, kill_self)}), **OPTIONS)
    assert_same(list(loader), clean_run(Samples(40), **OPTIONS))


def test_five_deaths_without_progress(counter):
    tries = counter()
    loader = robust(Samples(40, {22: tries.counting(kill_self)}), **OPTIONS)
    seen = []
    with pytest.raises(WorkerDied, match=rf"{KILLED}.*5 times in a row"):
        seen.extend(loader)
    assert (len(seen), tries.value, len(loader.health.quarantine)) == (5, 5, 0)


def test_restarts_with_progress_between_them_are_not_limited(counter):
    faults = {key: counter().first(1, segfault) for key in range(8, 24)}
    loader = robust(Samples(24, faults), batch_size=8, num_workers=1)
    assert_same(list(loader), clean_run(Samples(24), batch_size=8, num_workers=1))
    assert loader.health.restarts == 16


@pytest.mark.linux_code
def test_an_idle_worker_is_replaced_while_the_trainer_is_away():
    with robust(Samples(8), persistent_workers=True, **OPTIONS) as loader:
        batches = list(loader)
        for restarts in (1, 2):
            pid = loader.health.worker_pids[0]
            kill(pid)
            wait_until(lambda: loader.health.restarts == restarts and loader.health.worker_pids[0] != pid)  # noqa: B023
        batches += list(loader)
    assert_same(batches, clean_run(Samples(8), epochs=2, persistent_workers=True, **OPTIONS))


@pytest.mark.linux_system
def test_a_frozen_idle_worker_is_replaced_once_it_has_work():
    with robust(Samples(8), persistent_workers=True, sample_timeout=1, **OPTIONS) as loader:
        list(loader)
        kill(loader.health.worker_pids[1], signal.SIGSTOP)
        assert len(list(loader)) == 2
    assert loader.health.restarts == 1 and not loader.health.quarantine


@pytest.mark.parametrize("where", ["collate_fn", "__getitems__", "validate"])
def test_a_crash_outside_getitem_is_traced_to_its_sample(where):
    if where == "__getitems__" and not HAS_GETITEMS:
        pytest.skip("this torch doesn't call __getitems__")

    def touch(samples):
        return segfault() if {5, 7} & {sample[0] for sample in samples} else samples

    class Together(Samples):
        def __getitems__(self, keys):
            return touch([self[key] for key in keys])

    options = {
        "collate_fn": {"collate_fn": lambda samples: data.default_collate(touch(samples))},
        "validate": {"validate": lambda sample: bool(touch([sample]))},
    }.get(where, {})
    loader = robust((Samples if options else Together)(12), **options, **OPTIONS)
    assert keys_of(loader) == [[0, 1, 2, 3], [4, 4, 6, 6], [8, 9, 10, 11]]
    assert reasons(loader) == {5: "crash", 7: "crash"}


def test_a_deadly_sample_alone_in_the_first_batch():
    loader = robust(Samples(4, {0: segfault}), num_workers=2)
    assert keys_of(loader) == [[1], [1], [2], [3]]


def test_a_deadly_sample_under_raise():
    batches = iter(robust(Samples(12, {6: segfault}), on_error="raise", **OPTIONS))
    next(batches)
    with pytest.raises(WorkerDied, match=rf"(?s){SEGFAULT}.*in segfault"):
        next(batches)
    assert keys_of(batches) == [[8, 9, 10, 11]]


def test_deadly_samples_count_against_max_bad(counter):
    tries = counter()
    dataset = Samples(200, dict.fromkeys(range(101, 200), tries.counting(segfault)))
    with pytest.raises(TooManyBadSamples) as caught:
        list(robust(dataset, batch_size=100, num_workers=1, max_bad=2))
    assert type(caught.value.__cause__) is WorkerDied and tries.value == 3 * 4


def test_dying_while_starting():
    with pytest.raises(WorkerDied, match=rf"(?s){SEGFAULT} while starting.*worker_init_fn.*in segfault"):
        list(robust(Samples(), worker_init_fn=lambda _: segfault(), **OPTIONS))


def test_one_kill_while_starting_is_survived(counter):
    once = counter().first(1, kill_self)
    assert_same(list(robust(Samples(), worker_init_fn=lambda _: once(), **OPTIONS)), clean_run(Samples(), **OPTIONS))


@pytest.mark.parametrize("fault", [segfault, with_its_stack(hang_holding_the_gil)])
@pytest.mark.usefixtures("forking")
@pytest.mark.slow
def test_when_no_sample_survives_spawn_is_suggested(fault):
    loader = robust(Samples(always=fault), sample_timeout=0.5, max_bad=0, **OPTIONS)
    with pytest.raises(WorkerDied, match=rf'(?s)"spawn".*in {fault.__name__}') as caught:
        next(iter(loader))
    assert "none is blamed" in notes_of(caught.value) and not loader.health.quarantine


@pytest.mark.slow
def test_two_samples_that_hang_at_the_same_time():
    loader = robust(Samples(16, {9: hang_holding_the_gil, 13: hang_holding_the_gil}), sample_timeout=1, **OPTIONS)
    assert len(list(loader)) == 4 and reasons(loader) == {9: "hang", 13: "hang"}


def test_a_lock_held_by_a_killed_worker(counter):
    lock, once = multiprocessing.Lock(), counter().first(1, kill_self)

    class Locked(Samples):
        def __getitem__(self, key):
            with lock:
                return once() if key == 22 else key

    loader = robust(Locked(), sample_timeout=1, **OPTIONS)
    with pytest.raises(WorkerDied, match="lock that a worker held when it was killed"):
        list(loader)
    assert not loader.health.quarantine


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.linux_code
def test_a_lost_supervisor(name, caplog):
    number = getattr(signal, name)
    loader = robust(Augmented(80), prefetch_factor=2, **OPTIONS)  # or the rest may be made before the second loss
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) in (3, 11):
            pids = wait_until(lambda: loader.health.worker_pids)  # one may deliver before the other has started
            supervising = psutil.Process(loader.health.supervisor_pid)
            supervising.send_signal(number)
            if number == signal.SIGSTOP:  # it does no harm until it is needed
                wait_until(lambda: supervising.status() == psutil.STATUS_STOPPED)  # noqa: B023
                kill(pids[0])
            else:
                wait_until(lambda: all(map(is_gone, pids)))  # noqa: B023
    assert_same(batches, clean_run(Augmented(80), **OPTIONS))
    assert caplog.text.count("from the dataset as it is now") == 2


@pytest.mark.linux_code
def test_a_supervisor_that_is_lost_after_the_last_batch_is_logged():
    events = []
    loader = robust(Samples(4), batch_size=4, num_workers=1, on_event=events.append)
    for _ in loader:
        pid = loader.health.supervisor_pid
        kill(pid)
    assert (events[0].kind, events[0].details["pid"]) == ("supervisor", pid) and "SIGKILL" in events[0].message


@pytest.mark.linux_code
def test_a_supervisor_that_keeps_dying():
    with pytest.raises(WorkerDied, match=r"supervisor.*SIGKILL"):
        list(robust(Samples(always=lambda: (kill(os.getppid()), hang_holding_the_gil())), batch_size=4, num_workers=1))


def test_timeout_bounds_next_and_loses_nothing(counter):
    gate, started = counter(), counter()
    dataset = Samples(8, {5: lambda: wait_until(lambda: gate.value, 120) and None})
    batches = iter(robust(dataset, timeout=2, worker_init_fn=lambda _: started.bump(), **OPTIONS))
    wait_until(lambda: started.value == 2, 120)  # a spawned worker's imports take longer than the timeout
    next(batches)
    with pytest.raises(RuntimeError, match="timed out after 2 seconds"):
        next(batches)
    gate.bump()
    assert keys_of(batches) == [[4, 5, 6, 7]]


@pytest.mark.slow
def test_slow_batches_and_a_slow_trainer_are_not_hangs():
    dataset = data.Subset(Samples(always=lambda: time.sleep(0.1)), range(30))
    loader = robust(dataset, batch_size=15, num_workers=2, sample_timeout=1)
    for _ in loader:
        time.sleep(1.3)
    assert loader.health.restarts == 0


@pytest.fixture
def quick_auto(monkeypatch, forking):
    """The real rule on a shorter clock. The supervisor is forked, so it sees these."""
    monkeypatch.setattr(hangs, "FIRST_REPORT", 0.4)
    monkeypatch.setattr(hangs, "IDLE_LIMIT", 1.5)
    monkeypatch.setattr(progress, "_USAGE_INTERVAL", 0.25)


@pytest.mark.linux_code
def test_auto_explains_a_wait_and_then_ends_it(quick_auto, counter, caplog):
    loader = robust(Samples(8, {0: counter().first(1, hang_holding_the_gil)}), **OPTIONS)
    assert len(list(loader)) == 2 and loader.health.restarts == 1
    warning = caplog.records[0].getMessage()
    assert "sample 0: no progress" in warning and "in hang_holding_the_gil" in warning
    assert "doesn't survive fork" in warning


@pytest.mark.slow
def test_auto_spares_a_first_sample_whose_child_is_busy(quick_auto):
    def spin():
        until = time.monotonic() + 3
        while time.monotonic() < until:
            pass

    def build_cache():
        child = multiprocessing.get_context("fork").Process(target=spin)
        child.start()
        child.join()

    loader = robust(Samples(8, {4: build_cache}), **OPTIONS)
    assert len(list(loader)) == 2 and loader.health.restarts == 0


def refuse_forks(monkeypatch, refuses, number):
    """Root is exempt from RLIMIT_NPROC, so the refusal can't be had from the kernel."""
    fork = os.fork

    def reluctant_fork():
        if refuses():
            raise OSError(number, os.strerror(number))
        return fork()

    monkeypatch.setattr(os, "fork", reluctant_fork)


@pytest.mark.parametrize("refused", [(1, 2, 3), (2, 3, 4, 5)], ids=["supervisor", "workers"])
@pytest.mark.usefixtures("forking")
def test_a_refused_process_is_asked_for_again(refused, monkeypatch, counter, caplog):
    expected, forks = clean_run(Samples(), **OPTIONS), counter()
    refuse_forks(monkeypatch, lambda: forks.bump() in refused, errno.EAGAIN)
    assert_same(list(robust(Samples(), **OPTIONS)), expected)
    assert "refused a new process" in caplog.text


@pytest.mark.parametrize("allowed", [0, 1], ids=["supervisor", "workers"])
@pytest.mark.parametrize(
    ("number", "error", "text"),
    [(errno.EAGAIN, LoaderError, "ulimit -u"), (errno.ENOMEM, LoaderError, "memory"), (errno.EPERM, OSError, "permit")],
)
@pytest.mark.usefixtures("forking")
def test_a_lasting_refusal_names_the_limit(allowed, number, error, text, monkeypatch, counter):
    forks = counter()
    refuse_forks(monkeypatch, lambda: forks.bump() > allowed, number)
    batches = iter(robust(Samples(), recovery_timeout=0.3, **OPTIONS))
    with pytest.raises(error, match=text):
        next(batches)


OUT_OF_PINNED = RuntimeError("CUDA error: out of memory")


class Kernels(Samples):
    """As CUDA: a kernel's failure shows only in later calls, and then in every one of that process."""

    has_failed = False
    failing = 5

    def synchronize(self, device=None):
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def start_cuda(self, worker):
        torch.cuda.is_initialized, torch.cuda.device_count, torch.cuda.synchronize = (
            lambda: True,
            lambda: 1,
            self.synchronize,
        )
        torch._C._cuda_hasPrimaryContext = lambda device: True

    def __getitem__(self, key):
        self.synchronize()
        self.has_failed = key == self.failing
        return super().__getitem__(key)


@pytest.mark.parametrize("failing", [9, 11], ids=["in mid-batch", "last in its batch"])
def test_a_device_side_error_costs_one_sample_and_a_new_worker(failing):
    dataset = Kernels(24)
    dataset.failing = failing
    loader = robust(dataset, on_error="skip", worker_init_fn=dataset.start_cuda, **OPTIONS)
    assert list(itertools.chain(*keys_of(loader))) == [key for key in range(24) if key != failing]
    (record,) = loader.health.quarantine
    assert (record.key, record.reason) == (failing, "crash") and "device-side assert" in record.traceback


def test_a_device_side_error_in_the_trainer_is_raised_and_blames_no_sample():
    loader = robust(Kernels(24), batch_size=4)
    with pytest.raises(RuntimeError, match="device-side assert"):
        list(loader)
    assert not loader.health.quarantine


class Pinnable:
    """torch pins whatever has this method, so the path can run with no GPU."""

    faults = iter(())

    def __init__(self, samples):
        self.keys = [sample[0] for sample in samples]

    def pin_memory(self):
        if (error := next(self.faults, None)) is not None:
            raise error
        return self.keys, threading.current_thread() is threading.main_thread()


@pytest.fixture
def pinning(monkeypatch):
    if not torch.cuda.is_available():
        base = torch.utils.data.dataloader._BaseDataLoaderIter
        monkeypatch.setattr(base, "_pin_memory", property(lambda _: True, lambda *_: None), raising=False)
    return {"pin_memory": torch.cuda.is_available(), "collate_fn": Pinnable, "batch_size": 2}


def test_pinning_is_off_the_trainers_thread_and_outlasts_refusals(pinning, workers, monkeypatch):
    monkeypatch.setattr(Pinnable, "faults", iter([None, OSError(errno.ENOMEM, "no"), MemoryError(), OUT_OF_PINNED]))
    batches = list(robust(Samples(6, {3: fail}), num_workers=workers, **pinning))
    assert batches == [(keys, workers == 0) for keys in ([0, 1], [2, 2], [4, 5])]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOMEM, "no memory"), RuntimeError("no driver"), RuntimeError("CUDA out of memory.")]
)
def test_pinning_that_fails_blames_no_sample(error, pinning, workers, monkeypatch):
    monkeypatch.setattr(Pinnable, "faults", (type(error)(*error.args) for _ in itertools.count()))
    loader = robust(Samples(2), num_workers=workers, recovery_timeout=0.2, **pinning)
    with pytest.raises(type(error)) as caught:
        list(loader)
    assert ("ulimit -l" in "".join(getattr(caught.value, "__notes__", ""))) == isinstance(error, OSError)
    assert not loader.health.quarantine


def test_pinning_goes_on_after_the_main_thread_has_ended(program):
    source = """
        import threading
        from support import *

        class Pinnable:  # not a list, whose own method older torch ignores
            def __init__(self, samples):
                self.samples = samples

            def pin_memory(self):
                return threading.current_thread().name

        def train(batches):
            threading.main_thread().join()
            print(*batches)

        if __name__ == "__main__":
            base = torch.utils.data.dataloader._BaseDataLoaderIter
            base._pin_memory = property(lambda _: True, lambda *_: None)
            batches = iter(robust(range(3), num_workers=1, collate_fn=Pinnable))
            threading.Thread(target=train, args=[batches]).start()
    """
    assert program(source, fresh=True).succeed().split() == ["robustloader-pin"] * 3


def test_a_crashing_sample_whose_last_try_stalls_is_still_recorded_as_a_crash(counter):
    tries = counter()
    loader = robust(
        Samples(24, {13: lambda: freeze() if tries.bump() == 4 else segfault()}), sample_timeout=1, **OPTIONS
    )
    assert len(list(loader)) == 6 and reasons(loader) == {13: "crash"}
