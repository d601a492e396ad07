"""Deadlocks, which end at once; waits that only look like them; and the time limits for other stalls."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import (
    Generated,
    Rows,
    Samples,
    assert_same,
    clean_run,
    flat,
    hang_holding_the_gil,
    reasons,
    robust,
    wait_until,
)

from robustloader._faults import hangs
from robustloader._fetch.heartbeat import Heartbeat
from robustloader._platform import threads
from robustloader._processes import progress, watched_worker

pytestmark = [pytest.mark.linux_code, pytest.mark.usefixtures("forking")]

# A deadlock that is missed runs into the timeout, long before the time limit for a hang.
OPTIONS = {"batch_size": 4, "num_workers": 1, "timeout": 100}
LONG_ENOUGH = 1.5  # for several looks at the worker


def can_see_system_calls():
    with contextlib.suppress(OSError), open("/proc/self/syscall") as file:
        return bool(file.read())
    return False


needs_the_proof = pytest.mark.skipif(not can_see_system_calls(), reason="this kernel doesn't show system calls")


def deadlock():
    threading.Event().wait()


def two_threads_deadlock():
    lock = threading.Lock()
    with lock:
        ThreadPoolExecutor(1).submit(lock.acquire).result()


def restarts_in(events):
    return [event for event in events if event.kind == "restart"]


# Deadlocks


@needs_the_proof
@pytest.mark.parametrize("fault", [deadlock, two_threads_deadlock])
def test_a_deadlock_that_passes_leaves_no_trace(fault, counter):
    events = []
    loader = robust(Samples(12, {5: counter().first(1, fault)}), on_event=events.append, **OPTIONS)
    assert_same(list(loader), clean_run(Samples(12), **OPTIONS))
    (restart,) = restarts_in(events)
    assert "was deadlocked" in restart.message and f"in {fault.__name__}" in restart.details["traceback"]


@needs_the_proof
def test_a_sample_that_always_deadlocks_is_quarantined():
    loader = robust(Rows(12, lambda key: deadlock() if key == 5 else key), on_error="skip", **OPTIONS)
    assert flat(loader) == [key for key in range(12) if key != 5] and reasons(loader) == {5: "hang"}


@needs_the_proof
def test_a_stream_that_deadlocks(counter):
    once = counter().first(1, deadlock)
    loader = robust(Generated(lambda: ((key == 5 and once()) or key for key in range(12))), **OPTIONS)
    assert flat(loader) == list(range(12)) and loader.health.restarts == 1


@needs_the_proof
def test_a_deadlock_while_starting(counter, caplog):
    once = counter().first(1, deadlock)
    assert flat(robust(range(12), worker_init_fn=lambda _: once(), **OPTIONS)) == list(range(12))
    assert "was deadlocked" in caplog.text and "while starting" in caplog.text


@needs_the_proof
@pytest.mark.parametrize("fault", [deadlock, hang_holding_the_gil])
def test_a_death_tells_the_two_kinds_of_hang_apart(fault, counter, monkeypatch, tmp_path):
    describe_death, record = watched_worker.WatchedWorker.describe_death, tmp_path / "death"

    def recording(*arguments):
        death = describe_death(*arguments)
        record.write_text(f"{death.reason} {death.deadlocked} {death.stalled}")
        return death

    monkeypatch.setattr(watched_worker.WatchedWorker, "describe_death", recording)
    list(robust(Samples(8, {5: counter().first(1, fault)}), sample_timeout=2, **OPTIONS))
    reason, deadlocked, stalled = record.read_text().split()
    assert (reason, deadlocked) == ("hang", str(fault is deadlock))
    assert float(stalled) > 0 if fault is deadlock else float(stalled) >= 2


@pytest.mark.slow
def test_no_timeout_means_none(counter):
    reached = counter()
    options = {**OPTIONS, "timeout": LONG_ENOUGH, "sample_timeout": None}
    with robust(Samples(always=reached.counting(deadlock)), **options) as loader:
        batches = iter(loader)
        wait_until(lambda: reached.value)
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
        assert reached.value == 1


def refuse(path):
    raise PermissionError(path)


@pytest.mark.parametrize(("name", "value"), [("_FUTEX", None), ("_read", refuse)], ids=["unknown call", "unreadable"])
def test_without_the_proof_the_time_limit_applies(name, value, counter, monkeypatch, caplog):
    monkeypatch.setattr(threads, name, value)
    loader = robust(Samples(8, {5: counter().first(1, deadlock)}), sample_timeout=1, **OPTIONS)
    assert len(list(loader)) == 2 and "hung, with no progress" in caplog.text


# Waits that end


def hand_a_lock_back_and_forth():
    """Both threads are in a wait with no timeout nearly all the time."""
    until = time.monotonic() + LONG_ENOUGH
    with ThreadPoolExecutor(1) as pool:
        while time.monotonic() < until:
            pool.submit(int).result()


def wait_for_a_thread_that_reads():
    with subprocess.Popen(["sh", "-c", f"sleep {LONG_ENOUGH} &"], stdout=subprocess.PIPE) as shell:
        shell.wait()  # the writer is now no child of this process
        ThreadPoolExecutor(1).submit(shell.stdout.read).result()


def wait_for_a_timer_thread():
    done = threading.Event()
    threading.Timer(LONG_ENOUGH, done.set).start()
    done.wait()


def wait_for_a_signal(number, arrange):
    done = threading.Event()
    signal.signal(number, lambda *_: done.set())
    arrange()
    done.wait()


def wait_for_a_child():
    wait_for_a_signal(signal.SIGCHLD, lambda: subprocess.Popen(["sleep", str(LONG_ENOUGH)]))


@pytest.mark.parametrize("wait", [wait_for_a_thread_that_reads, wait_for_a_timer_thread, wait_for_a_child])
@pytest.mark.slow_cases
def test_a_wait_that_ends_is_no_deadlock(wait):
    loader = robust(Samples(8, {5: wait}), **OPTIONS)
    assert len(list(loader)) == 2 and loader.health.restarts == 0


def test_a_wait_for_another_process_is_no_deadlock(counter):
    lock, reached = multiprocessing.Lock(), counter()
    loader = robust(Samples(8, {0: reached.counting(lambda: lock.acquire() and None)}), **OPTIONS)
    with lock:
        batches = iter(loader)
        wait_until(lambda: reached.value)
        time.sleep(LONG_ENOUGH)
    assert len(list(batches)) == 2 and loader.health.restarts == 0


@pytest.mark.slow
def test_a_wait_for_an_alarm_is_no_deadlock(program):
    """In a process of its own, since pytest-timeout has a handler for SIGALRM."""
    source = """
        import signal
        from support import Samples, robust
        from test_deadlocks import wait_for_a_signal

        dataset = Samples(8, {5: lambda: wait_for_a_signal(signal.SIGALRM, lambda: signal.alarm(2))})
        loader = robust(dataset, num_workers=1, multiprocessing_context="fork")
        print(len(list(loader)), loader.health.restarts)
    """
    assert program(source, fresh=True).succeed() == "8 0\n"


def test_threads_that_take_turns_are_no_deadlock_however_often_they_are_seen():
    """One look can find each asleep in its turn."""
    process = multiprocessing.Process(target=hand_a_lock_back_and_forth)
    process.start()
    proof, proofs = threads.DeadlockProof(process.pid), 0
    while process.is_alive():
        proofs += proof.look()
    process.close()
    assert not proofs


@needs_the_proof
def test_a_stopped_process_is_no_deadlock():
    """It shows the same call, even if a signal is waiting to end that."""
    process = psutil.Popen([sys.executable, "-c", "import threading; threading.Event().wait()"])
    try:
        proof = threads.DeadlockProof(process.pid)
        wait_until(proof.look)
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        assert not any(proof.look() for _ in range(3))
    finally:
        process.kill()
        process.wait()


# The time limits


@pytest.fixture
def quick_auto(monkeypatch):
    """The real rule on a shorter clock. The supervisor is forked, so it sees these."""
    monkeypatch.setattr(hangs, "FIRST_REPORT", 1.0)
    monkeypatch.setattr(hangs, "IDLE_LIMIT", 2.0)
    monkeypatch.setattr(hangs, "_SLOWEST_FACTOR", 0)  # on a busy machine any sample may be slow
    monkeypatch.setattr(progress, "_USAGE_INTERVAL", 0.5)


def keep_doing(step, seconds=3.5):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        step()


def compute():
    keep_doing(int)


def read_a_file():
    with open(sys.executable, "rb") as file:
        keep_doing(lambda: os.pread(file.fileno(), 16, 0))


def read_a_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as server:
        keep_doing(lambda: (server.submit(theirs.send, b"."), ours.recv(1)))


def test_a_later_sample_that_only_computes_gets_the_idle_limit(quick_auto, counter, caplog):
    loader = robust(Samples(8, {1: counter().first(1, lambda: keep_doing(int, 1000))}), **OPTIONS)
    assert len(list(loader)) == 2 and loader.health.restarts == 1
    assert "busy" not in caplog.records[0].getMessage() and "in keep_doing" in caplog.text


@pytest.mark.parametrize(("key", "work"), [(0, compute), (5, read_a_file), (5, read_a_socket)])
@pytest.mark.slow
def test_a_busy_worker_gets_the_long_limit_and_the_warning_says_so(key, work, quick_auto, caplog):
    loader = robust(Samples(8, {key: work}), **OPTIONS)
    assert len(list(loader)) == 2 and loader.health.restarts == 0
    assert "though the worker is busy. If it goes on like this it will be replaced in 30 min" in caplog.text


def test_the_short_limit_holds_for_a_whole_batch_and_the_warning_says_so(counter, monkeypatch, caplog):
    monkeypatch.setattr(hangs, "FIRST_REPORT", 0.5)
    monkeypatch.setattr(hangs, "_SLOWEST_FACTOR", 0)
    monkeypatch.setattr(hangs, "_SHORTER_BY", 100)
    heartbeats, start = [], Heartbeat.__init__
    monkeypatch.setattr(Heartbeat, "__init__", lambda self, *rest: heartbeats.append(self) or start(self, *rest))

    def hang_again():
        heartbeats[-1].show_has_hung(True)
        hang_holding_the_gil()

    once = counter().first(1, hang_again)
    loader = robust(range(8), collate_fn=lambda keys: once() or keys, **OPTIONS)
    assert list(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]] and loader.health.restarts == 1
    assert "replaced in" in caplog.text and " min" not in caplog.text.partition("replaced in")[2][:8]


# Libraries that were used before the fork

POLARS = """
import polars as pl

