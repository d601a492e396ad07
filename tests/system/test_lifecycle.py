"""How a trainer ends, and living beside other processes, threads and signals."""

import gc
import multiprocessing
import os
import signal
import subprocess
import tempfile
import threading
import time

import psutil
import pytest
from support import (
    Large,
    Samples,
    assert_same,
    clean_run,
    fail,
    hang_holding_the_gil,
    is_fork_server,
    is_gone,
    keys_of,
    kill,
    kill_self,
    robust,
    wait_until,
)

from robustloader import LoaderError

OPTIONS = {"batch_size": 4, "num_workers": 2}
FORK = multiprocessing.get_context("fork") if psutil.LINUX else None


def crew_of(loader):
    return [loader.health.supervisor_pid, *loader.health.worker_pids]


@pytest.mark.usefixtures("forking")  # or the fork server is its parent
@pytest.mark.linux_code
def test_the_supervisor_is_the_workers_parent():
    loader = robust(Samples(always=lambda: (os.getpid(), os.getppid())), num_workers=3)
    batches = iter(loader)
    supervisor, *workers = crew_of(loader)
    assert [[each.item() for each in next(batches)] for _ in workers] == [[pid, supervisor] for pid in workers]
    assert psutil.Process(supervisor).ppid() == os.getpid() and psutil.Process(supervisor).num_threads() == 1


@pytest.mark.parametrize("ending", ["exhaustion", "break", "exception", "loader error", "close", "with"])
@pytest.mark.linux_code
@pytest.mark.slow_cases
def test_the_workers_have_gone_when_the_loop_has_ended(ending):
    loader = robust(Samples(400, {40: fail} if ending == "loader error" else {}), on_error="raise", **OPTIONS)
    gc.disable()
    try:
        if ending in ("close", "with"):
            batches, pids = iter(loader), crew_of(loader)
            loader.close() if ending == "close" else loader.__enter__().__exit__()
            with pytest.raises(LoaderError, match="closed"):
                next(batches)
        else:
            try:
                for _ in loader:
                    pids = crew_of(loader)
                    if ending == "break":
                        break
                    if ending == "exception":
                        raise ValueError
            except ValueError:
                pass
        assert len(pids) == 3 and not any(map(psutil.pid_exists, pids))
    finally:
        gc.enable()
    assert (loader.health.worker_pids, loader.health.supervisor_pid) == ([], None)
    assert keys_of([next(iter(loader))]) == [[0, 1, 2, 3]]


@pytest.mark.slow
def test_close_from_another_thread_ends_a_wait(counter):
    hung = counter()
    loader = robust(Samples(always=hung.counting(hang_holding_the_gil)), **OPTIONS)
    batches = iter(loader)
    closer = threading.Thread(target=lambda: (wait_until(lambda: hung.value), loader.close()))
    closer.start()
    with pytest.raises(LoaderError, match="closed"):
        next(batches)
    closer.join()


def left_in_shared_memory(before, crew):
    """OpenMP's file for a killed trainer isn't ours."""
    names = set(os.listdir("/dev/shm")) - before
    return [name for name in names if not name.startswith("__KMP") or set(crew) & set(name.split("_"))]


TRAINER = """
    import multiprocessing, os, subprocess, sys, time
    from support import *

    def start_children(worker):
        subprocess.Popen(["sleep", "100"])
        subprocess.Popen(["sleep", "100"], start_new_session=sys.argv[1] != "kill -9 of the job")

    class Stuck(Large):
        def __getitem__(self, key):
            return hang_holding_the_gil() if key == 12 else super().__getitem__(key)

    if __name__ == "__main__":
        loader = robust(Stuck(), batch_size=4, num_workers=2, worker_init_fn=start_children,
                        persistent_workers=True, multiprocessing_context=sys.argv[2])
        batches = iter(loader)
        kept = [next(batches) for _ in range(3)]
        if sys.argv[1] == "kill -9 with a forked child" and (child := os.fork()) == 0:
            print(f"child {os.getpid()} ")  # in one piece, since its parent prints too
            time.sleep(100)
        print(" ".join(map(str, ["crew", loader.health.supervisor_pid, *loader.health.worker_pids, "ready "])))
        wait_until(lambda: os.path.exists("../go"))
        if sys.argv[1] == "exception":
            raise KeyError("the model failed")
        if sys.argv[1] != "exit":
            print("waiting")
            next(batches)
"""