def in_the_trainer():
    {before}

def total(key):
    return pl.DataFrame(dict(a=range(100_000))).group_by(pl.col("a") % 7).agg(pl.len())["len"].sum() + key
"""
NUMBA = """
import ctypes, os, sys
os.environ.update(NUMBA_THREADING_LAYER="{layer}", NUMBA_NUM_THREADS="2")
if "{layer}" == "tbb":  # pip puts it where the dynamic linker doesn't look
    ctypes.CDLL(os.path.join(sys.prefix, "lib", "libtbb.so.12"))
import numba, numpy as np

@numba.njit("int64(int64[:])", parallel=True)
def add_up(numbers):
    result = 0
    for i in numba.prange(len(numbers)):
        result += numbers[i]
    return result

def in_the_trainer():
    total(0)

def total(key):
    return add_up(np.ones(100_000, np.int64)) + key
"""
LIBRARIES = {
    "polars": POLARS.format(before="total(0)"),
    # This starts its thread pool but not its event loop, which the worker then starts.
    "polars, lightly used": POLARS.format(before="pl.Series(range(100_000)).sort(descending=True)"),
    **{f"numba {layer}": NUMBA.format(layer=layer) for layer in ("omp", "workqueue", "tbb")},
}
TRAINER = """
import logging, sys, robustloader

class Totals:
    def __len__(self):
        return 16

    def __getitem__(self, key):
        return total(key) - 100_000

if __name__ == "__main__":
    logging.disable()
    in_the_trainer()
    loader = robustloader.DataLoader(Totals(), 4, num_workers=2, timeout=100, multiprocessing_context=sys.argv[1])
    try:
        print([key for batch in loader for key in batch.tolist()] == list(range(16)), loader.health.restarts)
    except robustloader.WorkerDied as error:
        print(error)
    assert not loader.health.quarantine
"""


def train_with(library, method, program):
    for package in {"polars", "numba", "tbb"} & set(library.replace(",", "").split()):
        try:
            importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            pytest.skip(f"{package} has no build for this system")
    return program(LIBRARIES[library] + TRAINER, method, fresh=True).succeed()


@needs_the_proof
@pytest.mark.extras
@pytest.mark.parametrize("library", ["polars", "polars, lightly used", "numba omp"])
@pytest.mark.slow
def test_a_library_that_does_not_survive_the_fork_is_named(library, program):
    error = train_with(library, "fork", program)
    line = "return pl.DataFrame" if "polars" in library else "return add_up"
    assert "deadlocked" in error and line in error and "spawn" in error


@pytest.mark.extras
@pytest.mark.parametrize(
    ("library", "method"),
    [("numba workqueue", "fork"), ("numba tbb", "fork"), ("numba omp", "spawn"), ("polars", "spawn")],
)
@pytest.mark.slow
def test_a_library_that_works_gives_the_right_batches(library, method, program):
    assert train_with(library, method, program) == "True 0\n"