@pytest.mark.parametrize(
    ("ending", "method"),
    [
        *[(each, "fork") for each in ("exit", "exception", "Ctrl-C", "SIGTERM", "kill -9", "kill -9 of the job")],
        ("kill -9 with a forked child", "fork"),
        ("exit", "spawn"),
        ("kill -9", "forkserver"),
    ],
)
@pytest.mark.linux_code
@pytest.mark.slow_cases
def test_nothing_outlives_the_trainer(ending, method, program, tmp_path):
    shared_memory = set(os.listdir("/dev/shm"))
    trainer = program(TRAINER, ending, method, fresh=method != "fork")
    trainer.wait_for("ready")
    spared = []
    if "child" in ending:
        trainer.wait_for("child")
        spared = [int(trainer.out.split("child")[1].split()[0])]
    family = set(trainer.family()) - set(spared)
    assert len(family) >= 7
    family -= set(filter(is_fork_server, family)) if method == "forkserver" else set()  # the leak check has those
    (tmp_path / "go").touch()
    if ending not in ("exit", "exception"):
        trainer.wait_for("waiting")
        number = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM}.get(ending, signal.SIGKILL)
        (os.killpg if ending in ("Ctrl-C", "kill -9 of the job") else os.kill)(trainer.pid, number)
    status = trainer.finish()
    wait_until(lambda: all(map(is_gone, family)), 2)
    for pid in spared:
        kill(pid)
    crew = trainer.out.split("crew")[1].split()[:3]
    wait_until(lambda: not left_in_shared_memory(shared_memory, crew))  # other tests' files come and go
    assert (status == 0) == (ending == "exit")
    if ending in ("exception", "Ctrl-C"):
        assert trainer.err.count("Traceback") == 1
        assert trainer.err.splitlines()[-1].startswith("KeyError" if ending == "exception" else "KeyboardInterrupt")
    else:
        assert trainer.err == ""


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.linux_code
def test_a_workers_subprocesses_end_if_the_supervisor_dies_before_it_has_seen_the_worker_go(method, program):
    trainer = program(TRAINER, "kill -9 of the job", method, fresh=method != "fork")
    trainer.wait_for("ready")
    family, (supervisor, *workers) = trainer.family(), map(int, trainer.out.split()[1:4])
    subprocesses = [child.pid for pid in workers for child in psutil.Process(pid).children()]
    assert len(subprocesses) == 4
    os.killpg(trainer.pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(supervisor).status() == psutil.STATUS_STOPPED)
    for pid in workers:
        kill(pid)
    wait_until(lambda: all(map(is_gone, workers)))
    os.killpg(trainer.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.linux_code
def test_a_stopped_supervisor_ends_with_its_trainer(program):
    trainer = program(TRAINER, "kill -9", "fork")
    trainer.wait_for("ready")
    family, supervisor = trainer.family(), psutil.Process(int(trainer.out.split()[1]))
    supervisor.suspend()
    wait_until(lambda: supervisor.status() == psutil.STATUS_STOPPED)
    kill(trainer.pid)
    try:
        wait_until(lambda: all(map(is_gone, family)), 5)
    finally:
        kill(supervisor.pid, signal.SIGCONT)


@pytest.mark.slow
def test_the_fork_servers_death_is_not_taken_for_its_childrens(program):
    """A scheduler's signal to every process of the job kills it."""
    source = """
        import multiprocessing.forkserver, threading
        from support import *

        if __name__ == "__main__":
            options = {"prefetch_factor": 2, "multiprocessing_context": "forkserver"}
            with robust(Samples(80), batch_size=4, num_workers=1, **options) as loader:
                batches = iter(loader)
                keys = next(batches)[0].tolist()
                server = multiprocessing.forkserver._forkserver._forkserver_pid
                kill(server, signal.SIGTERM)
                wait_until(lambda: psutil.Process(server).status() == psutil.STATUS_ZOMBIE)
                (worker,) = loader.health.worker_pids
                kill(worker, signal.SIGSTOP)  # a trainer that waits asks after its children
                threading.Timer(0.7, kill, (worker, signal.SIGCONT)).start()
                keys += [key for _ in range(8) for key in next(batches)[0].tolist()]
                assert not loader.health.restarts
                kill(loader.health.supervisor_pid or worker)
                wait_until(lambda: is_gone(worker))  # or it might finish the epoch first
                keys += [key for batch in batches for key in batch[0].tolist()]
                assert keys == list(range(80)) and loader.health.restarts == 1 and not loader.health.quarantine
    """
    job = program(source)
    assert job.finish() == 0, job.err
    assert ") ended" in job.err and "status 255" not in job.err


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.linux_code
@pytest.mark.slow_cases
def test_a_signal_to_every_process_is_the_trainers_to_handle(name, persistent, counter):
    number, gate, reached = getattr(signal, name), counter(), counter()
    dataset = Samples(40, {9: reached.counting(lambda: wait_until(lambda: gate.value) and None)})
    handled, events = [], []
    loader = robust(dataset, persistent_workers=persistent, on_event=events.append, **OPTIONS)
    before = signal.signal(number, signal.default_int_handler if name == "SIGINT" else lambda *_: handled.append(1))

    def signal_everyone():
        wait_until(lambda: reached.value and len(batches) == 2)
        for pid in (*crew_of(loader), os.getpid()):
            kill(pid, number)
        wait_until(lambda: handled)
        gate.bump()

    iterator, batches = iter(loader), []
    thread = threading.Thread(target=signal_everyone)
    thread.start()
    with loader:
        try:
            for batch in iterator:
                batches.append(batch)
        except KeyboardInterrupt:
            handled.append(1)
        finally:
            thread.join()
            signal.signal(number, before)
        assert len(list(loader)) == 10
    assert handled == [1] and len(batches) == (2 if name == "SIGINT" else 10)
    # Ctrl-C may come while the trainer reads another worker's batch. Then it replaces both, and says so.
    events = [event for event in events if event.kind != "summary"]
    assert all("while the trainer was talking" in event.message for event in events)
    assert loader.health.restarts == 2 * len(events) <= 2 * (name == "SIGINT") and not loader.health.quarantine


@pytest.mark.slow
@pytest.mark.parametrize("first_line", [1, 3, 5])  # in parts, since gVisor takes over a second for each line
def test_an_interruption_at_any_line_gives_no_wrong_batch(program, first_line):
    """The iterator goes on with the right batch, or says that it can't.

    In a process of its own: raising from a trace function leaves the interpreter holding stale exceptions.
    """
    source = """
        import collections
        from support import *
        from robustloader import LoaderError
        logging.disable(logging.WARNING)
        import robustloader._engine.pool  # for a fork server to load once
        OPTIONS = {"batch_size": 4, "num_workers": 2}

        def next_with_interrupt(batches, lines):
            def trace(frame, event, _):
                nonlocal lines
                if "/robustloader/" not in frame.f_code.co_filename or os.getpid() != trainer:
                    return None
                lines -= event == "line"
                if lines == 0 and event == "line":
                    raise KeyboardInterrupt
                return trace

            sys.settrace(trace)
            try:
                return next(batches)
            finally:
                sys.settrace(None)

        if __name__ == "__main__":
            trainer, endings = os.getpid(), collections.Counter()
            expected = clean_run(Samples(32), **OPTIONS)
            for lines in range(int(sys.argv[1]), 330, 6):
                events = []
                with robust(Samples(32), on_event=events.append, **OPTIONS) as loader:
                    batches = iter(loader)
                    seen = [next(batches)]
                    with contextlib.suppress(KeyboardInterrupt):
                        seen.append(next_with_interrupt(batches, lines))
                    try:
                        seen.extend(batches)
                    except LoaderError as error:
                        assert "interrupted" in str(error)
                    assert_same(seen, expected[: len(seen)])
                    endings[len(seen) == len(expected)] += 1
                    assert loader.health.restarts == 2 * sum("Ctrl-C" in event.message for event in events) <= 2
            assert endings[True] > endings[False]
    """
    program(source, first_line, fresh=True).succeed()  # smaller, for its many forks


@pytest.mark.slow
def test_time_spent_suspended_is_not_a_hang(program, tmp_path):
    trainer = program("""
        from support import *
        def slow():
            print("loading")
            wait_until(lambda: os.path.exists("../go"))
        if __name__ == "__main__":
            loader = robust(Samples(4, {1: slow}), num_workers=2, sample_timeout=2)
            print(len(list(loader)), loader.health.restarts)
    """)
    trainer.wait_for("loading")
    job = [trainer.pid, *trainer.family()]
    for pid in job:
        kill(pid, signal.SIGSTOP)
    time.sleep(3)  # the suspension itself
    for pid in job:
        kill(pid, signal.SIGCONT)
    time.sleep(0.5)  # for a wrong verdict to be reached
    (tmp_path / "go").touch()
    assert trainer.succeed().endswith("4 0\n")


@pytest.mark.linux_system
def test_the_trainer_gets_no_handler_and_keeps_its_children(counter):
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    with subprocess.Popen(["sh", "-c", "exit 7"]) as child:
        wait_until(lambda: is_gone(child.pid))
        assert len(list(robust(Samples(40, {9: counter().first(1, kill_self)}), **OPTIONS))) == 10
        assert child.wait() == 7
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.linux_system
def test_a_trainer_that_ignores_sigchld(counter):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert len(list(robust(Samples(40, {9: counter().first(1, kill_self)}), **OPTIONS))) == 10
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_the_thread_that_called_iter_may_end():
    loader, made = robust(Samples(400), **OPTIONS), []
    thread = threading.Thread(target=lambda: made.append(iter(loader)))
    thread.start()
    thread.join()
    assert len(list(made[0])) == 100 and loader.health.restarts == 0


@pytest.mark.linux_system
def test_workers_may_start_pools_and_programs_which_obey_sigterm():
    def use_children():
        with FORK.Pool(1) as pool:  # leaving it sends SIGTERM
            result = pool.apply(abs, (-2,))
        sleeper = FORK.Process(target=time.sleep, args=(100,))
        sleeper.start()
        sleeper.terminate()
        sleeper.join()
        with subprocess.Popen(["sleep", "100"]) as sleep:
            sleep.terminate()
        return result, sleeper.exitcode, sleep.returncode

    batches = list(robust(Samples(4, always=use_children), batch_size=None, num_workers=2, retries=0))
    assert batches == [[2, -signal.SIGTERM, -signal.SIGTERM]] * 4


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
@pytest.mark.linux_code
def test_a_workers_children_end_with_it(victim):
    def start_child():
        return subprocess.Popen(["sleep", "100"], start_new_session=victim == "worker").pid

    loader = robust(Samples(2, always=start_child), batch_size=None, num_workers=2, persistent_workers=True)
    with loader:
        first, second = loader
        kill(loader.health.worker_pids[0] if victim == "worker" else loader.health.supervisor_pid)
        wait_until(lambda: is_gone(first), 2)
        assert victim == "supervisor" or not is_gone(second)
        kill(second)


@pytest.mark.linux_system
def test_the_trainer_may_be_a_daemon():
    def train():
        assert_same(list(robust(Samples(), **OPTIONS)), expected)

    expected = clean_run(Samples(), **OPTIONS)
    trainer = FORK.Process(target=train, daemon=True)
    trainer.start()
    trainer.join()
    assert trainer.exitcode == 0
    trainer.close()


def test_no_child_runs_the_trainers_finalisers(counter):
    finalised = counter()

    class Garbage:
        def __del__(self):
            finalised.bump()

    def collect():
        gc.collect()

    dataset = Samples(always=collect)
    gc.disable()
    try:
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        with tempfile.TemporaryDirectory() as folder:
            list(robust(dataset, **OPTIONS))
            assert os.path.isdir(folder) and finalised.value == 0
    finally:
        gc.enable()


@pytest.mark.linux_system
def test_a_forked_child_that_drops_the_iterator_leaves_the_workers_alone():
    loader = robust(Large(400), **OPTIONS)
    batches = iter(loader)
    child = os.fork()
    if child == 0:
        loader.close()
        del batches
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    assert len(list(batches)) == 100 and loader.health.restarts == 0


def test_managers_and_queues_in_a_dataset():
    queue = multiprocessing.Queue()
    queue.put("from the trainer")  # so that its feeder thread exists before the fork
    with multiprocessing.Manager() as manager:

        class Shared(Samples):
            def __getitem__(self, key):
                self.queue.put(key)
                return self.table[key]

        dataset = Shared()
        dataset.queue, dataset.table = queue, manager.dict({key: -key for key in range(40)})
        assert list(robust(dataset, batch_size=None, num_workers=2)) == [-key for key in range(40)]
    assert {queue.get(timeout=10) for _ in range(41)} == {"from the trainer", *range(40)}
    queue.close()
    queue.join_thread()


@pytest.mark.linux_code
def test_it_needs_no_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent/" + "long" * 40)
    assert len(list(robust(Large(), **OPTIONS))) == 10


def test_two_iterators_of_one_loader():
    loader = robust(Large(), **OPTIONS)
    for first, second in zip(loader, loader):
        assert_same(first, second)


@pytest.mark.linux_system
def test_a_worker_that_leaves_closes_what_it_opened_and_nothing_else(counter):
    closed_here, closed_inherited, opened = counter(), counter(), counter()

    class Handle:
        def __init__(self, closed):
            self.closed, self.stale = closed, closed is closed_here and opened.bump() == 1

        def __del__(self):
            self.closed.bump()

    class Database(Samples):
        def __getitem__(self, key):
            self.reader = self.reader or Handle(closed_here)
            self.reads += 1
            return fail() if self.reader.stale and self.reads > 10 else key

    dataset = Database()
    dataset.reader, dataset.reads, dataset.inherited = None, 0, Handle(closed_inherited)
    loader = robust(dataset, batch_size=None, num_workers=1)
    assert list(loader) == list(range(40)) and loader.health.restarts == 1
    assert (closed_here.value, closed_inherited.value) == (1, 0)
